"""The operators on packed weights: a frozen layer's product, its gradient, and its rows.

The weights are an argument, not a constant, so one compiled graph serves all layers of a shape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._C import _DisableFuncTorch, _DisableTorchDispatch

from .... import _kernel
from ...._core import dtypes
from ...._core.calls import FrozenCall, RowsCall
from ...._core.library import Library
from ...._core.routes import Route
from ...._core.runs import FrozenRoute, RowsRoute
from ...._core.typing import OwnArray as Array
from ...._kernel import routes
from ...._kernel.packed import why_unreadable
from .. import states
from ..access import ACCESS
from ..library import LIBRARY
from ..weights import PackedTensors, Packing, memory_of
from . import activations
from .registration import autocast_dtype, define, may_continue, product_flops
from .routes import joined

_REALS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_SERVED = ("gradient", "autocast", "profiler", "vmap", "compiler")


def route(library: Library, frozen_call: FrozenCall) -> FrozenRoute | str:
    call, held = frozen_call
    declined = states.why_not(call.device, call.x_shape)
    if declined := declined or routes.why_not(call.dtype, call.activation) or why_unreadable(held):
        return declined
    name, activate = call.activation, activations.activation(call.activation)
    dtype, wide = library.dtype(call.dtype), library.dtype(dtypes.accumulator(call.dtype))
    casts_x, casts_b = call.x_dtype in dtypes.INTEGERS, call.b_dtype in dtypes.INTEGERS

    def through_operator(X: Array, weights: PackedTensors, b: Array) -> Array:
        operands = X.to(wide) if casts_x else X, weights.tensor, b.to(wide) if casts_b else b
        if frozen_call.is_gradient:
            return _frozen_backward(*operands, weights.packing, None, dtype)
        result = autocast_dtype(dtype) if torch.is_autocast_enabled("cpu") else dtype
        if name is None or not states.needs_gradient(X, b):
            return _frozen(*operands, weights.packing, name, result)
        return activate(_frozen(*operands, weights.packing, None, wide)).to(result)

    return _joined(routes.frozen, frozen_call, through_operator, lambda X, weights, b: (X, b))


def compiled_layer(
    X: Any, weights: PackedTensors, b: Array, activation: str | None, dtype: str
) -> Array:
    """The usual call under torch.compile, with little for it to trace and to guard."""
    if X is None or states.traced_guard(X, b) or not X.is_cpu or X.dtype not in _REALS:
        return None
    if X.shape[-1:] != weights.row_shape or (activation and states.needs_gradient(X, b)):
        return None
    result = torch.promote_types(X.dtype, getattr(torch, dtype))
    return FROZEN(X, weights.tensor, b, weights.packing, activation, result)


def rows_route(library: Library, call: RowsCall) -> RowsRoute | str:
    declined = states.why_not(call.weights.device, ()) or routes.why_not(call.dtype)
    if declined := declined or why_unreadable(call.weights):
        return declined

    def through_operator(weights: PackedTensors, indices: Array) -> Array:
        return ROWS(indices, weights.tensor, weights.packing, library.dtype(call.dtype))

    return _joined(routes.rows, call, through_operator, lambda weights, indices: (indices,))


def _joined(candidate: Any, call: Any, operator: Callable[..., Array], tensors: Any) -> Route:
    bare = None if states.is_compiling() else candidate(ACCESS, LIBRARY, call)
    return joined(bare, operator, _SERVED, tensors)


def operation_of(
    X: Array, b: Array, weights: str, activation: str | None, dtype: Any, is_transposed: bool
) -> Any:
    types = {"x": _name(X.dtype), "b": None if b is None else _name(b.dtype)}
    options = Packing.parsed(weights).options | {"activation": activation, "in_out": is_transposed}
    return _kernel.native.Operation(y=_name(dtype, activation), **types, **options)


def _name(dtype: torch.dtype, activation: str | None = None) -> str:
    name = str(dtype).removeprefix("torch.")
    if declined := routes.why_not(name, activation):
        raise TypeError(f"An operator on frozen weights cannot take this call: {declined}.")
    return name


def _plan(is_turned: bool, X: Array, packed: Array, b: Array, weights: str, *options: Any) -> Any:
    activation, dtype = options
    operation = operation_of(X, b, weights, activation, dtype, is_turned)
    empty = ACCESS.allocator(_shape(is_turned, X, weights), _name(dtype))
    multiply = ACCESS.adapt(operation.multiply)

    def run(X: Array, packed: Array, b: Array) -> Array:
        Y = empty()
        multiply(X, memory_of(packed), b, Y)
        return Y

    return run


def _plan_rows(indices: Array, packed: Array, weights: str, dtype: torch.dtype) -> Any:
    held = Packing.parsed(weights)
    look_up = ACCESS.adapt(_kernel.native.Operation(y=_name(dtype), **held.options).look_up)

    def run(indices: Array, packed: Array) -> Array:
        Y, flat = _fake_rows(indices, packed, weights, dtype), indices.reshape(-1).long()
        rows = Y.view(-1, held.n)
        look_up(memory_of(packed), held.m, held.n, ACCESS.buffer(flat), rows)
        return Y

    return run


def _shape(is_turned: bool, X: Array, weights: str) -> tuple[Any, ...]:
    held = Packing.parsed(weights)
    return *X.shape[:-1], held.n if is_turned else held.m


def _fake_rows(indices: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    return packed.new_empty((*indices.shape, Packing.parsed(weights).n), dtype=dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    # The weights are not saved as a tensor: nothing changes them, and hooks would copy them.
    X, ctx.packed, b, ctx.weights, *_ = inputs
    ctx.x_dtype, ctx.b_shape = X.dtype, None if b is None else b.shape


def _backward(is_turned: bool, ctx: Any, dZ: Array) -> Any:
    wide, dX = torch.promote_types(dZ.dtype, torch.float32), None
    if ctx.needs_input_grad[0] and (is_turned or may_continue(ctx, _SERVED, dZ)):
        product = FROZEN if is_turned else _frozen_backward
        dX = product(dZ.contiguous(), ctx.packed, None, ctx.weights, None, wide).to(ctx.x_dtype)
    elif ctx.needs_input_grad[0]:
        dX = _expanding_backward(dZ, ctx.packed, ctx.weights, wide).to(ctx.x_dtype)
    db = dZ.sum_to_size(ctx.b_shape) if ctx.needs_input_grad[2] else None
    return dX, None, db, None, None, None


def _expanding_backward(dZ: Array, packed: Array, weights: str, dtype: torch.dtype) -> Array:
    """In torch's own functions, for a subclass, a mode or a transform that came after the call."""
    held = Packing.parsed(weights)
    total, step = 0, max(LIBRARY.expanded_at_once(packed.device) // held.n, 1)
    for start, part in zip(range(0, held.m, step), dZ.split(step, -1), strict=True):
        with torch._C.DisableTorchFunction(), _DisableTorchDispatch(), _DisableFuncTorch():
            indices = torch.arange(start, min(start + step, held.m), device="cpu")
            rows = ROWS(indices, packed, weights, dtype)
        total = total + part.to(dtype) @ rows
    return total


def _define_product(name: str, is_turned: bool, **rules: Any) -> tuple[Any, Callable[..., Any]]:
    """The product with the weights and that with their transpose are each other's gradient."""
    return define(
        f"{name}(Tensor X, Tensor packed, Tensor? b, str weights, str? activation, "
        "ScalarType dtype) -> Tensor",
        partial(_plan, is_turned),
        fake=lambda X, *rest: X.new_empty(_shape(is_turned, X, rest[2]), dtype=rest[-1]),
        takes_rows=True,
        flops=product_flops,
        autograd=(_setup, lambda *given: _backward(is_turned, *given)),  # Dynamo refuses a partial
        **rules,
    )


# Only the result is narrowed: the kernel would widen X again.
FROZEN, _frozen = _define_product(
    "frozen_linear", False, autocast=lambda *given: (*given[:-1], autocast_dtype(given[-1]))
)
BACKWARD, _frozen_backward = _define_product("frozen_linear_backward", True)
ROWS, _ = define(
    "frozen_rows(Tensor indices, Tensor packed, str weights, ScalarType dtype) -> Tensor",
    _plan_rows,
    fake=_fake_rows,
    takes_rows=True,
)
