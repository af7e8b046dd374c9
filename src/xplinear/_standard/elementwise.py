"""Elementwise functions that the definitions share."""

from .._core.typing import Array, Namespace


def clipped(xp: Namespace, z: Array, low: float, high: float) -> Array:
    """`xp.clip`, which through array-api-compat is slow on NumPy and waits for the GPU on CuPy."""
    z = xp.where(z < low, xp.full_like(z, low), z)
    return xp.where(z > high, xp.full_like(z, high), z)
