"""Which backend serves a value, and which of its routes takes a call.

Only libraries that are already imported are looked at.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import array_api_compat
import numpy as np

from ._backends import numpy as numpy_backend
from ._core import calls
from ._core.library import Library
from ._core.routes import Backend, Composed, Offer, Route
from ._core.settings import PORTABLE
from ._core.typing import Array
from ._core.weights import Weights
from ._standard import frozen, indexed
from ._standard import routes as standard

NUMPY = numpy_backend.BACKEND

_COMPOSED_DEFINITIONS = frozen.COMPOSED_DEFINITIONS | indexed.COMPOSED_DEFINITIONS
_ndarray = np.ndarray
_modules = sys.modules
# (module, class, loader) of the backends that stand above this module.
_REGISTERED: list[tuple[str, str, Callable[[], Backend]]] = []
# The backends of the libraries that have only the definitions.
_FOR_NAMESPACE: dict[Any, Backend] = {}
# The signature function of each array type met so far.
_SIGNATURES: dict[type, Callable[[Any, Any, Any], Hashable | None]] = {}


def register(module: str, array_class: str, load: Callable[[], Backend]) -> None:
    """Add a backend that is itself a client of the plans, and so cannot be imported from here."""
    _REGISTERED.append((module, array_class, load))


def backend_of(value: Any) -> Backend | None:
    """The backend that owns `value`, or None for numbers, lists and other array-likes."""
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.matrix) else NUMPY
    if value is None or isinstance(value, (int, float, complex, list, tuple, np.generic)):
        return None
    # Plain import statements: torch.compile traces those, but not importlib.
    if _is_instance(value, "torch", "Tensor"):
        from ._backends.torch import BACKEND as backend
    elif _is_instance(value, "cupy", "ndarray"):
        from ._backends.cupy import BACKEND as backend
    elif _is_instance(value, "jax", "Array"):
        from ._backends.jax import BACKEND as backend
    elif _is_instance(value, "mlx.core", "array"):
        from ._backends.mlx import BACKEND as backend
    elif _is_instance(value, "ndonnx", "Array"):
        from ._backends.ndonnx import BACKEND as backend
    elif _is_instance(value, "sparse", "SparseArray"):
        from ._backends.pydata_sparse import BACKEND as backend
    elif "scipy.sparse" in _modules and _modules["scipy.sparse"].issparse(value):
        from ._backends.scipy_sparse import BACKEND as backend
    else:
        return _other_backend(value)
    return backend


def signature(X: Any, W: Any, b: Any) -> Hashable | None:
    """All that a plan depends on in these operands, or None where it must not be cached."""
    kind = type(X)
    if kind is _ndarray:
        if type(W) is not _ndarray:
            return None
        b_type: Any = type(b)
        if b_type is _ndarray:
            return X.shape, X.dtype, W.shape, W.dtype, b.shape, b.dtype
        if b_type is int and _may_overflow(b):
            return None
        return X.shape, X.dtype, W.shape, W.dtype, b_type
    if _is_being_compiled() or (type(b) is int and _may_overflow(b)):
        return None
    sign = _SIGNATURES.get(kind)
    if sign is None:
        backend = backend_of(X)
        if backend is None:
            return None
        sign = _SIGNATURES[kind] = backend.library.signature
    return sign(X, W, b)


def route(backend: Backend, call: Any) -> Route:
    """The first of the backend's routes that takes `call`, or else the definition."""
    offers = backend.offers.get(type(call), ())
    if not (PORTABLE and backend.library.is_dense_in_memory):
        return _first(backend, call, offers)
    definition = _definition(backend, call)._replace(reason="XPLINEAR_PORTABLE=1 asks for it")
    if not isinstance(call, calls.LinearCall):
        return definition

    def obstacle(*operands: Any) -> str | None:
        return None if all(map(backend.library.is_dense, operands)) else "an operand is not dense"

    return _guarded(definition._replace(obstacle=obstacle), _first(backend, call, offers))


def resolve(route: Route, *operands: Any) -> Route:
    """The route that `route.run` would end up on with these operands, now, and its full reason."""
    while route.obstacle is not None and route.otherwise is not None:
        obstacle = route.obstacle(*operands)
        if obstacle is None:
            break
        route = route.otherwise._replace(reason=obstacle or route.reason or route.otherwise.reason)
    if route.details is None:
        return route
    return route._replace(reason=f"{route.reason} ({route.details(*operands)})")


def decoded(weights: Weights, rows: slice | None = None) -> Array:
    """The values that a frozen layer computes with. Not to be changed: they may be no copy."""
    arrangement = weights.arrangement
    return route(arrangement.backend, calls.DecodeCall(arrangement)).run(**weights.parts(rows))


def _first(backend: Backend, call: Any, offers: Sequence[Offer | Composed]) -> Route:
    declined = ""
    for position, offer in enumerate(offers):
        if isinstance(offer, Composed):
            found = offer.offer(backend.library, call, lambda other: route(backend, other))
        else:
            found = offer(backend.library, call)
        if isinstance(found, str):
            declined = found or declined
            continue
        if found.obstacle is not None:
            found = _guarded(found, _first(backend, call, offers[position + 1 :]))
        if found.shortcut is not None:
            found = found._replace(run=found.shortcut(found.run, (found.otherwise or found).run))
        return found if found.reason else found._replace(reason=declined)
    last = _definition(backend, call)
    return last._replace(reason=declined) if declined else last


def _guarded(first: Route, otherwise: Route) -> Route:
    obstacle: Any = first.obstacle
    usual, fallback = first.run, otherwise.run

    def run(*operands: Any) -> Any:
        return usual(*operands) if obstacle(*operands) is None else fallback(*operands)

    return first._replace(run=run, otherwise=otherwise)


def _definition(backend: Backend, call: Any) -> Route:
    if isinstance(call, calls.SavingAttentionCall):
        forward = route(backend, call.forward)
        return Route(forward.name, lambda operands: (forward.run(operands), None))
    if type(call) in _COMPOSED_DEFINITIONS:
        define = _COMPOSED_DEFINITIONS[type(call)]
        return define(backend.library, call, lambda other: route(backend, other))
    return standard.DEFINITIONS[type(call)](backend.library, call)


def _other_backend(value: Any) -> Backend | None:
    for module, array_class, load in _REGISTERED:
        if _is_instance(value, module, array_class):
            return load()
    if _is_instance(value, "torch.fx", "Proxy"):
        raise TypeError(
            "torch.fx.symbolic_trace cannot trace into xplinear, because its proxies have no "
            "shapes or dtypes to check. Make the calling function a leaf with torch.fx.wrap, or "
            "trace with torch.export or make_fx."
        )
    if not hasattr(type(value), "__array_namespace__"):
        return None
    xp = array_api_compat.array_namespace(value)
    if xp not in _FOR_NAMESPACE:
        name = getattr(xp, "__name__", type(xp).__name__).partition(".")[0]
        _FOR_NAMESPACE.setdefault(xp, Backend(Library(name, xp), {}))
    return _FOR_NAMESPACE[xp]


def _may_overflow(b: int) -> bool:
    """Whether some result dtype cannot hold `b`, so that each call must check its value."""
    return b.bit_length() > 31


def is_dynamo_tracing() -> bool:
    """Whether torch.compile is reading this very code, and so cannot follow a C function."""
    compiler = _modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()


def _is_being_compiled() -> bool:
    # torch.compile would guard on the contents of every cache that it saw being read.
    compiler = _modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in _modules and isinstance(value, getattr(_modules[module], name, ()))
