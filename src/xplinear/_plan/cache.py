"""The plan cache. A plan depends only on types, shapes, dtypes and options, and holds no array.

That keeps the checks complete and a tiny call cheap. Under `torch.compile` nothing is cached.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .._core import dtypes
from .._core.routes import Route
from .._dispatch import backend_of, signature
from .._kernel import native
from .operands import Operands

# A server meets new shapes all day, so the cache must not grow without end.
_MOST_PLANS = 4096

PLANS: dict[Hashable, Any] = {}
# ``fingerprint(option, option, *operands)`` is the kernel's quicker key for the calls that matter
# most, or None. Its entries are a route's `run`, and the options, whose addresses are in the key.
fingerprint: Callable[..., bytes | None] = native.fingerprint if native else lambda *_: None
# The same, from (causal, grouped, scale, softcap, Q, K, V, mask, bias).
attention_fingerprint: Callable[..., bytes | None] = (
    native.attention_fingerprint if native else lambda *_: None
)
find_entry = PLANS.get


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
    if key is None or not _is_reusable(used, given):
        return False
    if len(PLANS) >= _MOST_PLANS:
        PLANS.clear()
    try:
        PLANS[key, options] = plan
    except TypeError:
        return False
    return True


def find_kin(family: Hashable) -> Any:
    """The plan that was last kept for a family of calls that differ in one length, or None."""
    entry = PLANS.get(family)
    return None if entry is None else entry[0]


def succeed(plan: Any, family: Hashable, options: Hashable, signed: tuple[Any, Any, Any]) -> None:
    """Let `find` and `find_kin` give `plan`, which takes the place of its family's last one."""
    key, entry = (signature(*signed), options), PLANS.get(family)
    if entry is not None:
        PLANS.pop(entry[1], None)
    PLANS[key], PLANS[family] = plan, (plan, key)


def keep_shortcut(route: Route, options: tuple[str | None, str | None], *operands: Any) -> None:
    """Add the fingerprint of a call whose plan was kept."""
    interned = _interned(options)
    key = fingerprint(*interned, *operands)
    if key is not None:
        PLANS[key] = route.run, interned


def keep_bound_attention(route: Route, options: Sequence[Any], operands: Sequence[Any]) -> None:
    """Add the fingerprint of an attention whose plan was kept, if its route needs no Python."""
    if route.bind is None:
        return
    interned = _interned(options)
    key = attention_fingerprint(*interned, *operands[:5])
    if key is not None and key not in PLANS and (bound := route.bind(operands)):
        PLANS[key] = bound, interned


def _interned(options: Sequence[Any]) -> list[Any]:
    return [sys.intern(option) if type(option) is str else option for option in options]


def _is_reusable(used: Operands, given: Sequence[Any]) -> bool:
    if any(array is not passed for array, passed in zip(used.arrays, given, strict=True)):
        return False
    # A signature describes one library's arrays: of a Dask b beside NumPy it holds only the type.
    if any(backend_of(operand) not in (None, used.backend) for operand in given):
        return False
    library = used.backend.library
    # With two integer operands the dtype may be a default, which the user can change.
    return library.may_cache() and (
        library.has_fixed_defaults
        or any(library.dtype_name(array) not in dtypes.INTEGERS for array in given[:2])
    )
