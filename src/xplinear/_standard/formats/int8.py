"""``W = levels · scale``, with levels from -127 to 127 and a scale for each group of inputs."""

from typing import Any

from ..._core.library import Library
from ..._core.typing import Array
from ..._core.weights import Format, Part, Parts, cannot_hold

# Inputs that share a scale: an outlier blurs only 31 neighbours, for 1/8 more bytes. Pickles and
# the kernels depend on this number.
GROUP = 32
BALANCED_RANGE = 0.0, 2.0**126  # so that no weight overflows on its way back


def _parts(library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
    return {"values": Part("int8", n), "scales": Part("float32", -(-n // GROUP))}


def _encode(library: Library, W: Array) -> Parts:
    xp = library.xp
    groups = grouped(library, W)
    peak = xp.sum if 0 in library.shape(groups) else xp.max  # Dask's max fails on an empty array
    scales = shortened(peak(xp.abs(groups), axis=-1) / 127, 17)
    # A NaN or an infinity reaches its group's scale, but not every library's max keeps NaN.
    if not bool(xp.all(xp.isfinite(groups)) & xp.all(xp.isfinite(scales * 127))):
        raise cannot_hold("int8", "NaN, infinite values, or values that overflow float32", "None")
    values = _ungrouped(library, levels_of(library, groups, scales), W.shape[1])
    return {"values": values, "scales": scales}


def _decode(library: Library, n: int, values: Array, scales: Array) -> Array:
    return _ungrouped(library, grouped(library, values) * scales[:, :, None], n)


def shortened(scales: Array, bits: int) -> Array:
    """Rounded to `bits` (Veltkamp's split), so that a scale times a level is exact in float32.

    The weights are then the same numbers whichever precision a route multiplies them out in.
    """
    headroom: int = 2 ** (18 - bits)  # the product below must not overflow
    small = scales / headroom
    spread: Array = small * (2 ** (24 - bits) + 1)
    return (spread - (spread - small)) * headroom


def grouped(library: Library, matrix: Array, size: int = GROUP) -> Array:
    """(m, n) as float32 (m, groups, size), padded with zeros."""
    m, n = library.shape(matrix)
    matrix = padded(library, library.astype(matrix, "float32"), -n % size)
    return library.reshape(matrix, (m, -(-n // size), size))


def padded(library: Library, matrix: Array, columns: int) -> Array:
    """With so many more columns, of zeros."""
    if not columns:
        return matrix
    shape, dtype = (library.shape(matrix)[0], columns), library.dtype_name(matrix)
    return library.xp.concat([matrix, library.zeros(shape, dtype, library.device(matrix))], axis=1)


def levels_of(library: Library, groups: Array, scales: Array) -> Array:
    xp = library.xp
    divisors = xp.where(scales == 0, xp.ones_like(scales), scales)[:, :, None]
    limit = xp.full_like(divisors, 127)  # a subnormal scale may be far too small
    levels = xp.maximum(xp.minimum(xp.round(groups / divisors), limit), -limit)
    return library.astype(levels, "int8")


def _ungrouped(library: Library, groups: Array, n: int) -> Array:
    m, count, _ = library.shape(groups)
    return library.reshape(groups, (m, count * GROUP))[:, :n]


INT8 = Format("int8", "int8", _parts, _decode, _encode, balanced_range=BALANCED_RANGE)
