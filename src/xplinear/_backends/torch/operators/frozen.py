"""The operators on packed weights: a frozen layer's product, its gradient, and its rows.

The weights are an argument, not a constant, so one compiled graph serves all layers of a shape.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.calls import FrozenCall, FrozenGradientCall, LinearCall, RowsCall
from ...._core.library import Library
from ...._core.routes import Route
from ...._core.typing import Array, Shape
from ...._core.weights import Arrangement
from ...._kernel import packed as packing
from ...._kernel import routes, specs
from ..access import ACCESS
from ..library import LIBRARY
from ..weights import PackedTensors, Packing, memory_of
from . import activations, states
from .registration import (
    autocast_dtype,
    autograd_function,
    check_readable,
    define,
    product_flops,
    vmap_as_rows,
    without_transforms,
)

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_REASON = "the kernel runs as a torch operator, which expands no weights, forward or backward"


def route(library: Library, frozen_call: FrozenCall) -> Route | str:
    call, held = frozen_call
    if declined := _why_not(call, held):
        return declined
    name, activate = call.activation, activations.activation(call.activation)
    dtype, wide = library.dtype(call.dtype), library.dtype(dtypes.accumulator(call.dtype))
    casts_x, casts_b = call.x_dtype in dtypes.INTEGERS, call.b_dtype in dtypes.INTEGERS

    def run(X: Array, weights: PackedTensors, b: Array) -> Array:
        operands = X.to(wide) if casts_x else X, weights.tensor, b.to(wide) if casts_b else b
        result = autocast_dtype(dtype) if torch.is_autocast_enabled("cpu") else dtype
        is_seen = states.needs_dispatcher()
        if not (X.requires_grad and torch.is_grad_enabled()):
            return (FROZEN if is_seen else _multiply)(*operands, weights.packing, name, result)
        if name is None:
            return (FROZEN if is_seen else _recorded)(*operands, weights.packing, None, result)
        Z = (FROZEN if is_seen else _recorded)(*operands, weights.packing, None, wide)
        return activate(Z).to(result)

    return states.route(run, _REASON, _obstacle)


def compiled_layer(
    X: Any, weights: PackedTensors, b: Array, activation: str | None, dtype: str
) -> Array:
    """The usual call under torch.compile, with little for it to trace and to guard."""
    if not states.is_compiling_plainly(X) or not X.is_cpu or X.dtype not in _REALS:
        return None
    if X.shape[-1:] != weights.row_shape:
        return None
    if activation is not None and X.requires_grad and torch.is_grad_enabled():
        return None
    result = torch.promote_types(X.dtype, getattr(torch, dtype))
    return FROZEN(X, weights.tensor, b, weights.packing, activation, result)


def gradient_route(library: Library, gradient_call: FrozenGradientCall) -> Route | str:
    call, held = gradient_call
    if declined := _why_not(call, held) or routes.why_not(call.x_dtype):
        return declined
    dtype = library.dtype(call.dtype)

    def run(dZ: Array, weights: PackedTensors) -> Array:
        return BACKWARD(dZ, weights.tensor, weights.packing, dtype)

    return states.route(run, _REASON, _obstacle)


def rows_route(library: Library, call: RowsCall) -> Route | str:
    held = call.weights
    declined = states.why_not(held.device, ()) or routes.why_not(call.dtype)
    if declined := declined or packing.why_unreadable(held):
        return declined
    dtype = library.dtype(call.dtype)

    def run(weights: PackedTensors, indices: Array) -> Array:
        return ROWS(indices, weights.tensor, weights.packing, dtype)

    return states.route(run, _REASON, lambda weights, indices: _obstacle(indices))


def _why_not(call: LinearCall, held: Arrangement) -> str:
    declined = states.why_not(call.device, call.x_shape)
    return declined or routes.why_not(call.dtype, call.activation) or packing.why_unreadable(held)


def _obstacle(X: Array, *own: Any) -> str | None:
    return states.obstacle(X, may_map=True)


def _compute(X: Array, packed: Array, b: Array, *options: Any) -> Array:
    check_readable(X, b)
    return _multiply(X, packed, b, *options)


def _multiply(
    X: Array, packed: Array, b: Array, weights: str, activation: str | None, dtype: torch.dtype
) -> Array:
    b_dtype = b is not None and b.dtype
    return _product(X.shape, weights, X.dtype, b_dtype, activation, dtype)(X, packed, b)


def _compute_backward(dZ: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    check_readable(dZ)
    return _product(dZ.shape, weights, dZ.dtype, False, None, dtype, True)(dZ, packed, None)


@functools.lru_cache(maxsize=4096)
def _product(
    x_shape: Shape,
    weights: str,
    x_dtype: torch.dtype,
    b_dtype: Any,
    activation: str | None,
    dtype: torch.dtype,
    *options: bool,
) -> Callable[[Array, Array, Array], Array]:
    spec, length = planned(weights, x_dtype, b_dtype, activation, dtype, *options)
    empty = ACCESS.allocator((*x_shape[:-1], length), _name(dtype))
    multiply = ACCESS.adapt(_kernel.native.multiply_packed)

    def product(X: Array, packed: Array, b: Array) -> Array:
        Y = empty()
        multiply(spec, X, memory_of(packed), b, Y)
        return Y

    return product


@functools.lru_cache(maxsize=4096)
def planned(
    weights: str,
    x_dtype: torch.dtype,
    b_dtype: Any,
    activation: str | None,
    dtype: torch.dtype,
    is_transposed: bool = False,
) -> tuple[bytes, int]:
    """The kernel's spec, and the length of the result's rows."""
    held = Packing.parsed(weights)
    x, b, y = (_name(each, activation) for each in (x_dtype, b_dtype or dtype, dtype))
    spec = specs.spec(x, None, b, y, activation, packed_as=held.format)
    rounds = held.rounds_inputs and not is_transposed
    spec += specs.packed_options(held.parameters, rounds_inputs=rounds, is_transposed=is_transposed)
    return spec, held.n if is_transposed else held.m


def _name(dtype: torch.dtype, activation: str | None = None) -> str:
    name = str(dtype).removeprefix("torch.")
    if declined := routes.why_not(name, activation):
        raise TypeError(f"An operator on frozen weights cannot take this call: {declined}.")
    return name


def _compute_rows(indices: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    held, flat = Packing.parsed(weights), ACCESS.buffer(indices.reshape(-1).long())
    Y = packed.new_empty((*indices.shape, held.n), dtype=dtype)
    types, rows = bytes(specs.types(_name(dtype))), Y.view(-1, held.n)
    look_up = ACCESS.adapt(_kernel.native.look_up)
    look_up(held.code, memory_of(packed), held.m, held.n, flat, types, rows)
    return Y


def _fake(X: Array, packed: Array, b: Array, weights: str, activation: Any, dtype: Any) -> Array:
    return X.new_empty((*X.shape[:-1], Packing.parsed(weights).m), dtype=dtype)


def _fake_backward(dZ: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    return dZ.new_empty((*dZ.shape[:-1], Packing.parsed(weights).n), dtype=dtype)


def _fake_rows(indices: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    return packed.new_empty((*indices.shape, Packing.parsed(weights).n), dtype=dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    # The weights are not saved as a tensor: nothing changes them, and hooks would copy them.
    X, ctx.packed, b, ctx.weights, ctx.activation, _ = inputs
    ctx.x_dtype, ctx.b_shape = X.dtype, None if b is None else b.shape
    if ctx.activation is not None:
        ctx.save_for_backward(X, b)


def _backward(ctx: Any, dZ: Array, product: Callable[..., Array] | None = None) -> Any:
    wide = LIBRARY.dtype(dtypes.accumulator(LIBRARY.dtype_name(dZ)))
    if ctx.activation is not None:
        X, b = ctx.saved_tensors
        Z = FROZEN(X, ctx.packed, b, ctx.weights, None, wide)
        dZ = activations.pulled_back(ctx.activation, Z, dZ.to(Z.dtype))
    dX = db = None
    if ctx.needs_input_grad[0]:
        dX = (product or BACKWARD)(dZ, ctx.packed, ctx.weights, wide).to(ctx.x_dtype)
    if ctx.b_shape is not None and ctx.needs_input_grad[2]:
        db = dZ.sum_to_size(ctx.b_shape)
    return dX, None, db, None, None, None


def _eager_backward(ctx: Any, dY: Array) -> Any:
    if states.is_plain_backward(dY) and not states.needs_dispatcher():
        return _backward(ctx, dY.contiguous(), _compute_backward)
    is_unknown_to_operators = not states.is_compiling() and states.obstacle(dY, may_map=True)
    return _backward(ctx, dY, _expanding_backward if is_unknown_to_operators else None)


def _expanding_backward(dZ: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    """In torch's own functions, for a subclass, a mode or a transform that came after the call."""
    held = Packing.parsed(weights)
    total, step = 0, max(LIBRARY.expanded_at_once(packed.device) // held.n, 1)
    for start, part in zip(range(0, held.m, step), dZ.split(step, -1), strict=True):
        total = total + part.to(dtype) @ held.rows(packed, start, start + part.shape[-1], dtype)
    return total


def _setup_backward(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    dZ, ctx.packed, ctx.weights, _ = inputs
    ctx.dz_dtype = dZ.dtype


def _backward_of_backward(ctx: Any, dX: Array) -> Any:
    return FROZEN(dX, ctx.packed, None, ctx.weights, None, dX.dtype).to(ctx.dz_dtype), *[None] * 3


def _autocast(*arguments: Any) -> tuple[Any, ...]:
    """Only the result is narrowed: the kernel would widen X again."""
    return *arguments[:-1], autocast_dtype(arguments[-1])


FROZEN = define(
    "frozen_linear(Tensor X, Tensor packed, Tensor? b, str weights, str? activation, "
    "ScalarType dtype) -> Tensor",
    _compute,
    fake=_fake,
    vmap=vmap_as_rows("frozen_linear"),
    flops=product_flops,
    autograd=(_setup, _backward),
    autocast=_autocast,
)
BACKWARD = define(
    "frozen_linear_backward(Tensor dZ, Tensor packed, str weights, ScalarType dtype) -> Tensor",
    _compute_backward,
    fake=_fake_backward,
    vmap=vmap_as_rows("frozen_linear_backward"),
    flops=product_flops,
    autograd=(_setup_backward, _backward_of_backward),
)
ROWS = define(
    "frozen_rows(Tensor indices, Tensor packed, str weights, ScalarType dtype) -> Tensor",
    _compute_rows,
    fake=_fake_rows,
    vmap=vmap_as_rows("frozen_rows"),
)
_recorded = without_transforms(
    autograd_function("FrozenLinear", _multiply, _setup, _eager_backward)
)
