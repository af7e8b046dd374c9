"""The operators of `indexed_linear`, on stacked weights and on frozen layers.

Eager calls that need a gradient stay with the route that calls `linear` for each expert.
"""

import math
from typing import Any

import torch

from ...._core import dtypes
from ...._core.calls import TURNED
from ...._core.indexed import ExpertGradientCall, IndexedCall, check_index
from ...._core.library import Library
from ...._core.runs import ExpertGradientRoute, IndexedRoute
from ...._core.typing import OwnArray as Array
from ...._core.typing import Shape
from ...._kernel import indexed
from .. import states
from ..access import ACCESS
from ..library import LIBRARY
from ..weights import Packing, memory_of
from . import frozen, linear
from .registration import (
    accepted,
    autocast_dtype,
    autocast_tensors,
    define,
    product_call,
    product_flops,
)
from .routes import joined


def route(library: Library, call: IndexedCall) -> IndexedRoute | str:
    plain = call.product
    if declined := _why_not(call):
        return declined
    bare = None if states.is_compiling() else indexed.product(ACCESS, library, call)
    if isinstance(bare, str):
        return bare
    if call.frozen is None and not linear.has_operator(plain):
        return "" if bare is None else joined(bare, bare.run, ("profiler",))
    dtype = library.dtype(plain.dtype)

    def product(X: Array, W: Any, index: Array, b: Any) -> Array:
        if call.frozen is None:
            return STACKED(X, W, index, b, plain.activation, plain.layout)
        packed, described = [each.tensor for each in W], ";".join([each.packing for each in W])
        options = plain.activation, dtype, plain.layout == "in_out"
        return LISTED(X, packed, index, list(b), described, *options)

    def traced(X: Array, W: Any, index: Array, b: Any) -> Array:
        """As under every tracer, an index out of range gives a row of NaN."""
        index = index.long()
        is_inside = (index >= 0) & (index < call.experts)
        Y = product(X, W, torch.where(is_inside, index, 0), b)
        return torch.where(is_inside[..., None], Y, math.nan)

    def tensors(X: Array, W: Any, index: Array, b: Any) -> tuple[Array, ...]:
        return (X, index) if call.frozen else (X, W, index, b)

    return joined(bare, traced if bare is None else product, ("profiler", "compiler"), tensors)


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
    ctx.layout = inputs[5]
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, dZ: Array) -> tuple[Any, ...]:
    (X, W, index), layout, needs = ctx.saved_tensors, ctx.layout, ctx.needs_input_grad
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
    (_, dtype, is_transposed), held = options, Packing.parsed(weights.partition(";")[0])
    return X.new_empty(_shape(X, index, held.n if is_transposed else held.m), dtype=dtype)


def _plan_listed(X: Array, packed: Any, index: Array, b: Any, weights: str, *options: Any) -> Any:
    pairs = zip(b, weights.split(";"), strict=True)
    operations = tuple(frozen.operation_of(X, bias, each, *options) for bias, each in pairs)
    shape = _fake_listed(X, packed, index, b, weights, *options).shape
    multiply = ACCESS.adapt(operations[0].multiply_listed)

    def run(X: Array, packed: Any, index: Array, b: Any) -> Array:
        Y, memory = X.new_empty(shape, dtype=options[1]), tuple(map(memory_of, packed))
        chosen, biases = ACCESS.buffer(index.long()), ACCESS.each(tuple(b))
        while Y.numel() and not multiply(operations, X, memory, chosen, biases, Y):
            check_index(LIBRARY, index, len(packed))
        return Y

    return run


def _setup_listed(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    X, ctx.packed, index, _, ctx.weights, _, _, ctx.is_transposed = inputs
    ctx.x_shape, ctx.x_dtype = X.shape, X.dtype
    ctx.save_for_backward(index)


def _backward_listed(ctx: Any, dZ: Array) -> tuple[Any, ...]:
    (index,), wide = ctx.saved_tensors, LIBRARY.dtype(dtypes.accumulator(LIBRARY.dtype_name(dZ)))
    no_bias = [None] * len(ctx.packed)
    dX = LISTED(dZ, ctx.packed, index, no_bias, ctx.weights, None, wide, not ctx.is_transposed)
    return dX.sum_to_size(ctx.x_shape).to(ctx.x_dtype), *[None] * 7


STACKED, _ = define(
    "indexed_linear(Tensor X, Tensor W, Tensor index, Tensor? b, str? activation, str layout) "
    "-> Tensor",
    _plan,
    fake=_fake,
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=autocast_tensors,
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
# `weights` describes each expert, with semicolons between. The biases are constants.
LISTED, _ = define(
    "frozen_indexed_linear(Tensor X, Tensor[] packed, Tensor index, Tensor?[] b, str weights, "
    "str? activation, ScalarType dtype, bool is_transposed) -> Tensor",
    _plan_listed,
    fake=_fake_listed,
    flops=product_flops,
    autograd=(_setup_listed, _backward_listed),
    autocast=lambda *arguments: (*arguments[:6], autocast_dtype(arguments[6]), arguments[7]),
)
