"""The operators of `indexed_linear`, on stacked weights and on frozen layers.

Eager calls that need a gradient stay with the route that calls `linear` for each expert.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.indexed import IndexedCall, check_index
from ...._core.library import Library
from ...._core.routes import Route
from ...._core.typing import Array, Shape
from ...._kernel import indexed, routes, specs
from ... import accelerate
from .. import kernel
from ..access import ACCESS, is_profiling
from ..library import LIBRARY
from ..weights import Packing, memory_of
from . import activations, frozen, states
from .registration import (
    TURNED,
    autocast_dtype,
    autocast_tensor,
    check_readable,
    define,
    looped,
    product_flops,
)

_REASON = "the kernel runs as a torch operator, and reads each chosen expert once"

_bare_route = accelerate.leaving_large_groups(kernel.indexed_route)


def route(library: Library, call: IndexedCall) -> Route | str:
    plain = call.product
    if states.why_not(plain.device, (*plain.shape, *plain.w_shape)):
        return ""
    if call.frozen is None and not kernel.suits_the_operator(plain):
        return ""
    if states.is_compiling():
        if declined := indexed.why_not(call):
            return declined
    elif isinstance(_bare_route(library, call), str):
        return ""
    activate, dtype = activations.activation(plain.activation), library.dtype(plain.dtype)

    def product(X: Array, W: Any, index: Array, b: Any, name: str | None) -> Array:
        if call.frozen is None:
            return STACKED(X, W, index, b, name, plain.layout)
        packed, described = [each.tensor for each in W], ",".join([each.packing for each in W])
        return LISTED(X, packed, index, list(b), described, name, dtype, plain.layout == "in_out")

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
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

    def obstacle(X: Array, W: Any, index: Array, b: Any) -> str | None:
        tensors = (X, index) if call.frozen else (X, W, index, b)
        if not states.is_compiling():
            is_watched = is_profiling() or states.has_function_modes()
            is_cast = torch.is_autocast_enabled("cpu")
            if not is_watched or is_cast or states.needs_gradient(*tensors):
                return ""
        return states.obstacle(*tensors)

    return states.route(run, _REASON, obstacle)


def _shape(X: Array, index: Array, m: Any) -> Shape:
    return (*torch.broadcast_shapes(X.shape[:-1], index.shape), m)


def _name(tensor: Array) -> str:
    if declined := routes.why_not(name := LIBRARY.dtype_name(tensor)):
        raise TypeError(f"An operator of indexed_linear cannot take this call: {declined}.")
    return name


def _run(function: Callable[..., Any], experts: int, index: Array, *arguments: Any) -> None:
    """`index` is among the `arguments`, and the kernel gives False if it is out of range."""
    chosen = ACCESS.buffer(index.long())
    while not ACCESS.adapt(function)(*(chosen if each is index else each for each in arguments)):
        check_index(LIBRARY, index, experts)


def _fake(X: Array, W: Array, index: Array, b: Array, activation: Any, layout: str) -> Array:
    return X.new_empty(_shape(X, index, W.shape[1 if layout == "out_in" else 2]))


def _compute(X: Array, W: Array, index: Array, b: Array, activation: Any, layout: str) -> Array:
    check_readable(X, W, b)
    Y, x, bias = (
        _fake(X, W, index, b, activation, layout),
        _name(X),
        None if b is None else _name(b),
    )
    spec = specs.spec(x, _name(W), bias, x, activation, layout=layout, may_pair=True)
    if Y.numel():
        _run(_kernel.native.multiply_stacked, len(W), index, spec, X, W, index, b, Y)
    return Y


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


def _compute_sums(X: Array, dZ: Array, index: Array, experts: int, layout: str) -> Any:
    check_readable(X, dZ)
    dW, db = _fake_sums(X, dZ, index, experts, layout)
    if not dZ.numel():
        return dW.zero_(), db.zero_()
    spec = specs.spec(_name(X), _name(dW), _name(db), _name(dZ), None, layout=layout)
    _run(_kernel.native.sum_by_expert, experts, index, spec, X, dZ, index, dW, db)
    return dW, db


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


def _compute_listed(
    X: Array, packed: Any, index: Array, b: Any, weights: str, *options: Any
) -> Any:
    check_readable(X, *b)
    Y = _fake_listed(X, packed, index, b, weights, *options)
    spec = _listed_specs(weights, X.dtype, tuple([e is not None and e.dtype for e in b]), *options)
    if Y.numel():
        memory, biases = tuple(map(memory_of, packed)), ACCESS.each(tuple(b))
        _run(_kernel.native.multiply_listed, len(packed), index, spec, X, memory, index, biases, Y)
    return Y


@functools.lru_cache(maxsize=256)
def _listed_specs(weights: str, x_dtype: Any, b_dtypes: Any, *options: Any) -> tuple[bytes, ...]:
    pairs = zip(weights.split(","), b_dtypes, strict=True)
    return tuple(frozen.planned(each, x_dtype, b_dtype, *options)[0] for each, b_dtype in pairs)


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


STACKED = define(
    "indexed_linear(Tensor X, Tensor W, Tensor index, Tensor? b, str? activation, str layout) "
    "-> Tensor",
    _compute,
    fake=_fake,
    vmap=_vmap("indexed_linear"),
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=_autocast,
)
# dW and db.
SUMS: Any = define(
    "indexed_linear_backward(Tensor X, Tensor dZ, Tensor index, SymInt experts, str layout) "
    "-> (Tensor, Tensor)",
    _compute_sums,
    fake=_fake_sums,
    vmap=lambda info, axes, *arguments: looped(SUMS, info.batch_size, axes, *arguments),
    flops=lambda x_shape, dz_shape, *_, **__: 2 * x_shape[-1] * math.prod(dz_shape),
    autograd=(_setup_sums, _backward_of_sums),
)
# `weights` describes each expert, with commas between. The biases are constants.
LISTED = define(
    "frozen_indexed_linear(Tensor X, Tensor[] packed, Tensor index, Tensor?[] b, str weights, "
    "str? activation, ScalarType dtype, bool is_transposed) -> Tensor",
    _compute_listed,
    fake=_fake_listed,
    vmap=_vmap("frozen_indexed_linear"),
    flops=product_flops,
    autograd=(_setup_listed, _backward_listed),
    autocast=lambda *arguments: (*arguments[:6], autocast_dtype(arguments[6]), arguments[7]),
)
