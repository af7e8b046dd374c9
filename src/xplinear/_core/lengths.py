"""Lengths that a tracer records, where it has no symbolic integers of its own.

`torch.jit.trace` gives each length as a 0-D tensor, and follows arithmetic on it. The rules need
numbers, to check the example. A `RecordedLength` is both.
"""

import operator
from collections.abc import Callable
from typing import Any


def _recording(operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        return RecordedLength(operation(int(left), int(right)), operation(live(left), live(right)))

    return apply, lambda right, left: apply(left, right)


class RecordedLength(int):
    """Compares as the example's length, so only a check may compare it: never a choice."""

    source: Any

    def __new__(cls, example: int, source: Any) -> "RecordedLength":
        length = super().__new__(cls, example)
        length.source = source
        return length

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    __add__, __radd__ = _recording(operator.add)
    __sub__, __rsub__ = _recording(operator.sub)
    __mul__, __rmul__ = _recording(operator.mul)
    __floordiv__, __rfloordiv__ = _recording(operator.floordiv)


def is_recorded(length: Any) -> bool:
    return type(length) is RecordedLength


def live(length: Any) -> Any:
    """`length` as the library's functions must get it, for the trace to follow it."""
    return length.source if is_recorded(length) else length


def may_broadcast_later(first: Any, second: Any) -> bool:
    """Whether both are 1 in the example, which does not tell which of them stays 1."""
    return is_recorded(first) and is_recorded(second) and first == second == 1


def common(first: Any, second: Any) -> Any:
    """What two lengths that are equal, at least in a trace's example, broadcast to."""
    if not may_broadcast_later(first, second):
        return first
    a, b = first.source, second.source
    return RecordedLength(1, a + (b - a) * (a == 1))
