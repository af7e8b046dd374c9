"""Comparisons of whole models."""
