"""The plan cache, and the fast path through it. Under `torch.compile` nothing is cached.

A plan holds no array and depends on no values, which keeps the checks complete and a call cheap.
"""

import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

from .._core import dtypes
from .._core.plans import PLANS, store
from .._core.routes import ANY_ROWS, Backend, Route
from .._dispatch import backend_of, route, signature
from .._kernel import native
from .inputs.operands import Operands

_TAGS = itertools.count()
_Call = TypeVar("_Call")


class Plan(NamedTuple, Generic[_Call]):
    backend: Backend
    call: _Call
    route: Route


class FastPath:
    """A public function's way past its plan, for NumPy's arrays and CPU tensors.

    ``repeat(*operands, *options)`` gives the result of a call like one that was kept, or None. The
    kernel makes the key, of every argument, and gives up at a type that it does not know.
    `free` names the lengths that it leaves out, one of the kernel's `FREE_LENGTHS`.
    """

    def __init__(self, operands: int, free: str = "nothing") -> None:
        self._form = next(_TAGS), operands, native and native.FREE_LENGTHS.index(free)
        self.repeat: Callable[..., Any] = (
            native.bind_repeat(PLANS, *self._form) if native else lambda *_: None
        )

    def keep(self, route: Route, *arguments: Any, rows: int | None = 0) -> None:
        """For a call whose plan was kept. A route with no shortcut serves only these shapes."""
        if route.shortcut is None:
            self.add(arguments, None, route.run, is_exact=True)
            return
        run, bind = route.shortcut
        self.add(arguments, bind and bind(), run, route.rows_like(rows or 0))

    def add(
        self,
        arguments: Sequence[Any],
        in_kernel: Any,
        in_python: Callable[..., Any] | None,
        extents: range = ANY_ROWS,
        *,
        is_exact: bool = False,
    ) -> None:
        """The two parts of a `Shortcut`, for the calls with these numbers of rows."""
        # The key holds the addresses of texts, so the entry keeps them alive.
        texts = [sys.intern(each) for each in arguments if type(each) is str]
        key = native and native.fingerprint(*self._form, is_exact, *arguments)
        if key is not None:
            others = [entry for entry in PLANS.get(key, ()) if entry[0] != extents.start]
            store(key, (*others, (extents.start, extents.stop, in_kernel, in_python, texts)))


def find(options: Hashable, X: Any, W: Any, b: Any) -> Any:
    """The plan that was kept for operands like these, or None.

    `options` is all else that it depends on, and differs between operations.
    """
    key = signature(X, W, b)
    if key is None:
        return None
    try:
        return PLANS.get((key, options))
    except TypeError:  # symbolic lengths have no hash, nor do some options that will be refused
        return None


def keep(
    plan: Any, options: Hashable, signed: tuple[Any, Any, Any], given: Sequence[Any], used: Operands
) -> bool:
    """Let ``find(options, *signed)`` give `plan`, if the `given` operands were `used` unchanged."""
    key = signature(*signed)
    dtype = getattr(getattr(plan, "call", None), "dtype", None)
    if key is None or not is_reusable(used, given, dtype):
        return False
    try:
        store((key, options), plan)
    except TypeError:
        return False
    return True


def routed(backend: Backend, call: Any, example: Any) -> Route:
    """`route`, for a call that follows from a checked one. `example` is one of its operands."""
    signed = example, example, None
    if (found := find((backend, call), *signed)) is None:
        found = route(backend, call)
        keep(found, (backend, call), signed, [example], Operands(backend, None, [example]))
    return cast("Route", found)


def is_reusable(used: Operands, given: Sequence[Any], dtype: str | None = None) -> bool:
    """`dtype` is the result's, if known."""
    if any(array is not passed for array, passed in zip(used.arrays, given, strict=True)):
        return False
    # A signature describes one library's arrays: of a Dask b beside NumPy it holds only the type.
    if any(backend_of(operand) not in (None, used.backend) for operand in given):
        return False
    library = used.backend.library
    # With two integer operands, a floating result has a default dtype, which the user can change.
    return library.may_cache() and (
        library.has_fixed_defaults
        or dtype in dtypes.INTEGERS
        or any(library.dtype_name(array) not in dtypes.INTEGERS for array in given[:2])
    )
