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
from ..access import are_usual
from ..library import LIBRARY
from . import activations, states, worth
from .registration import (
    TURNED,
    autocast_tensor,
    check_readable,
    define,
    product_flops,
    vmap_as_rows,
    without_transforms,
)

Product = Callable[..., Array]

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
    eager: list[Any] = []  # planned at the first call that needs a gradient

    def run(X: Array, W: Array, b: Array) -> Array:
        is_cast = torch.is_autocast_enabled("cpu")
        if not states.needs_gradient(X, W, b):
            return (LINEAR if is_cast else _called)(X, W, b, name, layout)
        if is_cast or states.needs_dispatcher():
            return activate(LINEAR(X, W, b, None, layout))
        return trained(X, W, b)

    def trained(X: Array, W: Array, b: Array) -> Array:
        if not eager:
            step = _Step(call.dtype, call.x_shape, call.m, layout, _called)
            eager[:] = step, _product_for(X, W, b, None, layout)
        return activate(_recorded(X, W, b, *eager))

    def shortcut(guarded: Product, in_torch: Product) -> Product:
        """Past every question that one call of the kernel answers."""
        chosen = trained if repays else in_torch

        def quick(X: Array, W: Array, b: Array) -> Array:
            is_training = are_usual(X, W, b) and states.needs_gradient(X, W, b)
            return (chosen if is_training else guarded)(X, W, b)

        return quick

    def obstacle(X: Array, W: Array, b: Array) -> str | None:
        if torch.is_autocast_enabled("cpu"):
            if not worth.repays_autocast(call):
                return "autocast is on, and torch is as fast for this call"
        elif not repays and states.needs_gradient(X, W, b):
            return "an operand needs a gradient, and torch is as fast for this call"
        return states.obstacle(X, W, b)

    found = states.route(run, _REASON, obstacle)
    return found if states.is_compiling() else found._replace(shortcut=shortcut)


def _called(*arguments: Any) -> Array:
    return LINEAR(*arguments) if states.needs_dispatcher() else _compute(*arguments)


def _compute(X: Array, W: Array, b: Array, activation: str | None, layout: str) -> Array:
    return _product_for(X, W, b, activation, layout)(X, W, b)


def _product_for(X: Array, W: Array, b: Array, activation: str | None, layout: str) -> Product:
    bias = None if b is None else (b.shape, b.dtype)
    return _planned(X.shape, X.dtype, W.shape, W.dtype, bias, activation, layout)


@functools.lru_cache(maxsize=4096)
def _planned(
    x_shape: Shape,
    x_dtype: torch.dtype,
    w_shape: Shape,
    w_dtype: torch.dtype,
    bias: tuple[Shape, torch.dtype] | None,
    activation: str | None,
    layout: str,
) -> Product:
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


class _Step:
    """The products of one kind of call under autograd. Eager calls share one for each plan."""

    def __init__(self, dtype: str, x_shape: Shape, m: int, layout: str, own: Product) -> None:
        self.layout, self.rows, self.n, self.m = layout, math.prod(x_shape[:-1]), x_shape[-1], m
        size = dtype, self.rows, self.n, m
        self.input_product = own if worth.wins_input_gradient(*size) else _torchs_product
        self.weight_product = own if worth.wins_weight_gradient(*size) else _torchs_product

    def gradients(self, ctx: Any, dZ: Array, X: Array, W: Array, is_own: bool = True) -> Any:
        wants_x, wants_w, wants_b = ctx.needs_input_grad[:3]
        dX = dW = db = None
        if wants_x:
            multiply = self.input_product if is_own else _torchs_product
            dX = multiply(dZ, W, None, None, TURNED[self.layout])
        if wants_w:
            left, right = dZ.reshape(self.rows, self.m), X.reshape(self.rows, self.n)
            if (self.layout == "in_out") != ctx.is_w_turned:  # W's strides, or autograd copies it
                left, right = right, left
            multiply = self.weight_product if is_own else _torchs_product
            dW = multiply(left.t(), right, None, None, "in_out")
            dW = dW.t() if ctx.is_w_turned else dW
        if wants_b:
            db = dZ.sum_to_size(ctx.b_shape)
        return dX, dW, db, None, None


def _save(ctx: Any, X: Array, W: Array, b: Array, is_activated: bool = False) -> None:
    ctx.b_shape, (row_stride, column_stride) = None if b is None else b.shape, W.stride()
    ctx.is_w_turned = bool(column_stride != 1 and row_stride == 1)
    if is_activated:
        ctx.save_for_backward(X, W, b)
    else:  # as F.linear does, only what a gradient will read
        ctx.save_for_backward(X if W.requires_grad else None, W if X.requires_grad else None)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    X, W, b, ctx.activation, layout = inputs
    ctx.step = _Step(LIBRARY.dtype_name(X), X.shape, output.shape[-1], layout, LINEAR)
    _save(ctx, X, W, b, ctx.activation is not None)


def _backward(ctx: Any, dY: Array) -> Any:
    X, W, *b = ctx.saved_tensors
    if ctx.activation is not None:
        dY = activations.pulled_back(ctx.activation, LINEAR(X, W, *b, None, ctx.step.layout), dY)
    return ctx.step.gradients(ctx, dY, X, W)


class KernelLinear(torch.autograd.Function):  # type: ignore[misc]
    """The operator's autograd rule without torch's dispatcher, and without an activation."""

    @staticmethod
    def forward(ctx: Any, X: Array, W: Array, b: Array, step: _Step, product: Product) -> Array:
        ctx.step = step
        _save(ctx, X, W, b)
        return product(X, W, b)

    @staticmethod
    def backward(ctx: Any, dY: Array) -> Any:
        X, W = ctx.saved_tensors
        is_plain = states.is_plain_backward(dY, X, W)
        return ctx.step.gradients(ctx, dY.contiguous() if is_plain else dY, X, W, is_plain)


def _torchs_product(X: Array, W: Array, b: None, activation: None, layout: str) -> Array:
    return X @ (W if layout == "in_out" else W.t())


def _autocast(X: Array, W: Array, b: Array, *options: Any) -> tuple[Any, ...]:
    return *map(autocast_tensor, (X, W, b)), *options


LINEAR = define(
    "linear(Tensor X, Tensor W, Tensor? b, str? activation, str layout) -> Tensor",
    _compute,
    fake=_fake,
    vmap=vmap_as_rows("linear"),
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=_autocast,
)
_recorded = without_transforms(KernelLinear)
