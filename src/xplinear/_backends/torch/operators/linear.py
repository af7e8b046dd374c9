"""``xplinear::linear``: `linear` for a matrix W, and operands of one floating dtype."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from ...._core import thresholds
from ...._core.calls import TURNED, LinearCall
from ...._core.library import Library
from ...._core.runs import LinearRoute
from ...._core.typing import OwnArray as Array
from ...._core.typing import Shape
from ...._kernel import routes
from .. import functional, heuristics, states
from ..access import ACCESS
from ..library import LIBRARY
from . import activations
from .registration import (
    accepted,
    autocast_tensors,
    define,
    may_continue,
    product_call,
    product_flops,
)
from .routes import joined

_SERVED_BACKWARD = ("gradient", "profiler", "compiler")
_SERVED = (*_SERVED_BACKWARD, "autocast")


def route(library: Library, call: LinearCall) -> LinearRoute | str:
    lengths = *call.x_shape, *call.w_shape
    if declined := states.why_not(call.device, lengths) or routes.why_not(call.dtype):
        return declined
    bare = None if states.is_compiling() else _bare(call)
    if isinstance(bare, str):
        return bare
    if not has_operator(call):
        return "" if bare is None else joined(bare, partial(_labelled, bare.run), ("profiler",))
    name, layout, activate = call.activation, call.layout, activations.activation(call.activation)

    def through_operator(X: Array, W: Array, b: Array) -> Array:
        product = LINEAR if torch.is_autocast_enabled("cpu") else _linear
        if states.needs_gradient(X, W, b):
            return activate(product(X, W, b, None, layout))
        return product(X, W, b, name, layout)

    if bare is None:
        dtype = library.product_dtype(call.dtype, call.device)
        if not _repays(call, dtype, call.rows):
            return "the compiler's own product is as fast for this call"
        return joined(None, through_operator, _SERVED)
    # Deciding takes longer than a small product does.
    repays = lru_cache(64)(lambda dtype, x_shape: _repays(call, dtype, math.prod(x_shape[:-1])))

    def why_slower(X: Array, W: Array, b: Array) -> str | None:
        if states.is_casting():
            if not repays(library.product_dtype(call.dtype, call.device), X.shape):
                return "autocast is on, and torch is as fast for this call"
        elif states.needs_gradient(X, W, b) and not repays(call.dtype, X.shape):
            return "an operand needs a gradient, and torch is as fast for this call"
        return None

    if bare.shortcut and bare.shortcut.bind:  # where the answer is sure, the kernel need not ask
        own: Callable[..., Array] = functional.linear_route(library, call).run
        rows = heuristics.least_repaying_rows(call.n, call.m)
        bind = partial(bare.shortcut.bind, with_gradient=own, gradient_rows=rows)
        bare = bare._replace(shortcut=bare.shortcut._replace(bind=bind))
    return joined(bare, through_operator, _SERVED, why_slower=why_slower)


def _repays(call: LinearCall, dtype: str, rows: Any) -> bool:
    casts_much = dtype != call.dtype and heuristics.surely(rows < thresholds.LEAST_AUTOCAST_ROWS)
    return not casts_much and heuristics.repays(dtype, rows, call.n, call.m)


def has_operator(call: LinearCall) -> bool:
    if not call.is_uniform or len(call.w_shape) != 2 or call.bias == "number":
        return False
    return len(call.b_shape or ()) <= len(call.shape)


def _bare(call: LinearCall) -> LinearRoute | str:
    found = routes.linear(ACCESS, LIBRARY, call)
    if isinstance(found, str):
        return found
    return found._replace(unsuited=(*heuristics.too_small(call), *found.unsuited))


def _labelled(run: Callable[..., Array], *operands: Any) -> Array:
    """For the forms that the operator lacks, which the profiler should show all the same."""
    with torch.profiler.record_function("xplinear::linear"):
        return run(*operands)


def _plan(
    X: Array, W: Array, b: Array, activation: str | None, layout: str
) -> Callable[..., Array]:
    call = product_call(X, W, b, _checked_shape(X.shape, W.shape, layout), activation, layout)
    if not has_operator(call):
        raise TypeError("xplinear::linear needs operands of one dtype. Call xplinear.linear.")
    found = accepted(_bare(call))
    if not found.why_unsuited(call.rows):
        return found.run
    own: Callable[..., Array] = functional.linear_route(LIBRARY, call).run
    # Autograd forbids changing a view that a function returns, and F.linear may give one.
    return lambda X, W, b: own(X, W, b).contiguous().detach()


def _checked_shape(x_shape: Shape, w_shape: Shape, layout: str) -> Shape:
    if layout not in TURNED:
        raise ValueError(f'layout is {layout!r}. Valid values: "out_in", "in_out".')
    summed = int(layout == "out_in")
    if len(w_shape) != 2 or not x_shape or x_shape[-1] != w_shape[summed]:
        raise ValueError(
            f"xplinear::linear cannot multiply X of shape {tuple(x_shape)} by W of shape "
            f'{tuple(w_shape)}, which must be a matrix in layout "{layout}".'
        )
    return (*x_shape[:-1], w_shape[1 - summed])


def _fake(X: Array, W: Array, b: Array, activation: str | None, layout: str) -> Array:
    return X.new_empty(_checked_shape(X.shape, W.shape, layout))


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    X, W, b, _, ctx.layout = inputs
    ctx.n, ctx.b_shape = X.shape[-1], None if b is None else b.shape
    row_stride, column_stride = W.stride()
    ctx.is_w_turned = bool(column_stride != 1 and row_stride == 1)
    # As F.linear does, only what a gradient will read.
    ctx.save_for_backward(X if W.requires_grad else None, W if X.requires_grad else None)


def _backward(ctx: Any, dZ: Array) -> Any:
    (X, W), (wants_x, wants_w, wants_b, *_) = ctx.saved_tensors, ctx.needs_input_grad
    own = _linear if may_continue(ctx, _SERVED_BACKWARD, dZ, X, W) else _torchs_product
    dZ = dZ.contiguous() if own is _linear and not ctx.is_traced else dZ
    rows, n, m = math.prod(dZ.shape[:-1]), ctx.n, dZ.shape[-1]
    size, dX, dW = (LIBRARY.dtype_name(dZ), rows, n, m), None, None
    if wants_x:
        multiply = own if heuristics.wins_input_gradient(*size) else _torchs_product
        dX = multiply(dZ, W, None, None, TURNED[ctx.layout])
    if wants_w:
        left, right = dZ.reshape(rows, m), X.reshape(rows, n)
        if (ctx.layout == "in_out") != ctx.is_w_turned:  # W's strides, or autograd copies it
            left, right = right, left
        multiply = own if heuristics.wins_weight_gradient(*size) else _torchs_product
        dW = multiply(left.t(), right, None, None, "in_out")
        dW = dW.t() if ctx.is_w_turned else dW
    return dX, dW, dZ.sum_to_size(ctx.b_shape) if wants_b else None, None, None


def _torchs_product(X: Array, W: Array, b: None, activation: None, layout: str) -> Array:
    return X @ (W if layout == "in_out" else W.t())


LINEAR, _linear = define(
    "linear(Tensor X, Tensor W, Tensor? b, str? activation, str layout) -> Tensor",
    _plan,
    fake=_fake,
    takes_rows=True,
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=autocast_tensors,
)
