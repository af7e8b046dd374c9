"""The rules of `einlinear`."""
