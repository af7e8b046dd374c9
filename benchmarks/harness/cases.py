"""The problems that are timed: their operands, their size and their float64 answers."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
from array_api_compat import array_namespace

from . import formulas
from .formulas import Array

_CHECKED_ROWS = 64
# Large operands repeat this many random numbers. It is prime, so no two rows come out alike.
_PERIOD = 1_000_003
# On the norm of the error over the norm of the answer.
_TOLERANCES = {"float32": 1e-5, "float16": 4e-3, "bfloat16": 2e-2, "int8": 2e-2}
_TOLERANCES |= {"int16": 5e-3, "int7": 4e-2, "int4": 0.12}
# Between unit vectors.
_TOLERANCES |= {f"cosine {least}": math.sqrt(2 - 2 * least) for least in (0.9, 0.999)}


class WrongResultError(Exception):
    pass


def check(results: list[Array], answers: list[Array], precision: str) -> list[float]:
    """Returns each result's error."""
    shapes, wanted = [Y.shape for Y in results], [Y.shape for Y in answers]
    if shapes != wanted:
        raise WrongResultError(f"the result has shapes {shapes}, not {wanted}")
    pairs = zip(results, answers, strict=True)
    errors = [float(np.linalg.norm(Y - Z) / np.linalg.norm(Z)) for Y, Z in pairs]
    for error in errors:
        if not error <= _TOLERANCES[precision]:
            raise WrongResultError(f"the result is off by {error:.1e}, too much for {precision}")
    return errors


def _random(seed: int, shape: tuple[int, ...], dtype: str, scale: float = 1) -> Array:
    values = np.random.default_rng(seed).standard_normal(min(math.prod(shape), _PERIOD), "float32")
    return np.resize((values * scale).astype(dtype), shape)


def _spread(rows: int) -> slice:
    """Rows from all over, the last among them. An odd step meets every position in a tile."""
    step = rows // _CHECKED_ROWS | 1
    return slice((rows - 1) % step, None, step)


@functools.cache
def _bytes_a_weight(storage: Any) -> float:
    import xplinear

    return xplinear.Linear(np.ones((256, 256), "float32")).freeze(storage).nbytes / 256**2


@dataclass(frozen=True, kw_only=True)
class Case:
    """Each kind also has a `label`."""

    dtype: str = "float32"
    storage: Any = None  # of frozen weights
    flops: ClassVar[int] = 0  # 0 where no rate is reported
    nbytes: ClassVar[int] = 0  # of the operands and the result
    patience: ClassVar[int] = 1  # it is timed for this many times as long as others

    @property
    def precision(self) -> str:
        """What sets the tolerance of the check."""
        return str(self.storage or self.dtype)

    def operands(self) -> list[Array]:
        """NumPy arrays, with the same values in every process."""
        return []

    def answers(self) -> list[Array]:
        """The checked part of each result, computed in float64."""
        return []

    def checked_part(self, result: Array) -> Array:
        return result

    def _operands_in_float64(self) -> list[Array]:
        return [operand.astype("float64") for operand in self.operands()]


@dataclass(frozen=True)
class Linear(Case):
    leading: tuple[int, ...]
    n: int
    m: int
    activation: Any = None
    bias: bool = True

    @property
    def rows(self) -> int:
        return math.prod(self.leading)

    @property
    def label(self) -> str:
        shape = f"{'x'.join(map(str, self.leading))}, {self.n} → {self.m}"
        return " ".join(filter(None, [shape, self.dtype.replace("float32", ""), self.activation]))

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.n * self.m

    @property
    def nbytes(self) -> int:
        size = np.dtype(self.dtype).itemsize
        weights = self.m * self.n * (_bytes_a_weight(self.storage) if self.storage else size)
        return int(weights + size * (self.rows * (self.n + self.m) + self.m * self.bias))

    def operands(self) -> list[Array]:
        return [
            _random(0, (*self.leading, self.n), self.dtype),
            _random(1, (self.m, self.n), self.dtype, self.n**-0.5),
            _random(2, (self.m,), self.dtype, self.bias),
        ]

    def checked_part(self, result: Array) -> Array:
        return array_namespace(result).reshape(result, (self.rows, self.m))[_spread(self.rows), :]

    def answers(self) -> list[Array]:
        X, W, b = self.operands()
        X, W = X.reshape(-1, self.n)[_spread(self.rows)].astype("float64"), W.reshape(-1, self.n)
        blocks = np.array_split(W, -(-W.size // _PERIOD))  # all of W in float64 can take gigabytes
        Z = np.hstack([X @ block.astype("float64").T for block in blocks])
        return [formulas.activate(np, Z + b.astype("float64"), self.activation)]


def bare(case: Linear) -> Linear:
    return replace(case, activation=None, bias=False)


@dataclass(frozen=True)
class Attention(Case):
    """The queries are the last positions, and each sees the keys up to its own."""

    queries: int
    keys: int
    heads: int = 12
    depth: int = 64

    @property
    def label(self) -> str:
        return f"{self.heads} heads of {self.depth}, L = {self.queries}, S = {self.keys}"

    @property
    def flops(self) -> int:
        visible = self.queries * self.keys - self.queries * (self.queries - 1) // 2
        return 4 * self.heads * self.depth * visible

    @property
    def positions(self) -> Array:
        return np.arange(self.keys - self.queries, self.keys)

    def operands(self) -> list[Array]:
        lengths = enumerate([self.queries, self.keys, self.keys])
        return [_random(i, (1, self.heads, n, self.depth), self.dtype) for i, n in lengths]

    def checked_part(self, result: Array) -> Array:
        return result[..., _spread(self.queries), :]

    def answers(self) -> list[Array]:
        Q, K, V = self._operands_in_float64()
        bias = formulas.causal_bias(self.positions[_spread(self.queries)], self.keys, "float64")
        return [formulas.attention_weights(np, self.checked_part(Q), K, bias) @ V]


@dataclass(frozen=True)
class AttentionGradients(Attention):
    """Y, dQ, dK and dV, checked at the last positions, which only the last queries can see."""

    @property
    def label(self) -> str:
        return f"{super().label}, forward and backward"

    def operands(self) -> list[Array]:
        Q, K, V = super().operands()
        return [Q, K, V, _random(3, Q.shape, self.dtype)]

    def checked_part(self, result: Array) -> Array:
        return result[..., -_CHECKED_ROWS:, :]

    def answers(self) -> list[Array]:
        Q, K, V, dY = self._operands_in_float64()
        Q, dY = self.checked_part(Q), self.checked_part(dY)
        bias = formulas.causal_bias(self.positions[-_CHECKED_ROWS:], self.keys, "float64")
        P = formulas.attention_weights(np, Q, K, bias)
        dP = dY @ V.mT
        dS = P * (dP - np.sum(P * dP, axis=-1, keepdims=True)) / math.sqrt(self.depth)
        return [P @ V, dS @ K, self.checked_part(dS.mT) @ Q, self.checked_part(P.mT) @ dY]
