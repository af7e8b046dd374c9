"""Defining an operator with all its rules, and the pieces that those rules share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from .... import _kernel
from ...._core.typing import Array, Shape
from .. import access

TURNED = {"out_in": "in_out", "in_out": "out_in"}
_LIBRARY = torch.library.Library("xplinear", "FRAGMENT")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_AFTER_AUTOGRAD, _CPU = torch._C._after_autograd_keyset, torch._C.DispatchKey.CPU
# For each set of dispatch keys, since asking one takes several microseconds.
_ONLY_CPU_FOLLOWS: dict[int, bool] = {}


def define(
    schema: str,
    compute: Callable[..., Any],
    *,
    fake: Callable[..., Any],
    vmap: Callable[..., Any],
    flops: Callable[..., int] | None = None,
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    autocast: Callable[..., tuple[Any, ...]] | None = None,
) -> Any:
    """`autograd` is (setup_context, backward). `autocast` gives the arguments to go on with."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, qualified = getattr(torch.ops.xplinear, name), f"xplinear::{name}"
    operator = packet.default
    checked = compute if _kernel.ISA else _refuse
    _LIBRARY.impl(name, checked, "CPU")
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_vmap(qualified, vmap, lib=_LIBRARY)
    if autograd is not None:
        rule = _autograd_kernel(name, operator, checked, *autograd)
        _LIBRARY.impl(name, rule, "Autograd", with_keyset=True)
    if autocast is not None:
        # `register_autocast` casts to one fixed dtype, whichever the user chose.
        def with_autocast(*arguments: Any) -> Any:
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
                return operator(*autocast(*arguments))

        _LIBRARY.impl(name, with_autocast, "AutocastCPU")
    if flops is not None and _kernel.ISA:
        from torch.utils.flop_counter import register_flop_formula  # may import Triton

        register_flop_formula(packet)(flops)
    return operator


def autograd_function(
    name: str,
    forward: Callable[..., Any],
    setup: Callable[..., None],
    backward: Callable[..., Any],
) -> Any:
    """An operator's autograd rule around `forward`, as a `torch.autograd.Function`."""

    def recording(context: Any, *inputs: Any) -> Any:
        output = forward(*inputs)
        setup(context, inputs, output)
        return output

    methods = {"forward": staticmethod(recording), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def without_transforms(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, for where no torch.func transform is active: less Python."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


def _autograd_kernel(
    name: str,
    operator: Any,
    compute: Callable[..., Any],
    setup: Callable[..., None],
    backward: Callable[..., Any],
) -> Callable[..., Any]:
    """`register_autograd`'s would enter Python twice for each call, and drop tangents silently."""

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    recorded = autograd_function(f"Xplinear_{name}", below_autograd, setup, backward).apply

    def kernel(keys: Any, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, arguments)):
            raise NotImplementedError(
                f"xplinear::{name} has no forward mode. Call xplinear's functions, which have."
            )
        if torch.is_grad_enabled() and any(map(_requires_grad, arguments)):
            return recorded(*arguments)
        if (raw := keys.raw_repr()) not in _ONLY_CPU_FOLLOWS:
            _ONLY_CPU_FOLLOWS[raw] = (keys & _AFTER_AUTOGRAD).highestPriorityTypeId() == _CPU
        return compute(*arguments) if _ONLY_CPU_FOLLOWS[raw] else below_autograd(*arguments)

    return kernel


def _requires_grad(argument: Any) -> bool:
    return getattr(argument, "requires_grad", False)


def _has_tangent(argument: Any) -> bool:
    is_tensor = isinstance(argument, torch.Tensor)
    return is_tensor and forward_ad.unpack_dual(argument).tangent is not None


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    is_eligible = dtype.is_floating_point and dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_eligible else dtype


def autocast_tensor(tensor: Array) -> Array:
    return None if tensor is None else tensor.to(autocast_dtype(tensor.dtype))


def product_flops(x_shape: Shape, *_: Any, out_shape: Shape, **__: Any) -> Any:
    return 2 * x_shape[-1] * math.prod(out_shape)


def vmap_as_rows(name: str) -> Callable[..., tuple[Any, Any]]:
    """The vmap rule of an operator whose first argument may have any leading axes."""

    def rule(info: Any, axes: tuple[Any, ...], first: Array, *others: Any) -> tuple[Any, Any]:
        operator = getattr(torch.ops.xplinear, name)
        if all(axis is None for axis in axes[1:]):
            return operator(first.movedim(axes[0], 0), *others), 0
        return looped(operator, info.batch_size, axes, first, *others)

    return rule


def looped(operator: Any, count: int, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """A vmap rule for what one call cannot take, such as a batch of weights."""

    def member(argument: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list):
            return [member(*pair, index) for pair in zip(argument, axis, strict=True)]
        if axis is None:
            return argument
        # An empty batch needs one call all the same, for the result's shape.
        return argument.select(axis, index) if count else argument.sum(axis, dtype=argument.dtype)

    results = [
        operator(*(member(*pair, index) for pair in zip(arguments, axes, strict=True)))
        for index in range(max(count, 1))
    ]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results)[:count], 0
    return tuple(torch.stack(each)[:count] for each in zip(*results, strict=True)), 0


def check_readable(*tensors: Array) -> None:
    """A compiled graph's guards do not notice that storage has been freed."""
    if access.are_surely_readable(*tensors):
        return
    for tensor in tensors:
        if tensor is not None and tensor.numel() and not access.has_its_memory(tensor):
            raise RuntimeError("An operand's storage is smaller than its shape needs.")


def _refuse(*arguments: Any) -> None:
    raise RuntimeError(f"xplinear's operators need its CPU kernel, but {_kernel.ABSENCE}.")
