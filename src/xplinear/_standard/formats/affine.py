"""``W = scales · (stored - zero) + offsets``, with a scale and an offset for each group of inputs.

"affine8" stores an int8 for each weight. "affine4" stores two weights in a byte, the even input
in the low half. The last group of a row may be short.
"""

import functools
from typing import Any, NamedTuple

from ..._core.library import Library
from ..._core.typing import Array, OptionalArray
from ..._core.weights import Format, Part
from .bits import fields
from .int8 import padded

GROUP_STEP = 16  # a group is a multiple of this, or else the whole row
STORED_RANGES = {"affine4": (0, 15), "affine8": (-128, 127)}


class _Affine(NamedTuple):
    name: str
    group: int
    zero: int
    has_offsets: int

    def parts(self, library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
        values = Part("uint8", -(-n // 2)) if self.name == "affine4" else Part("int8", n)
        factors = Part("float32", -(-n // self.group) if n else 1)
        offsets = {"offsets": factors} if self.has_offsets else {}
        return {"values": values, "scales": factors, **offsets}

    def decode(
        self, library: Library, n: int, values: Array, scales: Array, offsets: OptionalArray = None
    ) -> Array:
        m, groups = library.shape(scales)
        stored = fields(library, values, 4, 1)[:, :n] if self.name == "affine4" else values
        width = groups * self.group
        levels = library.astype(padded(library, stored, width - n), "float32")
        levels = library.reshape(levels, (m, groups, self.group))
        W = scales[:, :, None] * (levels - self.zero if self.zero else levels)
        W = library.reshape(W if offsets is None else W + offsets[:, :, None], (m, width))
        return W[:, :n] if width > n else W


@functools.lru_cache(256)
def affine(name: str, group: int, zero: int, has_offsets: int) -> Format:
    record = _Affine(name, group, zero, has_offsets)
    return Format(name, name, record.parts, record.decode, parameters=record[1:])


def stored_levels(library: Library, record: Format, levels: Array) -> Array:
    """The part "values" for integer levels that fit `record`."""
    stored = library.astype(levels, "int16") + record.parameters[1]
    if record.name == "affine8":
        return library.astype(stored, "int8")
    n = library.shape(stored)[1]
    stored = padded(library, library.astype(stored, "uint8"), n % 2)
    return stored[:, 0::2] | (stored[:, 1::2] << 4) if n else stored
