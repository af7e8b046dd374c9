"""Quantized weights for tests of the binding, with their values from an independent decoder."""

from typing import NamedTuple

import gguf
import numpy as np
from binding import DTYPES, aligned_zeros
from scipy.linalg import hadamard

from xplinear._kernel import native

# The offsets in a block of each type's float16 scales.
HALVES = {
    "q8_0": [0], "q4_0": [0], "q4_1": [0, 2], "q5_0": [0], "q5_1": [0, 2], "q2_k": [80, 82],
    "q3_k": [108], "q4_k": [0, 2], "q5_k": [0, 2], "q6_k": [208], "iq4_nl": [0], "iq4_xs": [0],
    "mxfp4": [],
}  # fmt: skip
# (name, group, zero, has_offsets), where a group of None is the whole row.
AFFINE = [
    ("affine4", 16, 8, 0), ("affine4", 48, 0, 1), ("affine4", 128, -3, 1), ("affine4", None, 15, 0),
    ("affine8", 16, -128, 1), ("affine8", 32, 0, 0), ("affine8", 512, 5, 0),
    ("affine8", None, 0, 1),
]  # fmt: skip
GROUPED = [*HALVES, *AFFINE]
KINDS = [*GROUPED, "int8_rotated"]
# The signs are the entries of the smaller Hadamard matrix, row after row.
ROTATION = hadamard(8).reshape(64, 1) * hadamard(64)


class Quantized(NamedTuple):
    format: str | dict
    parts: list[np.ndarray]
    W: np.ndarray
    packed: np.ndarray

    def multiply(self, X, b=None, *, y="float32", activation="identity", rounds=0, transposed=0):
        operation = native.Operation(
            x=X.dtype.name,
            b=None if b is None else b.dtype.name,
            y=y,
            activation=activation,
            format=self.format,
            quantize_inputs=bool(rounds),
            in_out=bool(transposed),
        )
        Y = np.empty((*X.shape[:-1], self.W.shape[transposed]), DTYPES[y])
        operation.multiply(X, self.packed, b, Y)
        return Y

    def look_up(self, indices, y="float32"):
        Y = np.empty((len(indices), self.W.shape[1]), DTYPES[y])
        native.Operation(y=y, format=self.format).look_up(self.packed, *self.W.shape, indices, Y)
        return Y


def quantized(kind, m, n, rng=None, *, fill=None, sane=True):
    """Random bytes, or all `fill`, with scales near 0.01 if `sane`. n grows to whole K blocks."""
    rng = rng or np.random.default_rng([m, n])

    def draw(*shape):
        random = rng.integers(0, 256, shape, dtype=np.uint8)
        return random if fill is None else np.full_like(random, fill)

    if kind == "int8_rotated":
        parameters, (parts, W) = (0, 0, 0), _rotated(m, n, rng, draw, sane)
    elif isinstance(kind, str):
        parameters, (parts, W) = (0, 0, 0), _blocks(kind, m, n, rng, draw, sane)
    else:
        kind, group, *others = kind
        parameters = group or n, *others
        parts, W = _affine(kind, *parameters, m, n, rng, draw, sane)
    named = dict(zip(("name", "group", "zero", "has_offsets"), (kind, *parameters), strict=True))
    packed = aligned_zeros(native.packed_size(named, *W.shape))
    native.pack(named, packed, *W.shape, 0, *parts)
    return Quantized(named, parts, W, packed)


def _blocks(kind, m, n, rng, draw, sane):
    ggml_type = gguf.GGMLQuantizationType[kind.upper()]
    inputs, size = gguf.GGML_QUANT_SIZES[ggml_type]
    count = -(-n // inputs)
    blocks = draw(m, count, size)
    for start in HALVES[kind] if sane else []:
        scales = rng.normal(0, 0.01, (m, count, 1)).astype(np.float16)
        blocks[:, :, start : start + 2] = scales.view(np.uint8)
    if kind == "mxfp4" and sane:
        blocks[:, :, 0] = rng.integers(120, 124, (m, count))
    values = blocks.reshape(m, count * size)
    with np.errstate(all="ignore"):
        W = gguf.dequantize(values, ggml_type)
    return [values], W[:, :n] if inputs == 32 else W


def _rotated(m, n, rng, draw, sane):
    blocks = -(-n // 64)
    values = draw(m, 64 * blocks).view(np.int8)
    shape = m, -(-n // 256)
    scales = rng.normal(0, 0.01, shape).astype(np.float16).astype(np.float32)
    if not sane:  # any sign and size under which no sum overflows, in 11 bits
        scales = (draw(*shape, 4).view(np.uint32)[..., 0] & 0xBFFFE000).view(np.float32)
    W = values.reshape(m, blocks, 64) @ ROTATION.T * scales[:, np.arange(blocks) // 4, None]
    return [values, scales], W.reshape(m, -1)[:, :n].astype(np.float32)


def _affine(kind, group, zero, has_offsets, m, n, rng, draw, sane):
    if kind == "affine4":
        values = draw(m, -(-n // 2))
        stored = np.stack([values & 15, values >> 4], axis=-1).reshape(m, -1)[:, :n]
    else:
        stored = values = draw(m, n).view(np.int8)
    shape = 1 + has_offsets, m, -(-n // group)
    factors = rng.normal(0, 0.01, shape).astype(np.float32)
    if not sane:
        factors = draw(*shape, 4).view(np.float32)[..., 0]
    with np.errstate(all="ignore"):
        scales, *offsets = factors.astype(np.float64)[:, :, np.arange(n) // group]
        W = scales * (stored.astype(np.float64) - zero) + sum(offsets)
        return [values, *factors], W.astype(np.float32)
