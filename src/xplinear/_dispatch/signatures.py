"""What a plan depends on in its operands, and when a tracer forbids caching it."""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .backends import backend_of

_ndarray = np.ndarray
_modules = sys.modules
# The signature function of each array type met so far.
_SIGNATURES: dict[type, Callable[[Any, Any, Any], Hashable | None]] = {}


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
    # torch.compile would guard on the contents of every cache that it saw being read.
    if is_dynamo_tracing() or (type(b) is int and _may_overflow(b)):
        return None
    sign = _SIGNATURES.get(kind)
    if sign is None:
        backend = backend_of(X)
        if backend is None:
            return None
        sign = _SIGNATURES[kind] = backend.library.signature
    return sign(X, W, b)


def _may_overflow(b: int) -> bool:
    """Whether some result dtype cannot hold `b`, so that each call must check its value."""
    return b.bit_length() > 31


def is_dynamo_tracing() -> bool:
    """Whether torch.compile is reading this very code, and so cannot follow a C function."""
    compiler = _modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()
