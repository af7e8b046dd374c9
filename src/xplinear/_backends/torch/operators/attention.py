"""``xplinear::attention`` and its backward pass, whose memory is linear in the lengths."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.calls import AttentionCall, AttentionGradientCall, AttentionOperands
from ...._core.library import Library
from ...._core.routes import Route
from ...._core.typing import Array, Shape
from ...._kernel import attention as kernel
from ...._standard import routes as standard
from .. import cpu_attention
from ..access import ACCESS, is_profiling
from ..library import LIBRARY
from . import states, worth
from .registration import autocast_tensor, check_readable, define, looped

_NAMES = AttentionOperands._fields
_OPERANDS = "Tensor Q, Tensor K, Tensor V, Tensor? mask, Tensor? bias, Tensor? sinks"
# As in an `AttentionCall`; a `scale` of None is the default.
_OPTIONS = "SymInt group, SymInt? lower_diagonal, SymInt? diagonal, float? scale, float? softcap"
_REASON = "the kernel runs as a torch operator, forward and backward"


def route(library: Library, call: AttentionCall) -> Route | str:
    if states.why_not(call.device, (*call.shape, call.keys, call.depth)):
        return ""
    if declined := kernel.why_declined(call):
        return declined
    if not states.is_compiling():
        if call.keys == 0 or 0 in call.shape:
            return ""
        return states.route(functools.partial(_eager, call), _REASON, _eager_obstacle)

    def obstacle(operands: AttentionOperands) -> str | None:
        if _torch_is_faster(library.product_dtype(call.dtype, call.device), call):
            return "torch uses this CPU's bfloat16 instructions, which win with many queries"
        return states.obstacle(*operands)

    return Route("kernel", functools.partial(_through_operator, call), _REASON, obstacle)


def _torch_is_faster(dtype: str, call: AttentionCall) -> bool:
    """And needs no mask of its own."""
    if dtype != "bfloat16" or not _kernel.CPU_MULTIPLIES_BFLOAT16:
        return False
    is_aligned = call.diagonal is None or worth.surely(call.diagonal == 0)
    is_plain = is_aligned and not call.beyond(("causal", "scale", "grouped"))
    return is_plain and not worth.surely(call.queries <= 32)


def _eager_obstacle(operands: AttentionOperands) -> str | None:
    """The next routes serve every other state that the kernel can."""
    return states.obstacle(*operands) if is_profiling() or states.has_function_modes() else ""


def _eager(call: AttentionCall, operands: AttentionOperands) -> Array:
    cast = call._replace(dtype=LIBRARY.product_dtype(call.dtype, call.device))
    if is_profiling() and isinstance(cpu_attention.kernel_route(LIBRARY, cast), Route):
        return _through_operator(call, operands)
    usual: Any = cpu_attention.route(LIBRARY, call)
    return usual.run(operands)


def _through_operator(call: AttentionCall, operands: AttentionOperands) -> Array:
    Q, K, V = (
        each if each.is_floating_point() else LIBRARY.astype(each, dtypes.accumulator(call.dtype))
        for each in operands[:3]
    )
    scale = call.scale if "scale" in call.keywords else None
    options = call.group, call.lower_diagonal, call.diagonal, scale, call.softcap
    Y, _ = ATTENTION(Q, K, V, *operands[3:], *options, states.needs_gradient(*operands))
    return LIBRARY.astype(Y, LIBRARY.product_dtype(call.dtype, call.device))


def _described(q: Shape, k: Shape, v: Shape, dtype: torch.dtype, *options: Any) -> AttentionCall:
    group, lower, upper, scale, softcap = options
    shared = [(*each[:-3], 1) if group > 1 else each[:-2] for each in (k, v)]
    return AttentionCall(
        leading=tuple(torch.broadcast_shapes(q[:-2], *shared)),
        queries=q[-2],
        keys=k[-2],
        depth=q[-1],
        value_depth=v[-1],
        group=group,
        diagonal=upper,
        lower_diagonal=lower,
        scale=1 / math.sqrt(q[-1] or 1) if scale is None else scale,
        softcap=softcap,
        keywords=(),
        dtype=str(dtype).removeprefix("torch."),
        device=torch.device("cpu"),
    )


def _signature(Q: Array, K: Array, V: Array) -> tuple[Shape, Shape, Shape, torch.dtype]:
    dtype = Q.dtype
    if not dtype == K.dtype == V.dtype:
        dtype = torch.promote_types(torch.promote_types(dtype, K.dtype), V.dtype)
    return Q.shape, K.shape, V.shape, dtype


@functools.lru_cache(maxsize=256)
def _planned(*description: Any) -> tuple[AttentionCall, Callable[..., Array]]:
    call = _described(*description)
    found = kernel.forward(ACCESS, LIBRARY, call)
    if isinstance(found, str):
        raise TypeError(f"xplinear::attention cannot take this call: {found}.")
    return call, found.run


def _room_to_save(Q: Array, call: AttentionCall, saves: bool) -> Array:
    shape = (*call.shape[:-1], call.value_depth + 2) if saves else (0,)
    return Q.new_empty(shape, dtype=LIBRARY.dtype(dtypes.accumulator(call.dtype)))


def _compute(*arguments: Any) -> tuple[Array, Array]:
    operands, saves = AttentionOperands(*arguments[:6]), arguments[-1]
    check_readable(*operands)
    call, attend = _planned(*_signature(*operands[:3]), *arguments[6:-1])
    saved = _room_to_save(operands.Q, call, saves)
    if call.keys == 0 or 0 in call.shape:
        return saved.new_zeros(call.shape, dtype=LIBRARY.dtype(call.dtype)), saved.zero_()
    return attend(operands, saved if saves else None), saved


def _fake(*arguments: Any) -> tuple[Array, Array]:
    Q, call = arguments[0], _described(*_signature(*arguments[:3]), *arguments[6:9], 1.0, None)
    Y = Q.new_empty(call.shape, dtype=LIBRARY.dtype(call.dtype))
    return Y, _room_to_save(Q, call, arguments[-1])


def _compute_backward(dY: Array, saved: Array, *arguments: Any) -> tuple[Array, ...]:
    operands, wanted = AttentionOperands(*arguments[:6]), tuple(arguments[-1].split())
    check_readable(dY, saved, *operands)
    call, _ = _planned(*_signature(*operands[:3]), *arguments[6:-1])
    chosen = kernel.backward(ACCESS, LIBRARY, AttentionGradientCall(call, wanted))
    if isinstance(chosen, str):  # there is nothing to attend
        return tuple(each.zero_() for each in _fake_backward(dY, saved, *arguments))
    found = chosen.run(operands, dY, saved.contiguous() if saved.numel() else None)
    return tuple(found[name] if name in found else dY.new_empty(0) for name in _NAMES)


def _fake_backward(dY: Array, saved: Array, *arguments: Any) -> tuple[Array, ...]:
    return tuple(
        operand.new_empty(operand.shape) if name in arguments[-1].split() else dY.new_empty(0)
        for name, operand in zip(_NAMES, arguments, strict=False)
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, Array]) -> None:
    ctx.options = inputs[6:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:6])


def _backward(ctx: Any, dY: Array, _: Array) -> tuple[Any, ...]:
    saved, *operands = ctx.saved_tensors
    wanted = [name for name, need in zip(_NAMES, ctx.needs_input_grad, strict=False) if need]
    if dY is None:
        found = {}
    elif torch.is_grad_enabled():  # only second derivatives hold all the scores
        call = _described(*_signature(*operands[:3]), *ctx.options)
        definition = standard.attention_gradient_route(
            LIBRARY, AttentionGradientCall(call, tuple(wanted))
        )
        found = definition.run(AttentionOperands(*operands), dY)
    else:
        results = BACKWARD(dY, saved, *operands, *ctx.options, " ".join(wanted))
        found = dict(zip(_NAMES, results, strict=True))
    return *(found.get(name) if name in wanted else None for name in _NAMES), *[None] * 6


def _vmap(info: Any, axes: tuple[Any, ...], *arguments: Any) -> tuple[Any, Any]:
    """The batch becomes the first leading axis."""
    pairs = list(zip(arguments[:6], axes, strict=False))
    rank = max(operand.ndim - (axis is not None) for operand, axis in pairs[:3])

    def leading(operand: Array, axis: int | None) -> Array:
        if axis is None:
            return operand
        return operand.movedim(axis, 0)[(slice(None), *[None] * (rank + 1 - operand.ndim))]

    Q, *others = (leading(*pair) for pair in pairs)
    Q = standard.with_rank(Q, rank + 1)
    results = ATTENTION(Q.expand(info.batch_size, *Q.shape[1:]), *others, *arguments[6:])
    return results, (0, 0 if arguments[-1] else None)


def _forward_flops(q: Shape, k: Shape, *_: Any, out_shape: Any, **__: Any) -> Any:
    """As torch counts its own, with the hidden keys."""
    return 2 * math.prod(out_shape[0][:-1]) * k[-2] * (q[-1] + out_shape[0][-1])


def _backward_flops(dy: Shape, saved: Shape, q: Shape, k: Shape, *_: Any, **__: Any) -> Any:
    return 2 * math.prod(dy[:-1]) * k[-2] * (3 * q[-1] + 2 * dy[-1])


# The second result is what spares the backward pass work. It is empty unless `saves`.
ATTENTION = define(
    f"attention({_OPERANDS}, {_OPTIONS}, bool saves) -> (Tensor, Tensor)",
    _compute,
    fake=_fake,
    vmap=_vmap,
    flops=_forward_flops,
    autograd=(_setup, _backward),
    autocast=lambda *arguments: (*map(autocast_tensor, arguments[:3]), *arguments[3:]),
)
# A result for each operand, which is empty unless `wanted` names it.
BACKWARD: Any = define(
    f"attention_backward(Tensor dY, Tensor saved, {_OPERANDS}, {_OPTIONS}, str wanted) -> "
    f"({', '.join(['Tensor'] * len(_NAMES))})",
    _compute_backward,
    fake=_fake_backward,
    vmap=lambda info, axes, *arguments: looped(BACKWARD, info.batch_size, axes, *arguments),
    flops=_backward_flops,
)
