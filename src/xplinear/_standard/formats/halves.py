"""Weights rounded to float16 or bfloat16, in the smallest dtype that a library has for them."""

import math
from typing import Any, NamedTuple

from ..._core import dtypes
from ..._core.library import Library
from ..._core.typing import Array, Namespace
from ..._core.weights import Format, Part, Parts, cannot_hold
from ..elementwise import clipped


class _Half(NamedTuple):
    name: str
    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float
    wider_storage: str

    def parts(self, library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
        return {"values": Part(library.holder_of(self.name, device), n)}

    def encode(self, library: Library, W: Array) -> Parts:
        xp, holder = library.xp, library.holder_of(self.name, library.device(W))
        W = library.astype(W, dtypes.accumulator(library.dtype_name(W)))
        # A cast from float64 may pass through float32, and so round twice.
        casts_once = holder != "float32" and library.dtype_name(W) == "float32"
        values = W if casts_once else self.rounded(xp, W)
        values = _upper_bits(library, values) if holder == "uint16" else values
        values = library.astype(values, holder)
        kept = library.astype(_decode(library, 0, values), "float32")
        if bool(xp.any(xp.isinf(kept) & xp.isfinite(W))):
            problem = f"values beyond ±{self.largest:.5g}, which overflow"
            raise cannot_hold(self.name, problem, self.wider_storage)
        return {"values": values}

    def rounded(self, xp: Namespace, W: Array) -> Array:
        """To the nearest value of this format, but in W's own dtype."""
        size = clipped(xp, xp.abs(W), 2.0**self.least_exponent, self.largest)
        step = 2.0 ** (xp.floor(xp.log2(size)) - self.fraction_bits)
        rounded = xp.round(W / step) * step
        overflows = xp.abs(rounded) > self.largest
        return rounded * xp.where(overflows, xp.full_like(W, math.inf), xp.ones_like(W))


def _upper_bits(library: Library, W: Array) -> Array:
    """bfloat16 is the upper half of float32, here rounded to nearest even."""
    xp, W = library.xp, library.astype(W, "float32")
    bits = library.reinterpret(W, "uint32")
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return xp.where(xp.isnan(W), xp.full_like(rounded, 0x7FC0), rounded)


def _decode(library: Library, n: int, values: Array) -> Array:
    if library.dtype_name(values) != "uint16":
        return values
    return library.reinterpret(library.astype(values, "uint32") << 16, "float32")


FLOAT16, BFLOAT16 = (
    Format(half.name, half.name, half.parts, _decode, half.encode)
    for half in (
        _Half("float16", 10, -14, 65504.0, '"bfloat16" or None'),
        _Half("bfloat16", 7, -126, 3.3895313892515355e38, "None"),
    )
)
