"""Calls of the kernel's binding, for tests that go beneath the public functions."""

import ml_dtypes
import numpy as np

from xplinear._kernel import native

DTYPES = {name: np.dtype(getattr(ml_dtypes, name, name)) for name in native.TYPES}
FLOATING = ("float32", "float64", "float16", "bfloat16")
PANEL_FORMATS = (*FLOATING, "int8")


def operation(x="float32", w="float32", b="float32", y="float32", activation=None, **options):
    """With `packed`, `w` is a format."""
    weights = {"format" if options.pop("packed", False) else "w": w}
    return native.Operation(x=x, b=b, y=y, activation=activation, **weights, **options)


def aligned_zeros(size):
    memory = np.zeros(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def random_parts(storage, m, n):
    """A format's parts, and the weights that they stand for: multiples of 1/8, at most 4."""
    rng = np.random.default_rng([m, n])
    levels = rng.integers(-4, 5, (m, n))
    if storage == "int8":
        scales = 2.0 ** rng.integers(-3, 1, (m, -(-n // 32)))
        weights = levels * np.repeat(scales, 32, axis=1)[:, :n]
        return [levels.astype(np.int8), scales.astype(np.float32)], weights
    return [levels.astype(DTYPES[storage])], levels.astype(np.float64)


def packed(storage, m, n, parts):
    buffer = aligned_zeros(native.packed_size(storage, m, n))
    native.pack(storage, buffer, m, n, 0, *parts)
    return buffer
