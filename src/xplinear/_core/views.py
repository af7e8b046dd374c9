"""Views for the libraries whose arrays can be written to, but whose transposes are copies."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from .typing import OwnArray as Array

Change: TypeAlias = Callable[[Array], Array]

_OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"
_WRITERS = "__setitem__", *(f"__i{name}__" for name in _OPERATORS)


def _recast(array: Array, subclass: type) -> Array:
    array.__class__ = subclass
    return array


def _assign(kind: type[Any], array: Array, values: Array) -> None:
    kind.__setitem__(array, ..., values)


def tied(
    base: Array,
    there: Change,
    back: Change,
    recast: Callable[[Array, type], Array] = _recast,
    assign: Callable[[type[Any], Array, Array], None] = _assign,
) -> Array:
    """``there(base)``, in a subclass that repeats each write on `base`."""
    plain = there(base)
    kind: Any = type(plain)
    view = recast(plain, _subclass(kind, assign))
    view._tie = base, there, back
    return view


def have_one_base(first: Array, second: Array) -> bool:
    return hasattr(first, "_tie") and hasattr(second, "_tie") and first._tie[0] is second._tie[0]


@functools.cache
def _subclass(kind: type[Any], assign: Callable[[type[Any], Array, Array], None]) -> type:
    def writer(name: str) -> Callable[..., Array]:
        def write(view: Array, *arguments: Any) -> Array:
            base, there, back = view._tie
            now = there(base)  # which may have changed since the view was made
            getattr(now, name)(*arguments)
            assign(type(base), base, back(now))
            assign(kind, view, now)
            return view

        return write

    members: dict[str, Any] = {name: writer(name) for name in _WRITERS if hasattr(kind, name)}
    # What the library or pickle makes of a view is a plain array.
    members["__new__"] = lambda _, *arguments, **options: kind(*arguments, **options)
    members["__reduce_ex__"] = lambda view, _: (copy.copy, (view._tie[1](view._tie[0]),))
    return type(kind.__name__, (kind,), members)
