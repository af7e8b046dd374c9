"""`indexed_linear` beside loops over the experts."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..harness.cases import Case, Linear
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library

# Calls take these in turn: a model does not choose the same experts for every token.
_ROUTINGS = 16
_CHECKED_TOKENS = 4


@dataclass(frozen=True)
class Experts(Case):
    tokens: int
    experts: int
    chosen: int
    n: int
    m: int

    @property
    def label(self) -> str:
        return f"{self.tokens}, top-{self.chosen} of {self.experts}, {self.n} → {self.m}"

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.chosen * self.n * self.m

    def operands(self) -> list[Array]:
        X, W, b = Linear((self.tokens,), self.n, self.experts * self.m).operands()
        scores = np.random.default_rng(3).random((_ROUTINGS, self.tokens, self.experts))
        routings = np.argsort(scores)[..., : self.chosen].copy()
        return [X, W.reshape(-1, self.m, self.n), b.reshape(-1, self.m), routings]

    def checked_part(self, result: Array) -> Array:
        return result[-_CHECKED_TOKENS:, ...]

    def answers(self) -> list[Array]:
        X, W, b, routings = self.operands()
        rows = zip(self.checked_part(X), self.checked_part(routings[0]), strict=True)
        return [np.array([W[chosen] @ x.astype("float64") + b[chosen] for x, chosen in rows])]


def _indexed(
    case: Experts, library: Library, X: Array, W: Array, b: Array, routings: Array
) -> Call:
    from xplinear import indexed_linear

    turns, rows = itertools.cycle(list(routings)), X[:, None, :]
    return lambda: indexed_linear(rows, W, next(turns), b)


def _loop(case: Experts, X: Array, routings: Array, experts: list[Callable[..., Array]]) -> Call:
    """One sort, one gather, and a product for each expert that has rows."""
    turns = itertools.cycle(list(routings))

    def one_token() -> Array:
        return np.concatenate([experts[expert](X) for expert in next(turns)[0].tolist()])[None]

    def call() -> Array:
        keys = next(turns).ravel()
        order = np.argsort(keys, kind="stable")
        rows, Y, start = X[order // case.chosen], np.empty((len(keys), case.m), X.dtype), 0
        for expert, size in enumerate(np.bincount(keys).tolist()):
            if size:
                own = slice(start, start := start + size)
                Y[order[own]] = experts[expert](rows[own])
        return Y.reshape(case.tokens, case.chosen, case.m)

    return one_token if case.tokens == 1 else call


def _numpy_loop(
    case: Experts, library: Library, X: Array, W: Array, b: Array, routings: Array
) -> Call:
    def expert(columns: Array, bias: Array, rows: Array) -> Array:
        Z = rows @ columns
        Z += bias
        return Z

    experts = [functools.partial(expert, w.T, bias) for w, bias in zip(W, b, strict=True)]
    return _loop(case, X, routings, experts)


def _linear_loop(
    case: Experts, library: Library, X: Array, W: Array, b: Array, routings: Array
) -> Call:
    from xplinear import linear

    experts = [lambda rows, w=w, c=c: linear(rows, w, c) for w, c in zip(W, b, strict=True)]
    return _loop(case, X, routings, experts)


def _comparison(name: str, title: str, *mixtures: tuple[int, int, int, int]) -> Comparison:
    peers = [Contender("a NumPy loop", _numpy_loop), Contender("a loop of `linear`", _linear_loop)]
    cases = [Experts(tokens, *mixture) for mixture in mixtures for tokens in (1, 16, 512)]
    return Comparison(name, title, Contender("`indexed_linear`", _indexed), peers, cases)


COMPARISONS = [
    _comparison("experts-small", "Experts of 128 KiB", (8, 2, 128, 256), (64, 8, 128, 256)),
    _comparison("experts-large", "Experts of 2 and 8 MiB", (8, 2, 1024, 2048), (64, 8, 1024, 512)),
]
