"""``xplinear::attention`` and its backward pass, whose memory is linear in the lengths."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.calls import AttentionCall, AttentionGradientCall, AttentionOperands
from ...._core.library import Library
from ...._core.runs import AttentionGradientRoute, AttentionRoute
from ...._core.typing import OwnArray as Array
from ...._core.typing import Shape
from ...._kernel import attention as kernel
from ...._standard import routes as standard
from ...blockwise import Blockwise
from .. import cpu_flash, heuristics, states
from ..access import ACCESS
from ..library import LIBRARY
from .registration import accepted, autocast_tensors, define, may_continue, without_autocast
from .routes import joined

_AS_NUMPY: Any = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("amax", "broadcast_to", "exp", "isfinite")},
    **{name: getattr(torch, name) for name in ("matmul", "maximum", "tanh", "where", "zeros_like")},
    arange=partial(torch.arange, device="cpu"),
    copyto=lambda array, value, where: array.masked_fill_(where, value),
)
# What the operators compute with where the kernel declines. A block of float32 scores is 4 MiB:
# smaller ones do not repay starting torch's threads.
_BLOCKWISE = Blockwise(_AS_NUMPY, side=1024)
_SERVED = ("gradient", "autocast", "profiler", "compiler")
_NAMES = AttentionOperands._fields
_OPERANDS = "Tensor Q, Tensor K, Tensor V, Tensor? mask, Tensor? bias, Tensor? sinks"
# As in an `AttentionCall`; a `scale` of None is the default.
_OPTIONS = "SymInt group, SymInt? lower_diagonal, SymInt? diagonal, float? scale, float? softcap"
_SAVES = 11  # its position. torch leaves out what follows where that has its default.


def route(library: Library, call: AttentionCall) -> AttentionRoute | str:
    if declined := _why_not(call):
        return declined
    without_kernel = kernel.why_declined(call)
    if states.is_compiling():
        is_aligned = call.diagonal is None or heuristics.surely(call.diagonal == 0)
        needs_no_mask = is_aligned and not call.beyond(("causal", "scale", "grouped"))
        dtype = library.product_dtype(call.dtype, call.device)
        if without_kernel or (
            needs_no_mask and heuristics.torch_attends_faster(dtype, call.queries)
        ):
            return without_kernel or heuristics.BFLOAT16_WINS
        return joined(None, partial(_through_operator, call), _SERVED, tuple)

    def eagerly(operands: AttentionOperands) -> Array:
        cast = call._replace(dtype=library.product_dtype(call.dtype, call.device))
        operands = _floating(cast, operands, is_cast=states.is_casting())
        prefers_flash = without_kernel or heuristics.torch_attends_faster(cast.dtype, call.queries)
        with without_autocast():
            Y = cpu_flash.attempt(library, cast, operands) if prefers_flash else None
            return _through_operator(cast, operands) if Y is None else Y

    if without_kernel or heuristics.torch_attends_faster(call.dtype, call.queries):
        return joined(None, eagerly, _SERVED, tuple)
    return joined(accepted(kernel.forward(ACCESS, library, call)), eagerly, _SERVED, tuple)


def gradient_route(
    library: Library, gradient_call: AttentionGradientCall
) -> AttentionGradientRoute | str:
    call, wanted = gradient_call
    if states.is_compiling() or _why_not(call):
        return ""

    def through_operator(operands: AttentionOperands, dY: Array, saved: Array = None) -> Any:
        saved = dY.new_empty(0) if saved is None else saved
        found = _pull_back(dY, saved, *_floating(call, operands), *_options(call), " ".join(wanted))
        return {name: found[_NAMES.index(name)] for name in wanted}

    found = kernel.backward(ACCESS, library, gradient_call)
    bare = None if isinstance(found, str) else found
    return joined(bare, through_operator, _SERVED, lambda operands, dY, *_: (dY, *operands))


def _why_not(call: AttentionCall) -> str:
    if declined := states.why_not(call.device, (*call.shape, call.keys, call.depth)):
        return declined
    is_empty = not states.is_compiling() and 0 in (*call.shape, call.keys)
    return "there is nothing to compute" if is_empty else call.beyond(kernel.KEYWORDS)


def _floating(call: AttentionCall, given: AttentionOperands, is_cast: bool = False) -> Any:
    dtype = call.dtype if is_cast else dtypes.accumulator(call.dtype)
    cast = [
        LIBRARY.astype(t, dtype) if is_cast or not torch.is_floating_point(t) else t
        for t in given[:3]
    ]
    return AttentionOperands._make([*cast, *given[3:]])


def _options(call: AttentionCall) -> tuple[Any, ...]:
    scale = call.scale if "scale" in call.keywords else None
    return call.group, call.lower_diagonal, call.diagonal, scale, call.softcap


def _through_operator(call: AttentionCall, operands: AttentionOperands) -> Array:
    # For few queries, saving would cost the forward pass its faster path.
    is_few = kernel.why_declined(call) or heuristics.surely(
        call.queries <= _kernel.native.FEW_QUERIES
    )
    saves = states.needs_gradient(*operands) and not is_few
    Y, _ = _attend(*_floating(call, operands), *_options(call), saves, call.quantize_inputs)
    return LIBRARY.astype(Y, LIBRARY.product_dtype(call.dtype, call.device))


def _described(Q: Array, K: Array, V: Array, *rest: Any) -> AttentionCall:
    """The call of an operator's operands and options."""
    (q, k, v), (group, lower, upper, scale, softcap) = (Q.shape, K.shape, V.shape), rest[3:8]
    dtype = torch.promote_types(torch.promote_types(Q.dtype, K.dtype), V.dtype)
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


def _room_to_save(Q: Array, call: AttentionCall, saves: bool) -> Array:
    shape = (*call.shape[:-1], call.value_depth + 2) if saves else (0,)
    return Q.new_empty(shape, dtype=LIBRARY.dtype(dtypes.accumulator(call.dtype)))


def _plan(*arguments: Any) -> Callable[..., tuple[Array, Array]]:
    call = _described(*arguments)._replace(quantize_inputs=any(arguments[_SAVES + 1 :]))
    saves = arguments[_SAVES]
    found = kernel.forward(ACCESS, LIBRARY, call)

    def run(*tensors: Array) -> tuple[Array, Array]:
        operands, saved = AttentionOperands(*tensors), _room_to_save(tensors[0], call, saves)
        if 0 in (*call.shape, call.keys):
            return saved.new_zeros(call.shape, dtype=LIBRARY.dtype(call.dtype)), saved.zero_()
        if isinstance(found, str):
            return accepted(_BLOCKWISE.attention(LIBRARY, call)).run(operands), saved
        return found.run(operands, saved if saves else None), saved

    return run


def _fake(*arguments: Any) -> tuple[Array, Array]:
    Q, call = arguments[0], _described(*arguments[:9], 1.0, None)
    Y = Q.new_empty(call.shape, dtype=LIBRARY.dtype(call.dtype))
    return Y, _room_to_save(Q, call, arguments[_SAVES])


def _plan_backward(dY: Array, saved: Array, *arguments: Any) -> Callable[..., tuple[Array, ...]]:
    call = AttentionGradientCall(_described(*arguments), tuple(arguments[-1].split()))
    found = kernel.backward(ACCESS, LIBRARY, call)
    chosen = accepted(_BLOCKWISE.gradients(LIBRARY, call)) if isinstance(found, str) else found

    def run(dY: Array, saved: Array, *tensors: Array) -> tuple[Array, ...]:
        kept = saved.contiguous() if saved.numel() else None
        with without_autocast():
            results = chosen.run(AttentionOperands(*tensors), dY, kept)
        return tuple(results[name] if name in results else dY.new_empty(0) for name in _NAMES)

    return run


def _fake_backward(dY: Array, saved: Array, *arguments: Any) -> tuple[Array, ...]:
    return tuple(
        operand.new_empty(operand.shape) if name in arguments[-1].split() else dY.new_empty(0)
        for name, operand in zip(_NAMES, arguments, strict=False)
    )


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Array, Array]) -> None:
    ctx.options = inputs[6:_SAVES]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:6])


def _backward(ctx: Any, dY: Array, _: Array) -> tuple[Any, ...]:
    saved, *operands = ctx.saved_tensors
    wanted = [name for name, need in zip(_NAMES, ctx.needs_input_grad, strict=False) if need]
    if dY is None:
        found = {}
    elif may_continue(ctx, _SERVED, dY, *operands):
        results = _pull_back(dY, saved, *operands, *ctx.options, " ".join(wanted))
        found = dict(zip(_NAMES, results, strict=True))
    else:  # such as a batch of dY
        found = _defined(dY, operands, ctx.options, wanted)
    of_options = [None] * (len(ctx.needs_input_grad) - len(_NAMES))
    return *(found.get(name) if name in wanted else None for name in _NAMES), *of_options


def _defined(dY: Array, operands: Any, options: Any, wanted: list[str]) -> Any:
    """The gradients in torch's own functions, which hold all the scores."""
    call = AttentionGradientCall(_described(*operands, *options), tuple(wanted))
    return standard.attention_gradient_route(LIBRARY, call).run(AttentionOperands(*operands), dY)


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options, ctx.wanted = inputs[8:-1], inputs[-1].split()
    ctx.save_for_backward(inputs[0], *inputs[2:8])


def _backward_of_backward(ctx: Any, *seeds: Array) -> tuple[Any, ...]:
    needs = [ctx.needs_input_grad[0], *ctx.needs_input_grad[2:8]]
    keeps_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast():
        # Views, so that a tensor that was passed twice gets each gradient once.
        dY, *operands = inputs = [t if t is None else t.view_as(t) for t in ctx.saved_tensors]
        found = _defined(dY, operands, ctx.options, ctx.wanted)
    reached = {name: result for name, result in found.items() if result.requires_grad}
    needed = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    if not (reached and needed):
        return (None,) * len(ctx.needs_input_grad)
    outputs, cotangents = [*reached.values()], [seeds[_NAMES.index(name)] for name in reached]
    options = {"create_graph": keeps_graph, "allow_unused": True}
    gradients = iter(torch.autograd.grad(outputs, needed, cotangents, **options))
    of_dy, *of_operands = (next(gradients) if need else None for need in needs)
    return of_dy, None, *of_operands, *[None] * 6


def _forward_flops(q: Shape, k: Shape, *_: Any, out_shape: Any, **__: Any) -> Any:
    """As torch counts its own, with the hidden keys."""
    return 2 * math.prod(out_shape[0][:-1]) * k[-2] * (q[-1] + out_shape[0][-1])


def _backward_flops(dy: Shape, saved: Shape, q: Shape, k: Shape, *_: Any, **__: Any) -> Any:
    return 2 * math.prod(dy[:-1]) * k[-2] * (3 * q[-1] + 2 * dy[-1])


# The second result is what spares the backward pass work. It is empty unless `saves`.
ATTENTION, _attend = define(
    f"attention({_OPERANDS}, {_OPTIONS}, bool saves, bool quantize_inputs=False) -> "
    "(Tensor, Tensor)",
    _plan,
    fake=_fake,
    flops=_forward_flops,
    autograd=(_setup, _backward),
    autocast=lambda *arguments: (*autocast_tensors(*arguments[:3]), *arguments[3:]),
)
# A result for each operand, which is empty unless `wanted` names it.
BACKWARD, _pull_back = define(
    f"attention_backward(Tensor dY, Tensor saved, {_OPERANDS}, {_OPTIONS}, str wanted) -> "
    f"({', '.join(['Tensor'] * len(_NAMES))})",
    _plan_backward,
    fake=_fake_backward,
    flops=_backward_flops,
    autograd=(_setup_backward, _backward_of_backward),
)
