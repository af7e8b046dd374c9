"""Benchmarks of xplinear beside its peers. Run `python -m benchmarks --help`; needs Linux."""
