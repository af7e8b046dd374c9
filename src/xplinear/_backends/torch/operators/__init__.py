"""The one way from torch to the kernel: for each operation, its route and its operators.

A route calls the kernel bare in torch's usual state, and an operator in the others that it serves.
"""
