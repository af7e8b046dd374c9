"""The operators of `indexed_linear`, on stacked weights and on frozen layers.

Eager calls that need a gradient stay with the route that calls `linear` for each expert.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.indexed import ExpertGradientCall, IndexedCall, check_index
from ...._core.library import Library
from ...._core.runs import ExpertGradientRoute, IndexedRoute
from ...._core.typing import OwnArray as Array
from ...._core.typing import Shape
from ...._kernel import indexed
from ... import accelerate
from .. import states, worth
from ..access import ACCESS
from ..library import LIBRARY
from ..weights import Packing, memory_of
from . import activations, frozen, linear
from .registration import (
    TURNED,
    accepted,
    autocast_dtype,
    autocast_tensor,
    define,
    looped,
    product_call,
    product_flops,
)
from .routes import joined

_kernels = accelerate.leaving_large_groups(partial(indexed.product, ACCESS))


def route(library: Library, call: IndexedCall) -> IndexedRoute | str:
    plain = call.product
    if declined := _why_not(call):
        return declined
    bare = None if states.is_compiling() else _kernels(library, call)
    if isinstance(bare, str):
        return bare
    if bare is not None and call.frozen is None:
        for rows, reason in worth.left_to_bfloat16_instructions(plain):
            if call.rows // call.experts in rows:
                return reason
    if call.frozen is None and not linear.has_operator(plain):
        return "" if bare is None else joined(bare, bare.run, ("profiler",))
    activate, dtype = activations.activation(plain.activation), library.dtype(plain.dtype)

    def product(X: Array, W: Any, index: Array, b: Any, name: str | None) -> Array:
        if call.frozen is None:
            return STACKED(X, W, index, b, name, plain.layout)
        packed, described = [each.tensor for each in W], ",".join([each.packing for each in W])
        return LISTED(X, packed, index, list(b), described, name, dtype, plain.layout == "in_out")

    def through_operator(X: Array, W: Any, index: Array, b: Any) -> Array:
        if not states.is_compiling():
            return product(X, W, index, b, plain.activation)
        # As under every tracer, an index out of range gives a row of NaN.
        index = index.long()
        is_inside = (index >= 0) & (index < call.experts)
        index = torch.where(is_inside, index, 0)
        if states.needs_gradient(*((X,) if call.frozen else (X, W, b))):
            Y = activate(product(X, W, index, b, None))
        else:
            Y = product(X, W, index, b, plain.activation)
        return torch.where(is_inside[..., None], Y, math.nan)

    def tensors(X: Array, W: Any, index: Array, b: Any) -> tuple[Array, ...]:
        return (X, index) if call.frozen else (X, W, index, b)

    return joined(bare, through_operator, ("profiler", "compiler"), tensors)


def gradient_route(library: Library, call: ExpertGradientCall) -> ExpertGradientRoute | str:
    if states.is_compiling():
        return "the kernel sums by expert only in eager mode, or in an operator's backward pass"
    return _why_not(call.forward) or indexed.gradients(ACCESS, library, call)


def _why_not(call: IndexedCall) -> str:
    plain = call.product
    return states.why_not(plain.device, (*plain.shape, *plain.w_shape)) or indexed.why_not(call)


def _shape(X: Array, index: Array, m: Any) -> Shape:
    return (*torch.broadcast_shapes(X.shape[:-1], index.shape), m)


def _fake(X: Array, W: Array, index: Array, b: Array, activation: Any, layout: str) -> Array:
    return X.new_empty(_shape(X, index, W.shape[1 if layout == "out_in" else 2]))


def _plan(X: Array, W: Array, index: Array, b: Array, activation: Any, layout: str) -> Any:
    shape = tuple(_fake(X, W, index, b, activation, layout).shape)
    if 0 in shape:
        return lambda X, *_: X.new_empty(shape)
    call = product_call(X, W, None if b is None else b[0], shape, activation, layout)
    return accepted(indexed.product(ACCESS, LIBRARY, IndexedCall(call, len(W)))).run


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    ctx.activation, ctx.layout = inputs[4:]
    ctx.save_for_backward(*inputs[:4])


def _backward(ctx: Any, dZ: Array) -> tuple[Any, ...]:
    (X, W, index, b), layout, needs = ctx.saved_tensors, ctx.layout, ctx.needs_input_grad
    if ctx.activation is not None:
        dZ = activations.pulled_back(ctx.activation, STACKED(X, W, index, b, None, layout), dZ)
    dX = dW = db = None
    if needs[0]:
        dX = STACKED(dZ, W, index, None, None, TURNED[layout]).sum_to_size(X.shape)
    if needs[1] or needs[3]:
        dW, db = SUMS(X, dZ, index, W.shape[0], layout)
    return dX, dW if needs[1] else None, None, db if needs[3] else None, None, None


def _fake_sums(X: Array, dZ: Array, index: Array, experts: int, layout: str) -> tuple[Array, Array]:
    n, m = X.shape[-1], dZ.shape[-1]
    shape = (experts, m, n) if layout == "out_in" else (experts, n, m)
    return X.new_empty(shape), X.new_empty((experts, m))


def _plan_sums(X: Array, dZ: Array, index: Array, experts: int, layout: str) -> Any:
    if not dZ.numel():
        return lambda X, dZ, _: tuple(e.zero_() for e in _fake_sums(X, dZ, None, experts, layout))
    dW, _ = _fake_sums(X, dZ, index, 0, layout)
    forward = IndexedCall(product_call(X, dW, None, tuple(dZ.shape), None, layout), experts)
    dtype = forward.product.dtype
    call = ExpertGradientCall(forward, LIBRARY.dtype_name(dZ), dtype, dtype)
    return accepted(indexed.gradients(ACCESS, LIBRARY, call)).run


def _setup_sums(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.layout = inputs[4]
    ctx.save_for_backward(*inputs[:3])


def _backward_of_sums(ctx: Any, W: Array, b: Array) -> tuple[Any, ...]:
    X, dZ, index = ctx.saved_tensors
    of_x = STACKED(dZ, W, index, None, None, TURNED[ctx.layout]).sum_to_size(X.shape)
    return of_x, STACKED(X, W, index, b, None, ctx.layout), None, None, None


def _fake_listed(X: Array, packed: Any, index: Array, b: Any, weights: str, *options: Any) -> Array:
    (_, dtype, is_transposed), held = options, Packing.parsed(weights.partition(",")[0])
    return X.new_empty(_shape(X, index, held.n if is_transposed else held.m), dtype=dtype)


def _plan_listed(X: Array, packed: Any, index: Array, b: Any, weights: str, *options: Any) -> Any:
    pairs = zip(b, weights.split(","), strict=True)
    spec = tuple(frozen.spec_of(X, bias, each, *options) for bias, each in pairs)
    shape = _fake_listed(X, packed, index, b, weights, *options).shape
    multiply = ACCESS.adapt(_kernel.native.multiply_listed)

    def run(X: Array, packed: Any, index: Array, b: Any) -> Array:
        Y, memory = X.new_empty(shape, dtype=options[1]), tuple(map(memory_of, packed))
        chosen, biases = ACCESS.buffer(index.long()), ACCESS.each(tuple(b))
        while Y.numel() and not multiply(spec, X, memory, chosen, biases, Y):
            check_index(LIBRARY, index, len(packed))
        return Y

    return run


def _setup_listed(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    X, ctx.packed, index, ctx.b, ctx.weights, ctx.activation, _, ctx.is_transposed = inputs
    ctx.x_shape, ctx.x_dtype = X.shape, X.dtype
    ctx.save_for_backward(index, None if ctx.activation is None else X)


def _backward_listed(ctx: Any, dZ: Array) -> tuple[Any, ...]:
    (index, X), wide = ctx.saved_tensors, LIBRARY.dtype(dtypes.accumulator(LIBRARY.dtype_name(dZ)))
    if ctx.activation is not None:
        Z = LISTED(X, ctx.packed, index, ctx.b, ctx.weights, None, wide, ctx.is_transposed)
        dZ = activations.pulled_back(ctx.activation, Z, dZ.to(Z.dtype))
    no_bias = [None] * len(ctx.b)
    dX = LISTED(dZ, ctx.packed, index, no_bias, ctx.weights, None, wide, not ctx.is_transposed)
    return dX.sum_to_size(ctx.x_shape).to(ctx.x_dtype), *[None] * 7


def _vmap(name: str) -> Callable[..., Any]:
    def rule(info: Any, axes: tuple[Any, ...], X: Array, W: Any, index: Array, *rest: Any) -> Any:
        operator, (x_axis, w_axes, axis, b_axes, *_) = getattr(torch.ops.xplinear, name), axes
        weight_axes = [e for a in (w_axes, b_axes) for e in (a if isinstance(a, list) else [a])]
        if any(each is not None for each in weight_axes):
            return looped(operator, info.batch_size, axes, X, W, index, *rest)
        X = X[None] if x_axis is None else X.movedim(x_axis, 0)
        index = index[None] if axis is None else index.movedim(axis, 0)
        X = X[(slice(None), *[None] * (index.ndim + 1 - X.ndim))]
        index = index[(slice(None), *[None] * (X.ndim - 1 - index.ndim))]
        return operator(X, W, index, *rest), 0

    return rule


def _autocast(X: Array, W: Array, index: Array, b: Array, *options: Any) -> tuple[Any, ...]:
    return autocast_tensor(X), autocast_tensor(W), index, autocast_tensor(b), *options


STACKED, _ = define(
    "indexed_linear(Tensor X, Tensor W, Tensor index, Tensor? b, str? activation, str layout) "
    "-> Tensor",
    _plan,
    fake=_fake,
    vmap=_vmap("indexed_linear"),
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=_autocast,
)
# dW and db.
SUMS, _ = define(
    "indexed_linear_backward(Tensor X, Tensor dZ, Tensor index, SymInt experts, str layout) "
    "-> (Tensor, Tensor)",
    _plan_sums,
    fake=_fake_sums,
    flops=lambda x_shape, dz_shape, *_, **__: 2 * x_shape[-1] * math.prod(dz_shape),
    autograd=(_setup_sums, _backward_of_sums),
)
# `weights` describes each expert, with commas between. The biases are constants.
LISTED, _ = define(
    "frozen_indexed_linear(Tensor X, Tensor[] packed, Tensor index, Tensor?[] b, str weights, "
    "str? activation, ScalarType dtype, bool is_transposed) -> Tensor",
    _plan_listed,
    fake=_fake_listed,
    vmap=_vmap("frozen_indexed_linear"),
    flops=product_flops,
    autograd=(_setup_listed, _backward_listed),
    autocast=lambda *arguments: (*arguments[:6], autocast_dtype(arguments[6]), arguments[7]),
)
