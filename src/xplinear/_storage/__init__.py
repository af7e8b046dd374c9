"""Layers at rest: pickles, state dicts, and weights that other tools wrote."""
