"""``xplinear::linear``: `linear` for a matrix W, and operands of one floating dtype."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from ...._core import dtypes
from ...._core.calls import LinearCall
from ...._core.library import Library
from ...._core.routes import Route
from ...._core.typing import Array, Shape
from ...._kernel import routes
from ... import accelerate
from .. import functional, kernel
from ..library import LIBRARY
from . import activations, states, worth
from .registration import (
    TURNED,
    autocast_tensor,
    check_readable,
    define,
    eager_function,
    looped,
    product_flops,
)

_REASON = "the kernel runs as a torch operator, forward and backward"

_bare_route = accelerate.leaving_large_products(kernel.linear_route)


def route(library: Library, call: LinearCall) -> Route | str:
    if call.dtype not in dtypes.REALS:
        return ""
    if declined := states.why_not(call.device, (*call.x_shape, *call.w_shape)):
        return declined
    if not kernel.suits_the_operator(call):
        return ""
    repays = worth.repays(call)
    if states.is_compiling():
        if not repays:
            return "the compiler's own product is as fast for this call"
    elif isinstance(_bare_route(library, call), str):
        return ""
    name, layout, activate = call.activation, call.layout, activations.activation(call.activation)

    def run(X: Array, W: Array, b: Array) -> Array:
        is_cast = torch.is_autocast_enabled("cpu")
        if not states.needs_gradient(X, W, b):
            return (LINEAR if is_cast else _called)(X, W, b, name, layout)
        product = LINEAR if is_cast or states.is_compiling() else _recorded
        return activate(product(X, W, b, None, layout))

    def obstacle(X: Array, W: Array, b: Array) -> str | None:
        if torch.is_autocast_enabled("cpu"):
            if not worth.repays_autocast(call):
                return "autocast is on, and torch is as fast for this call"
        elif not repays and states.needs_gradient(X, W, b):
            return "an operand needs a gradient, and torch is as fast for this call"
        return states.obstacle(X, W, b)

    return states.route(run, _REASON, obstacle)


def _called(*arguments: Any) -> Array:
    return LINEAR(*arguments) if states.needs_dispatcher() else _compute(*arguments)


def _compute(X: Array, W: Array, b: Array, activation: str | None, layout: str) -> Array:
    bias = None if b is None else (b.shape, b.dtype)
    return _planned(X.shape, X.dtype, W.shape, W.dtype, bias, activation, layout)(X, W, b)


@functools.lru_cache(maxsize=4096)
def _planned(
    x_shape: Shape,
    x_dtype: torch.dtype,
    w_shape: Shape,
    w_dtype: torch.dtype,
    bias: tuple[Shape, torch.dtype] | None,
    activation: str | None,
    layout: str,
) -> Callable[[Array, Array, Array], Array]:
    shape = _checked_shape(x_shape, w_shape, layout)
    dtype = str(x_dtype).removeprefix("torch.")
    b_shape, b_dtype = bias or (None, x_dtype)
    if not x_dtype == w_dtype == b_dtype:
        raise TypeError("xplinear::linear needs operands of one dtype. Call xplinear.linear.")
    if declined := routes.why_not(dtype, activation):
        raise TypeError(f"xplinear::linear cannot take this call: {declined}.")
    form = "none" if b_shape is None else "vector" if b_shape == shape[-1:] else "residual"
    call = LinearCall(
        *(tuple(x_shape), tuple(w_shape), b_shape, dtype, dtype, bias and dtype, form),
        *(activation, layout, x_shape[-1], shape[-1], shape, dtype, torch.device("cpu")),
    )
    found = _bare_route(LIBRARY, call)
    if isinstance(found, Route):

        def checked(X: Array, W: Array, b: Array) -> Array:
            check_readable(X, W, b)
            return found.run(X, W, b)

        return found.shortcut(checked, checked) if found.shortcut else checked
    own = functional.linear_route(LIBRARY, call).run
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
    X, W, b, ctx.activation, ctx.layout = inputs
    ctx.n, ctx.b_shape = X.shape[-1], None if b is None else b.shape
    ctx.is_w_turned = bool(W.stride(1) != 1 and W.stride(0) == 1)
    if ctx.activation is not None:
        ctx.save_for_backward(X, W, b)
    else:  # as F.linear does, only what a gradient will read
        ctx.save_for_backward(X if W.requires_grad else None, W if X.requires_grad else None, None)


def _gradients(product: Callable[..., Array], ctx: Any, dZ: Array, *saved: Array) -> Any:
    (X, W, b), layout = saved, ctx.layout
    if ctx.activation is not None:
        dZ = activations.pulled_back(ctx.activation, product(X, W, b, None, layout), dZ)
    dX = dW = db = None
    size = LIBRARY.dtype_name(dZ), math.prod(dZ.shape[:-1]), ctx.n, dZ.shape[-1]
    if ctx.needs_input_grad[0]:
        multiply = product if worth.wins_input_gradient(*size) else _torchs_product
        dX = multiply(dZ, W, None, None, TURNED[layout])
    if ctx.needs_input_grad[1]:
        left, right = (A.reshape(size[1], A.shape[-1]) for A in (dZ, X))
        if (layout == "in_out") != ctx.is_w_turned:  # with W's strides, or autograd copies it
            left, right = right, left
        multiply = product if worth.wins_weight_gradient(*size) else _torchs_product
        dW = multiply(left.t(), right, None, None, "in_out")
        dW = dW.t() if ctx.is_w_turned else dW
    if ctx.b_shape is not None and ctx.needs_input_grad[2]:
        db = dZ.sum_to_size(ctx.b_shape)
    return dX, dW, db, None, None


def _backward(ctx: Any, dY: Array) -> Any:
    return _gradients(LINEAR, ctx, dY, *ctx.saved_tensors)


def _eager_backward(ctx: Any, dY: Array) -> Any:
    saved = ctx.saved_tensors
    if states.is_plain_backward(dY, *saved):
        return _gradients(_called, ctx, dY.contiguous(), *saved)
    return _gradients(_torchs_product, ctx, dY, *saved)


def _torchs_product(X: Array, W: Array, b: None, activation: None, layout: str) -> Array:
    return X @ (W if layout == "in_out" else W.t())


def _vmap(info: Any, axes: tuple[Any, ...], X: Array, *others: Any) -> tuple[Array, int]:
    if axes[1] is None and axes[2] is None:
        return LINEAR(X.movedim(axes[0], 0), *others), 0
    return looped(LINEAR, info.batch_size, axes, X, *others)


def _autocast(X: Array, W: Array, b: Array, *options: Any) -> tuple[Any, ...]:
    return *map(autocast_tensor, (X, W, b)), *options


LINEAR = define(
    "linear(Tensor X, Tensor W, Tensor? b, str? activation, str layout) -> Tensor",
    _compute,
    fake=_fake,
    vmap=_vmap,
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=_autocast,
)
_recorded = eager_function("KernelLinear", _called, _setup, _eager_backward)
