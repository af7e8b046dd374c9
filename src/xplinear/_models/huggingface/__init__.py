"""Freezing behind transformers' `from_pretrained` and `save_pretrained`."""
