"""Large integer products of CPU tensors, through NumPy: torch's own loop ignores Ctrl-C."""

import math
from typing import Any

import numpy as np
import torch

from ..._core import dtypes
from ..._core.calls import LinearCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array
from .. import numpy as numpy_backend
from ..numpy import blas
from .access import obstacle

_LEAST_WORK = 1 << 24  # multiplications; torch takes some tens of milliseconds for them


def linear_route(library: Library, call: LinearCall) -> Route | str:
    if (
        call.dtype not in dtypes.INTEGERS
        or call.device.type != "cpu"
        or torch.compiler.is_compiling()
    ):
        return ""
    lengths = (*call.x_shape, call.m)
    if any(type(length) is not int for length in lengths) or math.prod(lengths) < _LEAST_WORK:
        return ""
    route = blas.integer_route(numpy_backend.BACKEND.library, call)
    if isinstance(route, str):
        return route

    def run(*operands: Any) -> Array:
        arrays = [np.from_dlpack(a) if isinstance(a, torch.Tensor) else a for a in operands]
        return torch.from_numpy(route.run(*arrays)).clone()  # whose storage is torch's own

    return route._replace(run=run, obstacle=obstacle)
