"""`attention` on plain CPU tensors in eager mode, in memory that is linear in the lengths."""

import contextlib
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from ... import _kernel
from ..._core.calls import (
    AttentionCall,
    AttentionGradientCall,
    AttentionOperands,
    SavingAttentionCall,
)
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array
from ..._kernel import attention as kernel
from ..._standard import routes as standard
from ..blockwise import Blockwise
from . import cpu_flash
from .access import ACCESS, are_usual, obstacle, obstacle_or_profiler

_AS_NUMPY = SimpleNamespace(
    amax=torch.amax,
    arange=partial(torch.arange, device="cpu"),
    broadcast_to=torch.broadcast_to,
    copyto=lambda array, value, where: array.masked_fill_(where, value),
    exp=torch.exp,
    isfinite=torch.isfinite,
    maximum=torch.maximum,
    tanh=torch.tanh,
    where=torch.where,
    zeros_like=torch.zeros_like,
)
# A block of float32 scores is 4 MiB: smaller ones do not repay starting torch's threads.
_BLOCKWISE = Blockwise(_AS_NUMPY, torch.matmul, side=1024)
_MOST_BFLOAT16_QUERIES = 32
_KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_NAMES = AttentionOperands._fields


def kernel_route(library: Library, call: AttentionCall) -> Route | str:
    """For calls that need neither a gradient nor autocast."""
    found = _why_not_the_kernel(library, call) or kernel.forward(ACCESS, library, call)
    if isinstance(found, str):
        return found
    return found._replace(obstacle=lambda operands: obstacle_or_profiler(*operands))


def saving_route(library: Library, call: SavingAttentionCall) -> Route | str:
    return _why_not_the_kernel(library, call.forward) or kernel.saving(ACCESS, library, call)


def route(library: Library, call: AttentionCall) -> Route | str:
    if declined := _why_not(library, call):
        return declined
    usual = _in_own_dtype(library, call)

    def run(operands: AttentionOperands) -> Array:
        if not torch.is_autocast_enabled("cpu"):
            return usual(operands)
        dtype = library.product_dtype(call.dtype, call.device)
        Q, K, V = (library.astype(array, dtype) for array in operands[:3])
        with _without_autocast():
            cast = _in_own_dtype(library, call._replace(dtype=dtype))
            return cast(operands._replace(Q=Q, K=K, V=V))

    return Route("cpu", run, obstacle=lambda operands: _obstacle(*operands))


def gradient_route(library: Library, call: AttentionGradientCall) -> Route | str:
    if declined := _why_not(library, call.forward):
        return declined
    own: Any = kernel.backward(ACCESS, library, call)
    own = _BLOCKWISE.gradients(library, call) if isinstance(own, str) else own

    def run(operands: AttentionOperands, dY: Array, saved: Array = None) -> dict[str, Array]:
        with _without_autocast():
            if not _needs_gradient(dY, *operands):
                gradients: dict[str, Array] = own.run(operands, dY, saved)
                return gradients
            found = _Gradients.apply(library, call, partial(own.run, saved=saved), dY, *operands)
            return dict(zip(call.wanted, found, strict=True))

    return Route(own.name, run, own.reason, lambda operands, dY, *_: _obstacle(dY, *operands))


def _in_own_dtype(library: Library, call: AttentionCall) -> Callable[[AttentionOperands], Array]:
    own: Any = kernel.saving(ACCESS, library, SavingAttentionCall(call))
    prefers_flash = isinstance(own, str) or _suits_bfloat16_instructions(call)
    plain: Any = (
        _BLOCKWISE.attention(library, call)
        if isinstance(own, str)
        else kernel.forward(ACCESS, library, call)
    )
    saving = (lambda operands: (plain.run(operands), None)) if isinstance(own, str) else own.run

    def run(operands: AttentionOperands) -> Array:
        if prefers_flash and (Y := cpu_flash.attempt(library, call, operands)) is not None:
            return Y
        if _needs_gradient(*operands):
            return _Attention.apply(library, call, saving, *operands)
        return plain.run(operands)

    return run


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Keeps the operands, and what the kernel saves: no scores, and not the result itself."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, call: AttentionCall, run: Callable[..., Array], *operands: Array
    ) -> Array:
        ctx.library, ctx.call = library, call
        Y, saved = run(AttentionOperands(*operands))
        ctx.save_for_backward(saved, *operands)
        return Y

    @staticmethod
    def backward(ctx: Any, dY: Array) -> tuple[Array, ...]:
        saved, *tensors = ctx.saved_tensors
        operands = AttentionOperands(*tensors)
        needs = zip(_NAMES, ctx.needs_input_grad[3:], strict=True)
        call = AttentionGradientCall(ctx.call, tuple(name for name, needed in needs if needed))
        chosen: Any = gradient_route(ctx.library, call)
        if isinstance(chosen, str) or chosen.obstacle(operands, dY):  # such as a batch of dY
            chosen = standard.attention_gradient_route(ctx.library, call)
        found = chosen.run(operands, dY, None if saved is None else saved.contiguous())
        return None, None, None, *(found.get(name) for name in _NAMES)


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """The gradients as a function that has its own. Only those hold all the scores."""

    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        call: AttentionGradientCall,
        run: Callable[..., dict[str, Array]],
        dY: Array,
        *operands: Array,
    ) -> tuple[Array, ...]:
        ctx.definition, ctx.wanted = standard.attention_gradient_route(library, call), call.wanted
        ctx.save_for_backward(dY, *operands)
        found = run(AttentionOperands(*operands), dY)
        return tuple(found[name] for name in call.wanted)

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
        needs, keeps_graph = ctx.needs_input_grad[3:], torch.is_grad_enabled()
        with torch.enable_grad(), _without_autocast():
            # Views, so that a tensor that was passed twice gets each gradient once.
            inputs = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
            found = ctx.definition.run(AttentionOperands(*inputs[1:]), inputs[0])
            pairs = zip(ctx.wanted, cotangents, strict=True)
            reached = [(found[name], seed) for name, seed in pairs if found[name].requires_grad]
        if not reached:
            return (None,) * len(ctx.needs_input_grad)
        outputs, seeds = zip(*reached, strict=True)
        needed = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
        gradients = iter(
            torch.autograd.grad(outputs, needed, seeds, create_graph=keeps_graph, allow_unused=True)
        )
        return None, None, None, *(next(gradients) if need else None for need in needs)


def _why_not(library: Library, call: AttentionCall) -> str:
    lengths = (*call.shape, call.keys, call.depth)
    is_eager = not torch.compiler.is_compiling() and all(map(library.is_fixed, lengths))
    if not (is_eager and call.device.type == "cpu"):
        return "only torch's own function serves other devices, and tracers"
    return "there is nothing to compute" if 0 in lengths[:-1] else call.beyond(_KEYWORDS)


def _why_not_the_kernel(library: Library, call: AttentionCall) -> str:
    if declined := _why_not(library, call):
        return declined
    if _suits_bfloat16_instructions(call):
        return "torch uses this CPU's bfloat16 instructions, which win with many queries"
    return ""


def _suits_bfloat16_instructions(call: AttentionCall) -> bool:
    if call.dtype != "bfloat16" or not _kernel.CPU_MULTIPLIES_BFLOAT16:
        return False
    return call.queries > _MOST_BFLOAT16_QUERIES


def _obstacle(*tensors: Array) -> str | None:
    """Those of the kernel, except the two that these routes serve themselves."""
    if are_usual(*tensors):
        return None
    with torch.no_grad(), _without_autocast():
        return obstacle(*tensors)


def _without_autocast() -> contextlib.AbstractContextManager[Any]:
    is_on = torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", enabled=False) if is_on else contextlib.nullcontext()


def _needs_gradient(*tensors: Array) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
