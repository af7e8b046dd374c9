"""Hand CPU tensors to the compiled kernel, where torch cannot tell the difference."""

from typing import Any

import torch
from torch.autograd import forward_ad

from .. import _dtypes, _kernel
from .._calls import LinearCall, Route
from .._typing import Array
from .packed import PackedWeights

_PLAIN = (torch.Tensor, torch.nn.Parameter)

# No public call sees functorch transforms or dispatch modes. Without these, stay on F.linear.
_transforms_are_active: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_count_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)

is_tracing: Any = torch.jit.is_tracing


def can_take(call: LinearCall) -> bool:
    """Whether the kernel computes such a call at all."""
    if torch.compiler.is_compiling() or _kernel.ISA is None or call.device.type != "cpu":
        return False
    # Symbolic and ragged lengths are not ints, and comparing them would constrain them.
    return call.dtype in _dtypes.REALS and all(type(length) is int for length in call.x_shape)


def is_faster(call: LinearCall) -> bool:
    return not why_not_faster(call)


def why_not_faster(call: LinearCall) -> str:
    """Empty where the kernel is the faster route."""
    if not can_take(call) or any(type(length) is not int for length in call.w_shape):
        if call.device.type == "cpu" and _kernel.ISA is None:
            return _kernel.ABSENCE
        return "the kernel takes only real floating tensors on the CPU, in eager mode"
    if _is_too_small(call):
        return "the product is too small to repay the kernel's checks"
    if _suits_bfloat16_instructions(call):
        return "torch uses this CPU's bfloat16 instructions, which win with many rows"
    return _kernel.obstacle(call) or ""


def obstacle(*operands: Any) -> str | None:
    """Why the kernel must not read these operands now, or None."""
    if is_tracing():
        return "torch.jit is tracing"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch.overrides.has_torch_function(operands):
        return "a __torch_function__ override or mode must see the call"
    if _transforms_are_active is None or _count_dispatch_modes is None:
        return "this torch does not tell whether a transform or a dispatch mode is active"
    if _transforms_are_active():
        return "a torch.func transform is active"
    if _count_dispatch_modes():
        return "a dispatch mode must see the call"
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            problem = _tensor_obstacle(operand)
            if problem is not None:
                return problem
    return None


def route(call: LinearCall, fallback: Route) -> Route:
    spec = _kernel.product_spec(call, may_pair=True)  # F.linear uses those instructions too
    shape, dtype = call.shape, getattr(torch, call.dtype)
    describe_x, describe_w, describe_b = _describers(call)

    def run(X: Array, W: Array, b: Any) -> Array:
        if obstacle(X, W, b) is not None:
            return fallback.run(X, W, b)
        Y = torch.empty(shape, dtype=dtype, device=call.device)
        operands = describe_x(X), describe_w(W), describe_b(b), _describe(Y)
        _kernel.native.multiply(spec, *operands, torch.get_num_threads())
        return Y

    return Route("kernel", _kernel.reason(), run)


def packed_route(call: LinearCall, weights: PackedWeights, fallback: Route) -> Route:
    spec = _kernel.product_spec(call, weights.kernel_dtype)
    shape, dtype = call.shape, getattr(torch, call.dtype)
    describe_x, _, describe_b = _describers(call)

    def run(X: Array, weights: PackedWeights, b: Any) -> Array:
        if obstacle(X) is not None:
            return fallback.run(X, weights, b)
        Y = torch.empty(shape, dtype=dtype, device=call.device)
        scales = None if weights.scales is None else _describe(weights.scales)
        operands = describe_x(X), _describe(weights.values), scales, describe_b(b), _describe(Y)
        _kernel.native.multiply_packed(spec, *operands, torch.get_num_threads())
        return Y

    return Route("kernel", _kernel.reason(), run)


def _is_too_small(call: LinearCall) -> bool:
    """Whether F.linear takes less than about 12 µs: the checks and the allocation cost 8."""
    rows = call.rows or 0
    if call.dtype == "bfloat16" and _kernel.CPU_MULTIPLIES_BFLOAT16:
        return rows * call.n * call.m <= 1 << 12  # beyond, torch starts oneDNN, which takes longer
    if call.dtype in _dtypes.HALVES:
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


def _tensor_obstacle(tensor: Array) -> str | None:
    if type(tensor) not in _PLAIN:
        return "an operand is a tensor subclass"
    if tensor.is_nested:
        return "an operand is nested"
    if tensor.requires_grad and torch.is_grad_enabled():
        return "an operand needs a gradient"
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return "an operand has a forward-mode tangent"
    if tensor.is_neg():
        return "an operand is a lazily negated view"
    return None if _has_its_memory(tensor) else "an operand's elements are not in dense storage"


def _has_its_memory(tensor: Array) -> bool:
    """False for shrunken storage, as FSDP leaves it, and for sparse tensors and wrappers."""
    try:
        available = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:
        return False
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((length - 1) * stride for length, stride in pairs)
    return bool((tensor.storage_offset() + extent) * tensor.itemsize <= available)


def _describe(tensor: Array) -> tuple[Any, ...]:
    # The tensor rides along, so that a cast copy outlives the call.
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor


def _describers(call: LinearCall) -> list[Any]:
    """For X, W and b: a function from the operand to what the kernel takes."""
    wide = getattr(torch, _dtypes.accumulator(call.dtype))

    def describer(dtype: str | None) -> Any:
        if dtype in _dtypes.INTEGERS:
            return lambda tensor: _describe(tensor.to(wide))
        return (lambda number: number) if dtype is None else _describe

    return [describer(dtype) for dtype in (call.x_dtype, call.w_dtype, call.b_dtype)]
