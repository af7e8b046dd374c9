"""The selector: which backend serves a value. It looks only at libraries already imported."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from . import portable
from .numpy import BACKEND as _NUMPY
from .portable import Backend

__all__ = ["NUMPY", "Backend", "backend_of", "signature"]

NUMPY: Backend = _NUMPY

_ndarray = np.ndarray
_modules = sys.modules
# The signature function of each array type met so far.
_SIGNATURES: dict[type, Callable[[Any, Any, Any], Hashable | None]] = {}


def backend_of(value: Any) -> Backend | None:
    """The backend that owns `value`, or None for numbers, lists and other array-likes."""
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.matrix) else NUMPY
    if value is None or isinstance(value, (int, float, complex, list, tuple, np.generic)):
        return None
    # Plain import statements: torch.compile traces those, but not importlib.
    if _is_instance(value, "torch", "Tensor"):
        from .torch import BACKEND as backend
    elif _is_instance(value, "cupy", "ndarray"):
        from .cupy import BACKEND as backend
    elif _is_instance(value, "dask.array", "Array"):
        from .dask import BACKEND as backend
    elif _is_instance(value, "jax", "Array"):
        from .jax import BACKEND as backend
    elif "scipy.sparse" in _modules and _modules["scipy.sparse"].issparse(value):
        from .scipy_sparse import BACKEND as backend
    elif hasattr(type(value), "__array_namespace__"):
        backend = portable.for_namespace(value.__array_namespace__())
    else:
        return None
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
        sign = _SIGNATURES[kind] = backend.signature
    return sign(X, W, b)


def _may_overflow(b: int) -> bool:
    """Whether some result dtype cannot hold `b`, so that each call must check its value."""
    return b.bit_length() > 31


def _is_being_compiled() -> bool:
    # torch.compile would guard on the contents of every cache that it saw being read.
    compiler = _modules.get("torch.compiler")
    return compiler is not None and bool(compiler.is_compiling())


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in _modules and isinstance(value, getattr(_modules[module], name, ()))
