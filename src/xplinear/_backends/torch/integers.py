"""Large integer products of CPU tensors: torch's own loop is slow, and ignores Ctrl-C."""

import functools
from typing import Any

import numpy as np
import torch

from ..._core import dtypes, thresholds
from ..._core.calls import LinearCall
from ..._core.library import Library
from ..._core.routes import Find, Route, Unsuited
from ..._core.runs import LinearRoute
from ..._core.typing import OwnArray as Array
from .. import numpy as numpy_backend
from ..numpy import blas
from . import states
from .access import ACCESS

# Sums below these are exact. float64 has a margin, since the magnitudes are read in float32.
_EXACT_BELOW = {"float32": 1 << 24, "float64": 1 << 52}


def linear_route(library: Library, call: LinearCall, find: Find) -> LinearRoute | str:
    if call.dtype not in dtypes.INTEGERS or states.is_compiling():
        return ""
    if states.why_not(call.device, (*call.x_shape, call.m)) or not call.n * call.m:
        return ""

    @functools.cache
    def floating(dtype: str) -> Route:
        return find(call.without_epilogue()._replace(x_dtype=dtype, w_dtype=dtype, dtype=dtype))

    def run(X: Array, W: Array, b: Any) -> Array:
        singles = X.float(), W.float()
        bound = call.n * _magnitude(singles[0]) * _magnitude(singles[1])
        # A user's setting may let torch's own float32 product round its operands.
        if bound < _EXACT_BELOW["float32"] and _is_kernel(floating("float32"), *singles):
            Y = floating("float32").run(*singles, None).long()
        elif bound < _EXACT_BELOW["float64"]:
            Y = floating("float64").run(X.double(), W.double(), None).long()
        else:
            exact: Any = blas.integer_route(numpy_backend.BACKEND.library, call.without_epilogue())
            Y = torch.tensor(exact.run(np.from_dlpack(X), np.from_dlpack(W), None), device="cpu")
        if b is None:
            return Y
        return Y.add_(int(b) if call.b_shape is None else b.reshape(call.flat_bias_shape).long())

    least_rows = -(-thresholds.LEAST_INTEGER_TENSOR_WORK // (call.n * call.m))
    unsuited = Unsuited(range(least_rows), "torch's integer loop is as fast for a small product")
    return Route("integer", run, blas.INTEGER_REASON, ACCESS.guard, unsuited=(unsuited,))


def _is_kernel(route: Route, X: Array, W: Array) -> bool:
    return route.name == "kernel" and (route.guard is None or route.guard(X, W, None) is None)


def _magnitude(array: Array) -> float:
    least, most = torch.aminmax(array)
    return float(max(most.item(), -least.item()))
