"""Large integer products of CPU tensors, through NumPy: torch's own loop ignores Ctrl-C."""

import math
from typing import Any

import numpy as np
import torch

from ..._core import dtypes, thresholds
from ..._core.calls import LinearCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import LinearRoute
from ..._core.typing import OwnArray as Array
from .. import numpy as numpy_backend
from ..numpy import blas
from . import states
from .access import ACCESS


def linear_route(library: Library, call: LinearCall) -> LinearRoute | str:
    """It may decline by the rows, since no plan for integer tensors is kept."""
    lengths = (*call.x_shape, call.m)
    if call.dtype not in dtypes.INTEGERS or states.is_compiling():
        return ""
    if states.why_not(call.device, lengths):
        return ""
    route = blas.integer_route(numpy_backend.BACKEND.library, call)
    if isinstance(route, str) or math.prod(lengths) < thresholds.LEAST_INTEGER_TENSOR_WORK:
        return ""

    def run(*operands: Any) -> Array:
        arrays: list[Array] = [
            np.from_dlpack(a) if isinstance(a, torch.Tensor) else a for a in operands
        ]
        return torch.from_numpy(route.run(*arrays)).clone()  # whose storage is torch's own

    return Route(route.name, run, route.reason, ACCESS.guard)
