"""GGUF's quantized types. The one part, "values", is the file's own bytes: a row of blocks.

Each function takes (count, bytes) blocks and returns their weights in order, in any shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..._core.library import Library
from ..._core.typing import Array, OptionalArray
from ..._core.weights import Format, Part
from .bits import fields, from_half_bytes, looked_up, signed, unsigned

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the values of a 4-bit float, for scales that are halved.
MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_MXFP4_SCALES = tuple(2.0 ** (exponent - 128) for exponent in range(256))


class Block(NamedTuple):
    weights: int
    nbytes: int
    expand: Callable[[Library, Array], Array]
    halves: tuple[int, ...] = (0,)  # where its float16 scales and offsets start

    def parts(self, library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
        return {"values": Part("uint8", -(-n // self.weights) * self.nbytes)}

    def decode(self, library: Library, n: int, values: Array) -> Array:
        m, each = library.shape(values)[0], -(-n // self.weights)
        W = self.expand(library, library.reshape(values, (m * each, self.nbytes)))
        W = library.reshape(W, (m, each * self.weights))
        return W[:, :n] if n % self.weights else W


def _half(library: Library, blocks: Array, start: int) -> Array:
    return library.settled(from_half_bytes(library, library.settled(blocks[:, start : start + 2])))


def _fields(library: Library, data: Array, bits: int, run: int) -> Array:
    return fields(library, library.settled(data), bits, run)


def _scaled(library: Library, levels: Array, scales: Array, minima: OptionalArray = None) -> Array:
    """``scales · levels - minima``, with one of each for every equal group of a block."""
    count, groups = library.shape(scales)
    levels = library.reshape(levels, (count, groups, library.shape(levels)[1] // groups))
    W = library.settled(scales)[:, :, None] * levels
    return W if minima is None else W - library.settled(minima)[:, :, None]


def _q8_0(library: Library, blocks: Array) -> Array:
    return _half(library, blocks, 0) * signed(library, blocks[:, 2:])


def _four_or_five_bits(bits: int, has_offset: bool, library: Library, blocks: Array) -> Array:
    """A scale, perhaps an offset, perhaps the levels' fifth bits, and then their low four."""
    levels = _fields(library, blocks[:, -16:], 4, 16)
    if bits == 5:
        levels = levels | (_fields(library, blocks[:, -20:-16], 1, 1) << 4)
    scale, levels = _half(library, blocks, 0), unsigned(library, levels)
    if has_offset:
        return scale * levels + _half(library, blocks, 2)
    return scale * (levels - (1 << (bits - 1)))


def _q2_k(library: Library, blocks: Array) -> Array:
    scales = _half(library, blocks, 80) * unsigned(library, blocks[:, :16] & 15)
    minima = _half(library, blocks, 82) * unsigned(library, blocks[:, :16] >> 4)
    levels = unsigned(library, _fields(library, blocks[:, 16:80], 2, 32))
    return _scaled(library, levels, scales, minima)


def _q3_k(library: Library, blocks: Array) -> Array:
    low, high = (
        _fields(library, blocks[:, 96:104], 4, 8),
        _fields(library, blocks[:, 104:108], 2, 4),
    )
    scales = _half(library, blocks, 108) * (unsigned(library, low | (high << 4)) - 32)
    low, high = _fields(library, blocks[:, 32:96], 2, 32), _fields(library, blocks[:, :32], 1, 32)
    return _scaled(library, unsigned(library, low | (high << 2)) - 4, scales)


def _with_six_bit_scales(library: Library, blocks: Array, levels: Array) -> Array:
    """Twelve bytes hold four scales and four minima whole, and four more of each in pieces."""

    def factors(whole: Array, low: Array) -> Array:
        both = library.xp.concat([whole & 63, low | ((whole >> 6) << 4)], axis=1)
        return unsigned(library, both)

    scales = _half(library, blocks, 0) * factors(blocks[:, 4:8], blocks[:, 12:16] & 15)
    minima = _half(library, blocks, 2) * factors(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _scaled(library, unsigned(library, levels), scales, minima)


def _q4_k(library: Library, blocks: Array) -> Array:
    return _with_six_bit_scales(library, blocks, _fields(library, blocks[:, 16:], 4, 32))


def _q5_k(library: Library, blocks: Array) -> Array:
    low, high = _fields(library, blocks[:, 48:], 4, 32), _fields(library, blocks[:, 16:48], 1, 32)
    return _with_six_bit_scales(library, blocks, low | (high << 4))


def _q6_k(library: Library, blocks: Array) -> Array:
    scales = _half(library, blocks, 208) * signed(library, blocks[:, 192:208])
    low, high = (
        _fields(library, blocks[:, :128], 4, 64),
        _fields(library, blocks[:, 128:192], 2, 32),
    )
    return _scaled(library, unsigned(library, low | (high << 4)) - 32, scales)


def _iq4_nl(library: Library, blocks: Array) -> Array:
    levels = looked_up(library, IQ4_LEVELS, _fields(library, blocks[:, 2:], 4, 16))
    return _half(library, blocks, 0) * levels


def _iq4_xs(library: Library, blocks: Array) -> Array:
    low, high = _fields(library, blocks[:, 4:8], 4, 1), _fields(library, blocks[:, 2:4], 2, 1)
    scales = _half(library, blocks, 0) * (unsigned(library, low | (high << 4)) - 32)
    levels = looked_up(library, IQ4_LEVELS, _fields(library, blocks[:, 8:], 4, 16))
    return _scaled(library, levels, scales)


def _mxfp4(library: Library, blocks: Array) -> Array:
    levels = looked_up(library, MXFP4_LEVELS, _fields(library, blocks[:, 1:], 4, 16))
    return looked_up(library, _MXFP4_SCALES, blocks[:, :1]) * levels


BLOCKS = {
    "q8_0": Block(32, 34, _q8_0),
    "q4_0": Block(32, 18, partial(_four_or_five_bits, 4, False)),
    "q4_1": Block(32, 20, partial(_four_or_five_bits, 4, True), (0, 2)),
    "q5_0": Block(32, 22, partial(_four_or_five_bits, 5, False)),
    "q5_1": Block(32, 24, partial(_four_or_five_bits, 5, True), (0, 2)),
    "q2_k": Block(256, 84, _q2_k, (80, 82)),
    "q3_k": Block(256, 110, _q3_k, (108,)),
    "q4_k": Block(256, 144, _q4_k, (0, 2)),
    "q5_k": Block(256, 176, _q5_k, (0, 2)),
    "q6_k": Block(256, 210, _q6_k, (208,)),
    "iq4_nl": Block(32, 18, _iq4_nl),
    "iq4_xs": Block(256, 136, _iq4_xs),
    "mxfp4": Block(32, 17, _mxfp4, ()),
}

QUANTIZED = {name: Format(name, name, block.parts, block.decode) for name, block in BLOCKS.items()}
