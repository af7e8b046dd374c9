"""Products with GGUF's blocks. With few rows, a call reads more weights than caches hold."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..harness import machine
from ..harness.cases import Linear
from ..harness.formulas import Array

_MOST_ROWS_FROM_MEMORY = 16
_PERIOD = 257  # the blocks repeat after this many rows
_SCALES_AT = {"Q4_0": [0], "Q5_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
# A block's weights and bytes.
_SIZES = {"Q4_0": (32, 18), "Q5_0": (32, 22), "Q8_0": (32, 34), "Q4_K": (256, 144)}
_SIZES |= {"Q6_K": (256, 210)}


@functools.cache
def _distinct_rows(kind: str, n: int) -> Array:
    """Random levels under sane scales: the gguf package cannot encode every type."""
    rng, (weights, size) = np.random.default_rng(0), _SIZES[kind]
    blocks = rng.integers(0, 256, (_PERIOD, n // weights, size), np.uint8)
    scales = rng.uniform(1e-3, 2e-3, (_PERIOD, n // weights, 1))
    # Q4_K's second scale multiplies the minima, which then centre the levels.
    for start, factor in zip(_SCALES_AT[kind], (1, 7.5), strict=False):
        blocks[:, :, start : start + 2] = (factor * scales).astype("float16").view(np.uint8)
    return blocks.reshape(_PERIOD, -1)


@dataclass(frozen=True)
class Quantized(Linear):
    """The operands are X and the blocks. A `storage` holds the same values in another way."""

    kind: str = "Q4_0"
    rounds: bool = False  # whether X may be rounded to 8 bits

    @property
    def label(self) -> str:
        return f"{self.kind} {super().label}"

    @property
    def precision(self) -> str:
        return "int8" if self.rounds else super().precision

    @property
    def file_bytes(self) -> int:
        weights, size = _SIZES[self.kind]
        return self.m * self.n // weights * size

    @property
    def layers(self) -> int:
        """Those that one call passes through."""
        if self.rows > _MOST_ROWS_FROM_MEMORY:
            return 1
        return -(-machine.uncached_bytes() // self.file_bytes)

    @property
    def flops(self) -> int:
        return self.layers * super().flops

    @property
    def nbytes(self) -> int:
        return self.layers * self.file_bytes

    def operands(self) -> list[Array]:
        X = np.random.default_rng(1).standard_normal((self.rows, self.n), "float32")
        return [X, _distinct_rows(self.kind, self.n)[np.arange(self.m) % _PERIOD]]

    def weights(self) -> Array:
        return self._distinct_weights()[np.arange(self.m) % _PERIOD]

    def answers(self) -> list[Array]:
        X = self.operands()[0].astype("float64")
        return [self.checked_part((X @ self._distinct_weights().T)[:, np.arange(self.m) % _PERIOD])]

    def _distinct_weights(self) -> Array:
        import gguf

        blocks = _distinct_rows(self.kind, self.n)
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.kind])


def rounding(case: Any) -> Quantized:
    return replace(case, rounds=True)
