"""The rules of `attention`."""
