"""Where `linear` gains from the kernel, once an autograd function or an operator is paid for.

Those take tens of microseconds, and with many rows BLAS is usually near the CPU's peak.
"""

from pathlib import Path
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.calls import LinearCall
from ... import accelerate
from ..library import LIBRARY
from . import states

# Weights beyond the caches, which BLAS copies at every call.
_MANY_WEIGHTS = 1 << 20
_NARROW = 32
# With fewer, casting the weights takes longer than the product, and autocast keeps its casts.
_LEAST_AUTOCAST_ROWS = 16


def _has_mkl_on_amd() -> bool:
    if not torch.backends.mkl.is_available():
        return False
    try:
        with Path("/proc/cpuinfo").open("rb") as file:
            return b"AuthenticAMD" in file.read(256)
    except OSError:
        return False


# There MKL is a little slower than the kernel at most shapes, and keeps to AVX2.
_MKL_ON_AMD = _has_mkl_on_amd()
_FLOAT32_IS_SLOW = _MKL_ON_AMD and str(_kernel.ISA).startswith("avx512")
_HAS_ACCELERATE = accelerate.is_used_by("torch")


def repays(call: LinearCall) -> bool:
    rows, weights = call.rows or 0, call.n * call.m
    if _torch_has_better_instructions(call.dtype) and not surely(rows < 16):
        return False
    # An autograd function costs less than a compiled graph's call of an operator.
    wins_eagerly = _torch_is_behind(call.dtype) and not states.is_compiling()
    if wins_eagerly and rows > 1 and rows * weights >= 1 << 22:
        return True
    if _torch_is_slow(call.dtype) or (wins_eagerly and rows > 1):
        return surely(weights >= _MANY_WEIGHTS >> 2) or surely((rows + 8) * weights >= 1 << 23)
    is_narrow = surely(call.n <= _NARROW) or surely(call.m <= _NARROW)
    least_work = 1 << (24 if is_narrow else 28)
    return surely(weights >= _MANY_WEIGHTS) or surely(rows * weights >= least_work)


def wins_input_gradient(dtype: str, rows: Any, n: Any, m: Any) -> bool:
    is_narrow = surely(m > 1) and (surely(n <= _NARROW) or surely(m <= _NARROW))
    rows_suit = surely(rows > 1) and (surely(rows <= 32) or _torch_is_behind(dtype))
    return _torch_is_slow(dtype) or is_narrow or rows_suit


def wins_weight_gradient(dtype: str, rows: Any, n: Any, m: Any) -> bool:
    if dtype in dtypes.HALVES or (_torch_is_slow(dtype) and not surely(rows == 1)):
        return True
    most_rows, least_weights = (256, 1 << 18) if _torch_is_behind(dtype) else (128, _MANY_WEIGHTS)
    return surely(rows > 1) and surely(rows <= most_rows) and surely(n * m >= least_weights)


def repays_autocast(call: LinearCall) -> bool:
    dtype = LIBRARY.product_dtype(call.dtype, call.device)
    if dtype != call.dtype and surely((call.rows or 0) < _LEAST_AUTOCAST_ROWS):
        return False
    return repays(call._replace(dtype=dtype))


def surely(condition: Any) -> bool:
    """Without asking for a symbolic length's value, which would tie a graph to it."""
    if not states.is_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))


def _torch_is_slow(dtype: str) -> bool:
    return dtype in dtypes.HALVES or (dtype == "float32" and _FLOAT32_IS_SLOW)


def _torch_is_behind(dtype: str) -> bool:
    return dtype == "float32" and _MKL_ON_AMD


def _torch_has_better_instructions(dtype: str) -> bool:
    """Or, for float64, ones that are as good."""
    if dtype == "bfloat16":
        return _kernel.CPU_MULTIPLIES_BFLOAT16
    return dtype == "float64" or (dtype == "float32" and _HAS_ACCELERATE)
