"""Which backend serves a value. Only libraries that are already imported are looked at."""

import sys
from collections.abc import Callable
from typing import Any

import array_api_compat
import numpy as np

from .._backends import numpy as numpy_backend
from .._core.library import Library
from .._core.routes import Backend

NUMPY = numpy_backend.BACKEND

_modules = sys.modules
# (module, class, loader) of the backends that stand above this module.
_REGISTERED: list[tuple[str, str, Callable[[], Backend]]] = []
# The backends of the libraries that have only the definitions.
_FOR_NAMESPACE: dict[Any, Backend] = {}


def register(module: str, array_class: str, load: Callable[[], Backend]) -> None:
    """Add a backend that is itself a client of the plans, and so cannot be imported from here."""
    _REGISTERED.append((module, array_class, load))


def backend_of(value: Any) -> Backend | None:
    """The backend that owns `value`, or None for numbers, lists and other array-likes."""
    if isinstance(value, np.ndarray):
        is_column = value.ndim == 1 and value.dtype.hasobject  # such as a table's embeddings
        return None if is_column or isinstance(value, np.matrix) else NUMPY
    if value is None or isinstance(value, (int, float, complex, list, tuple, np.generic)):
        return None
    # Plain import statements: torch.compile traces those, but not importlib.
    if _is_instance(value, "torch", "Tensor"):
        from .._backends.torch import BACKEND as backend
    elif _is_instance(value, "cupy", "ndarray"):
        from .._backends.cupy import BACKEND as backend
    elif _is_instance(value, "jax", "Array"):
        from .._backends.jax import BACKEND as backend
    elif _is_instance(value, "mlx.core", "array"):
        from .._backends.mlx import BACKEND as backend
    elif _is_instance(value, "ndonnx", "Array"):
        from .._backends.ndonnx import BACKEND as backend
    elif _is_instance(value, "sparse", "SparseArray"):
        from .._backends.pydata_sparse import BACKEND as backend
    elif "scipy.sparse" in _modules and _modules["scipy.sparse"].issparse(value):
        from .._backends.scipy_sparse import BACKEND as backend
    else:
        return _other_backend(value)
    return backend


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
    if "jax" in _modules and hasattr(type(value), "__jax_array__"):
        # Such as Flax's `nnx.Param`: an array-like, unless it holds what NumPy cannot read.
        inner = value.__jax_array__()
        if isinstance(inner, _modules["jax"].core.Tracer):
            return backend_of(inner)
    if not hasattr(type(value), "__array_namespace__"):
        return None
    xp = array_api_compat.array_namespace(value)
    if xp not in _FOR_NAMESPACE:
        name = getattr(xp, "__name__", type(xp).__name__).partition(".")[0]
        _FOR_NAMESPACE.setdefault(xp, Backend(Library(name, xp), {}))
    return _FOR_NAMESPACE[xp]


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in _modules and isinstance(value, getattr(_modules[module], name, ()))
