"""Defining an operator with all its rules, and the pieces that those rules share."""

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ...._core.calls import LinearCall
from ...._core.plans import PLANS, store
from ...._core.routes import Route
from ...._core.typing import OwnArray as Array
from ...._core.typing import Shape
from .. import functional, states
from ..library import LIBRARY, PLAIN

_LIBRARY = torch.library.Library("xplinear", "FRAGMENT")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_AFTER_AUTOGRAD, _CPU = torch._C._after_autograd_keyset, torch._C.DispatchKey.CPU
# For each set of dispatch keys, since asking one takes several microseconds.
_ONLY_CPU_FOLLOWS: dict[int, bool] = {}


def define(
    schema: str,
    plan: Callable[..., Callable[..., Any]],
    *,
    fake: Callable[..., Any],
    takes_rows: bool = False,
    flops: Callable[..., int] | None = None,
    autograd: tuple[Callable[..., None], Callable[..., Any]] | None = None,
    autocast: Callable[..., tuple[Any, ...]] | None = None,
) -> tuple[Any, Callable[..., Any]]:
    """The operator, and a function that spares it torch's dispatcher where nothing needs that.

    The tensors come first in `schema`. `plan` takes all arguments, and gives a function of the
    tensors that serves every call like this one. `autograd` is (setup_context, backward), for both
    results, and never meets an activation: give the second none with a gradient. `autocast` gives
    the operator's arguments to go on with. `takes_rows` if only the first has leading axes.
    """
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    packet, qualified = getattr(torch.ops.xplinear, name), f"xplinear::{name}"
    operator = packet.default
    count = schema.partition("->")[0].count("Tensor")
    compute = _planning(plan, count, has_lists="[]" in schema)
    _LIBRARY.impl(name, compute, "CPU")
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_vmap(qualified, partial(_mapped, operator, takes_rows), lib=_LIBRARY)
    recorded = compute
    if autograd is not None:
        rule = _autograd_kernel(name, operator, compute, *autograd)
        _LIBRARY.impl(name, rule, "Autograd", with_keyset=True)
        recorded = recording(f"Xplinear_{name}", compute, *autograd)
    if autocast is not None:
        # `register_autocast` casts to one fixed dtype, whichever the user chose.
        def with_autocast(*arguments: Any) -> Any:
            with without_autocast():
                return operator(*autocast(*arguments))

        _LIBRARY.impl(name, with_autocast, "AutocastCPU")
    if flops is not None:
        from torch.utils.flop_counter import register_flop_formula  # may import Triton

        register_flop_formula(packet)(flops)

    def call(*arguments: Any) -> Any:
        if states.needs_dispatcher():
            return operator(*arguments)
        return (recorded if states.needs_gradient(*arguments[:count]) else compute)(*arguments)

    return operator, call


def _planning(plan: Callable[..., Any], count: int, has_lists: bool) -> Callable[..., Any]:
    def compute(*arguments: Any) -> Any:
        tensors = flat = arguments[:count]
        if has_lists:
            flat = tuple(t for each in tensors for t in (each if type(each) is list else [each]))
        states.check_memory(*flat)
        key = plan, arguments[count:], *[t if t is None else (t.shape, t.dtype) for t in flat]
        if (run := PLANS.get(key)) is None:
            store(key, run := plan(*arguments))
        return run(*tensors)

    return compute


def recording(
    name: str, forward: Callable[..., Any], setup: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """`forward` under an autograd rule, for where no torch.func transform is active."""

    def recorded(context: Any, *inputs: Any) -> Any:
        output = forward(*inputs)
        context.is_traced = type(inputs[0]) not in PLAIN
        setup(context, inputs, output)
        return output

    methods = {"forward": staticmethod(recorded), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # less Python
    return apply


def may_continue(context: Any, served: Collection[str], *tensors: Array) -> bool:
    """Whether a backward pass may use operators: no state that they cannot serve has begun."""
    return context.is_traced or states.guard(served, *tensors) is None


def _autograd_kernel(
    name: str, operator: Any, compute: Callable[..., Any], *rule: Callable[..., Any]
) -> Callable[..., Any]:
    """`register_autograd`'s would enter Python twice for each call, and drop tangents silently."""

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    recorded = recording(f"Xplinear_{name}", below_autograd, *rule)
    names = [each.name for each in operator._schema.arguments]
    at = names.index("activation") if "activation" in names else None

    def kernel(keys: Any, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(states.has_tangent, arguments)):
            raise NotImplementedError(
                f"xplinear::{name} has no forward mode. Call xplinear's functions, which have."
            )
        if states.needs_gradient(*arguments):
            if at is None or arguments[at] is None:
                return recorded(*arguments)
            # The rules know no activation: a compiler fuses torch's own with what follows.
            Z = recorded(*arguments[:at], None, *arguments[at + 1 :])
            return functional.activation(LIBRARY, arguments[at])(Z)
        if (raw := keys.raw_repr()) not in _ONLY_CPU_FOLLOWS:
            _ONLY_CPU_FOLLOWS[raw] = (keys & _AFTER_AUTOGRAD).highestPriorityTypeId() == _CPU
        return compute(*arguments) if _ONLY_CPU_FOLLOWS[raw] else below_autograd(*arguments)

    return kernel


def accepted(found: Route | str) -> Route:
    """The route that an eager call would get, which an operator cannot pass on."""
    if isinstance(found, str):
        raise TypeError(f"xplinear's operators cannot take this call: {found}.")
    return found


def product_call(
    X: Array, W: Array, b: Array, shape: Shape, activation: str | None, layout: str
) -> LinearCall:
    """For W's last two axes."""
    dtype, w_dtype = LIBRARY.dtype_name(X), LIBRARY.dtype_name(W)
    b_shape, b_dtype = (None, None) if b is None else (tuple(b.shape), LIBRARY.dtype_name(b))
    form = "none" if b is None else "vector" if b_shape == shape[-1:] else "residual"
    operands = tuple(X.shape), tuple(W.shape[-2:]), b_shape, dtype, w_dtype, b_dtype, form
    return LinearCall(*operands, activation, layout, X.shape[-1], shape[-1], shape, dtype, X.device)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def autocast_dtype(dtype: torch.dtype) -> torch.dtype:
    is_eligible = dtype.is_floating_point and dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_eligible else dtype


def autocast_tensors(*arguments: Any) -> tuple[Any, ...]:
    return tuple(a.to(autocast_dtype(a.dtype)) if torch.is_tensor(a) else a for a in arguments)


def product_flops(x_shape: Shape, *_: Any, out_shape: Shape, **__: Any) -> Any:
    return 2 * x_shape[-1] * math.prod(out_shape)


def _mapped(operator: Any, takes_rows: bool, info: Any, axes: Any, *arguments: Any) -> Any:
    """The vmap rule: a batch of rows is one call, and any other batch a loop."""
    if takes_rows and all(axis is None for axis in axes[1:]):
        return operator(arguments[0].movedim(axes[0], 0), *arguments[1:]), 0
    count = info.batch_size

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
