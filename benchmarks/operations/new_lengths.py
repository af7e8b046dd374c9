"""Small calls whose rows, or keys, are more at each call, beside the same calls made again."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..harness.cases import Attention, Case, Linear
from ..harness.comparison import Call, Comparison, Contender, Reading, Reporting
from ..harness.formulas import Array
from ..harness.libraries import Library

_LENGTHS = range(2, 102)
# Neither changes the result, so that the plain call does the same work.
_WINDOW, _SINK = (_LENGTHS[-1], 0), -1e4


@dataclass(frozen=True)
class Growing(Case):
    label: str
    last: Linear | Attention

    def operands(self) -> list[Array]:
        return self.last.operands()

    def checked_part(self, result: Array) -> Array:
        return self.last.checked_part(result)

    def answers(self) -> list[Array]:
        return self.last.answers()


def _calls(case: Growing, library: Library, is_plain: bool, *operands: Array) -> list[Call]:
    import xplinear

    if isinstance(case.last, Attention):
        Q, K, V = operands
        sinks = library.xp.full((case.last.heads,), _SINK, dtype=Q.dtype)
        extra = {"window": {"window": _WINDOW}, "sinks": {"sinks": sinks}}[case.label]
        step = partial(xplinear.attention, causal="lower_right", **({} if is_plain else extra))
        return [partial(step, Q, K[..., :keys, :], V[..., :keys, :]) for keys in _LENGTHS]
    X, W, b = operands
    layer = xplinear.Linear(W, b)
    functions: dict[str, Callable[..., Any]] = {
        "`linear`": lambda X: xplinear.linear(X, W, b),
        "a layer": layer,
        "a frozen layer": layer.freeze(),
    }
    return [partial(functions[case.label], X[:rows]) for rows in _LENGTHS]


def _passes(case: Growing, library: Library, is_repeated: bool, *operands: Array) -> Call:
    from xplinear._plan.cache import PLANS

    first, *others = _calls(case, library, is_repeated, *operands)

    def run() -> tuple[Array, Reading]:
        PLANS.clear()  # or no length would be new
        first()
        for _ in range(1 + is_repeated):
            start = time.perf_counter()
            for call in others:
                Y = call()
        return Y, {"seconds": (time.perf_counter() - start) / len(others)}

    return Reporting(run)


def at_new_lengths(case: Growing, library: Library, *operands: Array) -> Call:
    return _passes(case, library, False, *operands)


def repeated(case: Growing, library: Library, *operands: Array) -> Call:
    return _passes(case, library, True, *operands)


def comparisons(backend: str) -> Iterator[Comparison]:
    product, step = Linear((_LENGTHS[-1],), 32, 32), Attention(1, _LENGTHS[-1], heads=4, depth=32)
    new = Contender("a new length", at_new_lengths, backend)
    again = Contender("a repeated plain call", repeated, backend)
    for name, title, cases in [
        ("rows", "A call at a new number of rows", ["`linear`", "a layer", "a frozen layer"]),
        ("keys", "A decoder's step with options", ["window", "sinks"]),
    ]:
        grown = [Growing(label, product if name == "rows" else step) for label in cases]
        yield Comparison(f"{backend}-new-{name}", title, new, [again], grown, "x the time")
