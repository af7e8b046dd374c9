"""Numbers in and out of bytes, by arithmetic: the array API standard has no view of an array."""

import math

from ..._core.library import Library
from ..._core.typing import Array
from ..elementwise import clipped

LARGEST_HALF = 65504.0
# The value of the last bit of a float32 with each exponent.
_FLOAT32_STEPS = tuple(2.0 ** (max(exponent, 1) - 150) for exponent in range(256))


def fields(library: Library, data: Array, bits: int, run: int) -> Array:
    """The `bits`-wide fields of (count, k) bytes, as (count, 8k / bits).

    Each `run` of bytes gives all of its lowest fields, then all of the next, and so on.
    """
    count, k = library.shape(data)
    runs = library.reshape(data, (count, k // run, run))
    layers = [(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return library.reshape(library.xp.stack(layers, axis=2), (count, k * 8 // bits))


def unsigned(library: Library, data: Array) -> Array:
    return library.astype(data, "float32")


def signed(library: Library, data: Array) -> Array:
    """Bytes read in two's complement, as float32."""
    return library.astype(data ^ 128, "float32") - 128


def looked_up(library: Library, table: tuple[float, ...], indices: Array) -> Array:
    values = library.constant(table, "float32", indices)
    shape = library.shape(indices)
    flat = library.reshape(library.astype(indices, "int32"), (math.prod(shape),))
    return library.reshape(library.xp.take(values, flat, axis=0), shape)


def from_half_bytes(library: Library, data: Array) -> Array:
    """(count, 2k) bytes of little-endian float16, as (count, k) float32."""
    data = library.astype(data, "int32")
    low, high = data[:, 0::2], data[:, 1::2]
    exponent, fraction = (high >> 2) & 31, ((high & 3) << 8) | low
    is_normal = library.astype(exponent > 0, "int32")
    size = unsigned(library, fraction + (is_normal << 10))
    size = size * _half_step(library, exponent - is_normal)
    return _with_specials(library, size, exponent == 31, fraction, high > 127)


def from_float_bytes(library: Library, data: Array, width: int) -> Array:
    """Little-endian float32, or with `width` 2 its upper half, bfloat16; as float32."""
    data = library.astype(data, "int32")
    third, high = data[:, width - 2 :: width], data[:, width - 1 :: width]
    exponent, fraction = ((high & 127) << 1) | (third >> 7), (third & 127) << 16
    if width == 4:
        fraction = fraction | (data[:, 1::4] << 8) | data[:, 0::4]
    size = unsigned(library, fraction + (library.astype(exponent > 0, "int32") << 23))
    size = size * looked_up(library, _FLOAT32_STEPS, exponent)
    return _with_specials(library, size, exponent == 255, fraction, high > 127)


def nearest_half(library: Library, values: Array) -> tuple[Array, Array]:
    """The nearest finite float16 to finite float32 `values`: as float32, and its bits as int32."""
    xp = library.xp
    size = clipped(xp, xp.abs(values), 0.0, LARGEST_HALF)
    # A logarithm that errs beside a power of two does no harm: the value rounds to that power.
    exponent = xp.floor(xp.log2(clipped(xp, size, 2.0**-14, LARGEST_HALF))) + 14
    exponent = library.astype(clipped(xp, exponent, 0.0, 29.0), "int32")
    step = _half_step(library, exponent)
    steps = xp.round(size / step)
    sign = library.astype(values < 0, "int32") << 15
    bits = sign + (exponent << 10) + library.astype(steps, "int32")
    return steps * xp.where(values < 0, -step, step), bits


def _half_step(library: Library, exponent: Array) -> Array:
    """2 ** (exponent - 24), exactly, which not every library's power gives."""
    return unsigned(library, library.xp.ones_like(exponent) << exponent) * 2.0**-24


def _with_specials(
    library: Library, size: Array, is_special: Array, fraction: Array, is_negative: Array
) -> Array:
    xp = library.xp
    special = xp.where(fraction == 0, xp.full_like(size, math.inf), xp.full_like(size, math.nan))
    size = xp.where(is_special, special, size)
    return xp.where(is_negative, -size, size)
