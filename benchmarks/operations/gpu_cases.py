"""The cases that only the GPU benchmarks have, their contenders, and the ceilings beside them."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..harness.cases import Attention, Case, Linear
from ..harness.comparison import Call
from ..harness.formulas import Array
from ..harness.libraries import Library
from .experts import Experts

_COPIED_ROW = 64
_CHECKED_COLUMNS = 8


@dataclass(frozen=True)
class Copy(Linear):
    """X alone, whose bytes are read and written as fast as memory allows."""

    def answers(self) -> list[Array]:
        return [self.checked_part(self.operands()[0]).astype("float64")]


@dataclass(frozen=True)
class Frozen(Linear):
    @property
    def label(self) -> str:
        return f"{super().label}, {self.storage}"


@dataclass(frozen=True)
class CachedAttention(Attention):
    @property
    def nbytes(self) -> int:
        elements = 2 * self.heads * self.depth * (self.queries + self.keys)
        return elements * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class Mixture(Experts):
    @property
    def label(self) -> str:
        return f"{super().label}, {self.storage or self.dtype}"

    @property
    def nbytes(self) -> int:
        """Of the experts that are read, if the tokens choose different ones."""
        expert = Linear((1,), self.n, self.m, dtype=self.dtype, storage=self.storage)
        return min(self.tokens * self.chosen, self.experts) * expert.nbytes

    def operands(self) -> list[Array]:
        *floating, routings = super().operands()
        return [*(array.astype(self.dtype) for array in floating), routings]


@dataclass(frozen=True)
class Step(Linear):
    """Y, dX, dW and db of a layer with tanh, whose slope no rounding can turn as it can ReLU's."""

    @property
    def flops(self) -> int:
        return 3 * super().flops

    def operands(self) -> list[Array]:
        dY, _, _ = Linear(self.leading, self.m, 1, dtype=self.dtype).operands()
        return [*super().operands(), dY]

    def checked_part(self, result: Array) -> Array:
        return result[..., :_CHECKED_COLUMNS]

    def answers(self) -> list[Array]:
        X, W, b, dY = self._operands_in_float64()
        Y, part = np.tanh(X @ W.T + b), self.checked_part
        dZ = dY * (1 - Y * Y)
        return [part(Y), dZ @ part(W), dZ.T @ part(X), part(dZ.sum(axis=0))]


def as_dense(case: Case) -> Case:
    return replace(case, storage=None)


def as_copy(case: Case) -> Copy:
    """One that moves as many bytes, half of them each way."""
    return Copy((max(case.nbytes // (2 * 4 * _COPIED_ROW), 1),), _COPIED_ROW, _COPIED_ROW)


def as_product(case: Case) -> Linear:
    """One dense product with as many operations."""
    n, m = (case.n, case.m) if isinstance(case, Linear | Experts) else 2 * [case.keys]
    return Linear((max(case.flops // (2 * n * m), 1),), n, m, bias=False, dtype=case.dtype)


def copy(case: Copy, library: Library, X: Array, W: Array, b: Array) -> Call:
    Y = library.xp.empty_like(X)
    copy_to = library.xp.Tensor.copy_ if library.xp.__name__ == "torch" else library.xp.copyto
    return lambda: (copy_to(Y, X), Y)[1]


def _frozen_copies(case: Case, library: Library, W: Array, b: Array) -> list[Any]:
    """The harness counts copies by the dense bytes, so that it alone would leave them cached."""
    import xplinear

    layers = [xplinear.Linear(W, b).freeze(case.storage)]
    count = -(-W.nbytes // layers[0].nbytes) if library.rotated_bytes else 1
    return layers + [xplinear.Linear(W, b).freeze(case.storage) for _ in range(count - 1)]


def frozen(case: Frozen, library: Library, X: Array, W: Array, b: Array) -> Call:
    layers = itertools.cycle(_frozen_copies(case, library, W, b))
    return lambda: next(layers)(X)


def indexed(case: Mixture, library: Library, X: Array, W: Array, b: Array, routings: Array) -> Call:
    from xplinear import Linear, indexed_linear

    turns, rows = itertools.cycle(list(routings)), X[:, None, :]
    if case.storage:
        W, b = [Linear(*expert).freeze(case.storage) for expert in zip(W, b, strict=True)], None
    return lambda: indexed_linear(rows, W, next(turns), b)


def plain_experts(
    case: Mixture, library: Library, X: Array, W: Array, b: Array, routings: Array
) -> Call:
    """As models spell it: the host reads the routing, and each expert multiplies its own rows."""
    xp, turns = library.xp, itertools.cycle(list(routings))

    def one_token() -> Array:
        return xp.stack([X @ W[e].T + b[e] for e in next(turns)[0].tolist()]).swapaxes(0, 1)

    def call() -> Array:
        keys = next(turns).reshape(-1)
        order, start = xp.argsort(keys), 0
        Y = xp.empty((len(keys), case.m), dtype=X.dtype, **_beside(X))
        for expert, size in enumerate(np.bincount(keys.tolist()).tolist()):
            if size:
                own = order[start : (start := start + size)]
                Y[own] = X[own // case.chosen] @ W[expert].T + b[expert]
        return Y.reshape(case.tokens, case.chosen, case.m)

    return one_token if case.tokens == 1 else call


def _beside(array: Array) -> dict[str, Any]:
    return {"device": array.device} if hasattr(array, "is_cuda") else {}


def step(case: Step, library: Library, X: Array, W: Array, b: Array, dY: Array) -> Call:
    from xplinear import linear_vjp

    def call() -> list[Array]:
        Y, pullback = linear_vjp(X, W, b, activation="tanh")
        return [Y, *pullback(dY)]

    return call


def plain_step(case: Step, library: Library, X: Array, W: Array, b: Array, dY: Array) -> Call:
    def call() -> list[Array]:
        Y = library.xp.tanh(X @ W.T + b)
        dZ = dY * (1 - Y * Y)
        return [Y, dZ @ W, dZ.T @ X, dZ.sum(axis=0, dtype="float32")]

    return call


def autograd_step(case: Step, library: Library, *operands: Array) -> Call:
    torch, learned = library.xp, [array.requires_grad_() for array in operands[:3]]

    def call() -> list[Array]:
        with torch.enable_grad():
            Y = torch.nn.functional.linear(*learned).tanh()
        return [Y.detach(), *torch.autograd.grad(Y, learned, operands[3])]

    return call
