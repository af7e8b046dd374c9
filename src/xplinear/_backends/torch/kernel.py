"""Which calls on tensors the compiled kernel is offered."""

from typing import Any

import torch

from ... import _kernel
from ..._core import dtypes
from ..._core.calls import FrozenCall, FrozenGradientCall, LinearCall, RowsCall
from ..._core.indexed import ExpertGradientCall, IndexedCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._kernel import frozen, indexed, routes
from .access import ACCESS, KERNEL_READS_TENSORS, is_profiling, obstacle_or_profiler


def linear_route(library: Library, call: LinearCall) -> Route | str:
    if declined := _why_not(call):
        return declined
    if _is_too_small(call):
        return "the product is too small to repay the kernel's checks"
    if _suits_bfloat16_instructions(call):
        return "torch uses this CPU's bfloat16 instructions, which win with many rows"
    found = routes.linear(ACCESS, library, call)
    return _unless_profiled(found) if suits_the_operator(call) else _labelled(found)


def frozen_route(library: Library, call: FrozenCall) -> Route | str:
    return _why_not(call.product) or _unless_profiled(routes.frozen(ACCESS, library, call))


def frozen_gradient_route(library: Library, call: FrozenGradientCall) -> Route | str:
    return _why_not(call.product) or _unless_profiled(frozen.gradient(ACCESS, library, call))


def rows_route(library: Library, call: RowsCall) -> Route | str:
    if torch.compiler.is_compiling():
        return "the kernel takes tensors only in eager mode"
    return _unless_profiled(frozen.rows(ACCESS, library, call))


def indexed_route(library: Library, call: IndexedCall) -> Route | str:
    if declined := _why_not(call.product._replace(x_shape=call.product.shape)):
        return declined
    share = call.product._replace(x_shape=(call.rows // call.experts, call.product.n))
    if call.frozen is None and _suits_bfloat16_instructions(share):
        return "torch uses this CPU's bfloat16 instructions, which win with many rows"
    found = indexed.product(ACCESS, library, call)
    return _unless_profiled(found) if call.frozen or suits_the_operator(call.product) else found


def expert_gradient_route(library: Library, call: ExpertGradientCall) -> Route | str:
    product = call.forward.product
    declined = _why_not(product._replace(x_shape=product.shape))
    return declined or indexed.gradients(ACCESS, library, call)


def suits_the_operator(call: LinearCall) -> bool:
    is_uniform = call.x_dtype == call.w_dtype == (call.b_dtype or call.dtype) == call.dtype
    if not is_uniform or len(call.w_shape) != 2 or call.bias == "number":
        return False
    return len(call.b_shape or ()) <= len(call.shape)


def _unless_profiled(route: Route | str) -> Route | str:
    return route if isinstance(route, str) else route._replace(obstacle=obstacle_or_profiler)


def _labelled(route: Route | str) -> Route | str:
    """For the forms that the operator lacks, which the profiler should show all the same."""
    if isinstance(route, str):
        return route

    def run(*operands: Any) -> Any:
        if not is_profiling():
            return route.run(*operands)
        with torch.profiler.record_function("xplinear::linear"):
            return route.run(*operands)

    return route._replace(run=run)


def _why_not(call: LinearCall) -> str:
    if call.device.type == "cpu" and _kernel.ISA is None:
        return _kernel.ABSENCE
    is_eager = not torch.compiler.is_compiling()
    # Symbolic and ragged lengths are not ints, and comparing them would constrain them.
    is_eager = is_eager and all(type(length) is int for length in (*call.x_shape, *call.w_shape))
    if is_eager and call.device.type == "cpu" and call.dtype in dtypes.REALS:
        return ""
    return "the kernel takes only real floating tensors on the CPU, in eager mode"


def _is_too_small(call: LinearCall) -> bool:
    """Whether F.linear is done sooner than the kernel's checks and the allocation are."""
    rows = call.rows or 0
    if KERNEL_READS_TENSORS:  # BLAS calls its threads early for a matrix, and late for a vector
        is_vector = rows == 1 and call.dtype not in dtypes.HALVES
        return rows * call.n * call.m < (1 << 15 if is_vector else 1 << 12)
    if call.dtype == "bfloat16" and _kernel.CPU_MULTIPLIES_BFLOAT16:
        return rows * call.n * call.m <= 1 << 12  # beyond, torch starts oneDNN, which takes longer
    if call.dtype in dtypes.HALVES:
        return rows * call.n * call.m < 1 << 16
    # Reading a weight takes as long as 8 rows do, and few outputs save BLAS no time.
    return (rows + 8) * call.n * max(call.m, 32) < 3 << 19


def _suits_bfloat16_instructions(call: LinearCall) -> bool:
    """The kernel uses them only in its dot tiles; a small product does not repay torch's start."""
    if call.dtype != "bfloat16" or not _kernel.CPU_MULTIPLIES_BFLOAT16:
        return False
    rows = call.rows or 0
    most_rows = 32 if call.layout == "out_in" and call.n >= 384 else 12
    return rows > most_rows and rows * call.n * call.m > 1 << 21
