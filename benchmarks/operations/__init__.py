"""Comparisons of single calls."""
