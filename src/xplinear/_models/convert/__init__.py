"""Changing the modules of a model in place, and changing them back."""
