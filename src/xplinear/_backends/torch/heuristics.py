"""Where the kernel is faster than torch's own functions. `_core/thresholds.py` has the reasons."""

from typing import Any

import torch

from ... import _kernel
from ..._core import dtypes
from ..._core import thresholds as limits
from ..._core.calls import LinearCall
from ..._core.routes import ANY_ROWS, Unsuited
from .. import accelerate
from . import states

HAS_BFLOAT16 = _kernel.MACHINE.multiplies_bfloat16
BFLOAT16_WINS = "torch uses this CPU's bfloat16 instructions, which win with many rows"
# On AMD, MKL is a little slower than the kernel at most shapes, and keeps to AVX2.
_BEHIND = (
    ("float32",) if _kernel.MACHINE.vendor == "amd" and torch.backends.mkl.is_available() else ()
)
_SLOW = (*dtypes.HALVES, *(_BEHIND if str(_kernel.ISA).startswith("avx512") else ()))
# Those for which torch has better instructions or, for float64, ones that are as good.
_AHEAD = ("float64", *["bfloat16"] * HAS_BFLOAT16, *["float32"] * accelerate.is_used_by("torch"))


def too_small(call: LinearCall) -> tuple[Unsuited, ...]:
    weights, is_half = max(call.n * call.m, 1), call.dtype in dtypes.HALVES
    if states.KERNEL_READS_TENSORS:
        least = 1
    elif call.dtype == "bfloat16" and HAS_BFLOAT16:
        least = limits.MOST_WORK_WITHOUT_ONEDNN // weights + 1
    elif is_half:
        least = -(-limits.LEAST_CHECKED_HALF_WORK // weights)
    else:  # reading a weight takes as long as 8 rows do, and few outputs save BLAS no time
        least = -(-limits.LEAST_CHECKED_WORK // max(call.n * max(call.m, 32), 1)) - 8
    return (Unsuited(range(least), "the product is too small to repay the kernel's checks"),)


def left_to_torch(call: LinearCall) -> tuple[Unsuited, ...]:
    if call.dtype != "bfloat16" or not HAS_BFLOAT16:
        return accelerate.rows_left_to("torch", call)
    has_dots = call.layout == "out_in" and call.n >= limits.LEAST_BFLOAT16_DOT_INPUTS
    most = limits.MOST_BFLOAT16_DOT_ROWS if has_dots else limits.MOST_BFLOAT16_ROWS
    most = max(most, limits.MOST_BFLOAT16_WORK // max(call.n * call.m, 1))
    return (Unsuited(ANY_ROWS[most + 1 :], BFLOAT16_WINS),)


def torch_attends_faster(dtype: str, queries: Any) -> bool:
    """Only with AMX. With AVX512-BF16 alone, torch takes three times as long as the kernel."""
    is_bfloat16 = dtype == "bfloat16" and HAS_BFLOAT16 and _kernel.MACHINE.has_matrix_unit
    return is_bfloat16 and not surely(queries <= limits.MOST_BFLOAT16_QUERIES)


def least_repaying_rows(n: int, m: int) -> int:
    """Below these `repays` is False, whatever the dtype and the CPU."""
    weights = max(n * m, 1)
    return 0 if weights >= limits.MANY_SLOW_WEIGHTS else limits.LEAST_EAGER_WORK // weights - 8


def repays(dtype: str, rows: Any, n: Any, m: Any) -> bool:
    """Whether `linear` gains, once an autograd function or an operator is paid for."""
    weights, is_compiling = n * m, states.is_compiling()
    holds = surely if is_compiling else bool
    if dtype in _AHEAD and not holds(rows < limits.LEAST_ARITHMETIC_ROWS):
        return False
    wins_eagerly = dtype in _BEHIND and not is_compiling and rows > 1
    if wins_eagerly and rows * weights >= limits.LEAST_EAGER_WORK:
        return True
    if dtype in _SLOW or wins_eagerly:
        work = (rows + 8) * weights
        return holds(weights >= limits.MANY_SLOW_WEIGHTS) or holds(work >= limits.LEAST_SLOW_WORK)
    is_narrow = holds(n <= limits.MOST_NARROW_FEATURES) or holds(m <= limits.MOST_NARROW_FEATURES)
    least_work = limits.LEAST_NARROW_WORK if is_narrow else limits.LEAST_OPERATOR_WORK
    return holds(weights >= limits.MANY_WEIGHTS) or holds(rows * weights >= least_work)


def wins_input_gradient(dtype: str, rows: Any, n: Any, m: Any) -> bool:
    is_narrow = any(surely(length <= limits.MOST_NARROW_FEATURES) for length in (n, m))
    rows_suit = surely(rows > 1) and (surely(rows <= limits.MOST_DX_ROWS) or dtype in _BEHIND)
    return dtype in _SLOW or rows_suit or (is_narrow and surely(m > 1))


def wins_weight_gradient(dtype: str, rows: Any, n: Any, m: Any) -> bool:
    if dtype in dtypes.HALVES or (dtype in _SLOW and not surely(rows == 1)):
        return True
    most_rows = limits.MOST_DW_ROWS_AHEAD if dtype in _BEHIND else limits.MOST_DW_ROWS
    least_weights = limits.MANY_SLOW_WEIGHTS if dtype in _BEHIND else limits.MANY_WEIGHTS
    return surely(rows > 1) and surely(rows <= most_rows) and surely(n * m >= least_weights)


def surely(condition: Any) -> bool:
    """Without asking for a symbolic length's value, which would tie a graph to it."""
    if not states.is_compiling() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return bool(statically_known_true(condition))
