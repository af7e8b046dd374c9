"""8-bit levels of rotated weights, with a scale for each long run of inputs.

Each block of 64 weights is ``signs · H(levels) · scale``, where H is the Walsh-Hadamard transform.
It spreads an outlier over its block, so a run of 256 is as accurate as a group of 32 without it.
Stored layers and the kernels depend on every number here.
"""

from typing import Any

from ..._core.library import Library
from ..._core.typing import Array
from ..._core.weights import Format, Part, Parts, cannot_hold
from .int8 import BALANCED_RANGE, grouped, levels_of, shortened

BLOCK, RUN = 64, 256
_LARGEST = 2.0**127
# H(levels) has at most 13 bits, so its product with such a scale is exact in float32.
_SCALE_BITS = 11
# Alone, H would turn a constant block into one spike. With these signs its result is flat.
_SIGNS = tuple(((-1.0) ** (i & i >> 3).bit_count(),) for i in range(BLOCK))


def _parts(library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
    return {"values": Part("int8", n + -n % BLOCK), "scales": Part("float32", -(-n // RUN))}


def _encode(library: Library, W: Array) -> Parts:
    xp, (m, n) = library.xp, library.shape(W)
    runs = grouped(library, W, RUN)
    if m * n == 0:
        empty = _parts(library, None, "float32", n).items()
        return {
            name: library.zeros((m, p.columns), p.dtype, library.device(W)) for name, p in empty
        }
    if not bool(xp.all(xp.abs(runs) <= _LARGEST)):
        raise cannot_hold("int8_rotated", f"NaN, or values beyond ±{_LARGEST:.1e}", "None")
    # H is its own inverse, but for a factor of BLOCK.
    columns = _hadamard(library, _columns(library, runs) * (_signs(library, W) * (1 / BLOCK)))
    rotated = library.reshape(library.transposed(columns), library.shape(runs))
    scales = shortened(xp.max(xp.abs(rotated), axis=-1) * (1 / 127), _SCALE_BITS)
    values = library.reshape(levels_of(library, rotated, scales), (m, n + -n % RUN))
    return {"values": values[:, : n + -n % BLOCK], "scales": scales}


def _decode(library: Library, n: int, values: Array, scales: Array) -> Array:
    m, _ = library.shape(values)
    if m * n == 0:
        return library.zeros((m, n), "float32", library.device(values))
    runs = grouped(library, values, RUN)
    columns = _hadamard(library, _columns(library, runs)) * _signs(library, values)
    W = library.reshape(library.transposed(columns), library.shape(runs)) * scales[:, :, None]
    return library.reshape(W, (m, n + -n % RUN))[:, :n]


def _columns(library: Library, runs: Array) -> Array:
    """A block in each column, since sums of whole rows run many times faster than short ones."""
    m, count, _ = library.shape(runs)
    return library.transposed(library.reshape(runs, (m * count * (RUN // BLOCK), BLOCK)))


def _signs(library: Library, like: Array) -> Array:
    return library.constant(_SIGNS, "float32", like)


def _hadamard(library: Library, columns: Array) -> Array:
    """By sums and differences in a fixed order, so that every library gives the same bits."""
    for _ in range(BLOCK.bit_length() - 1):
        even, odd = columns[0::2, :], columns[1::2, :]
        columns = library.xp.concat([even + odd, even - odd], axis=0)
    return columns


INT8_ROTATED = Format(
    "int8_rotated", "int8_rotated", _parts, _decode, _encode, balanced_range=BALANCED_RANGE
)
