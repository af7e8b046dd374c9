"""CuPy's routes: flatten, one `dot`, then one kernel for the bias and the activation."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import ActivationCall, ActivationGradientCall, LinearCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import ActivationGradientRoute, ActivationRoute, LinearRoute
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from ..._standard.routes import activation_route as activation_definition
from . import blas, integers
from .kernels import finish, has_activation, kernel, launch

# Up to 14.2, a batched `@` takes half precision to float32 and back.
BATCHES_HALVES = tuple(map(int, cupy.__version__.split(".")[:2])) >= (14, 3)


def linear_route(library: Library, call: LinearCall) -> LinearRoute:
    work = working_dtype(call)
    given = operand_dtype(call)
    multiply = product(call, work) if given == work else _widening_product(call)
    add_bias_and_activate = _epilogue(library, call, work)
    casts_x, casts_w = call.x_dtype != given, call.w_dtype != given
    casts_b, rounds = call.b_dtype not in (None, work), call.dtype != work
    device = call.device

    def run(X: Array, W: Array, b: Any) -> Array:
        with device:
            X = library.astype(X, given) if casts_x else X
            Y = multiply(X, library.astype(W, given) if casts_w else W)
            if add_bias_and_activate is not None:
                add_bias_and_activate(Y, library.astype(b, work) if casts_b else b)
            return library.astype(Y, call.dtype) if rounds else Y

    reason = f"one {given} product serves all rows"
    if add_bias_and_activate is not None:
        reason += ", and one kernel finishes it in place"
    return Route("matmul" if call.batch_ndim else "dot", run, reason)


def activation_route(library: Library, call: ActivationCall) -> ActivationRoute | str:
    if not has_activation(call.activation):
        return f"there is no CUDA kernel for {call.activation}"
    function = kernel("finish", call.z_dtype, call.activation)

    def run(Z: Array) -> Array:
        with Z.device:
            return library.astype(finish(function, Z.copy("C"), None, 0.0), call.dtype)

    return Route("fused", run)


def activation_gradient_route(
    library: Library, call: ActivationGradientCall
) -> ActivationGradientRoute | str:
    if not has_activation(call.activation):
        return f"there is no CUDA kernel for {call.activation}"
    pull_back = kernel("pull_back", call.dtype, call.activation)

    def run(Z: Array, dY: Array) -> Array:
        with Z.device:
            dZ = cupy.empty(Z.shape, Z.dtype)
            return launch(pull_back, dZ, cupy.ascontiguousarray(Z), cupy.ascontiguousarray(dY))

    return Route("fused", run)


def working_dtype(call: LinearCall) -> str:
    """The dtype of the product. Half precision stays so only where cuBLAS multiplies it."""
    # An operand of another dtype may not fit a half result's range, though the result does.
    uniform = call.x_dtype == call.w_dtype == (call.b_dtype or call.dtype) == call.dtype
    # For a result of one element, `dot` rounds each term to the operands' dtype.
    if uniform and (BATCHES_HALVES if call.batch_ndim else math.prod(call.shape) != 1):
        return call.dtype
    return dtypes.accumulator(call.dtype)


def operand_dtype(call: LinearCall) -> str:
    """That of the product, unless it is a float32 step towards a half-precision result.

    Tensor cores truncate their sums, which the bound on a float32 result would not allow.
    """
    is_step = call.dtype == "float32" and call.x_dtype == call.w_dtype == (
        call.b_dtype or call.x_dtype
    )
    lengths = call.rows or 0, call.n, call.m
    fits = not call.batch_ndim and all(0 < length <= blas.MOST_LENGTH for length in lengths)
    is_half = is_step and fits and blas.multiplies(call.x_dtype, call.device)
    return call.x_dtype if is_half else working_dtype(call)


def bias_repeats(b_shape: Shape, shape: Shape) -> bool:
    """Whether b, broadcast to `shape` and flattened, is its own values over and over."""
    kept = list(b_shape)
    while kept and kept[0] == 1:
        del kept[0]
    return tuple(kept) == shape[len(shape) - len(kept) :]


def product(call: LinearCall, work: str) -> Callable[[Array, Array], Array]:
    """``X Wᵀ`` as a new C-contiguous array of the result's shape."""
    transposes, is_integer = call.layout == "out_in", work in dtypes.INTEGERS
    if call.batch_ndim:
        matmul = integers.matmul if is_integer else operator.matmul
        return lambda X, W: matmul(X, W.swapaxes(-1, -2) if transposes else W)
    # Only a 2-D `dot` reads a transposed W in place, and keeps half precision operands so.
    shape, rows_shape, row_shape = call.shape, (call.rows, call.n), (1, call.n)
    flattens, is_vector = len(call.x_shape) != 2, len(call.w_shape) == 1

    def multiply(X: Array, W: Array) -> Array:
        X = X.reshape(rows_shape) if flattens else X
        W = W.reshape(row_shape) if is_vector else W
        if not is_integer:
            Y = X.dot(W.T if transposes else W)
        elif transposes:
            # The integer product copies a transposed operand, so let that be X.
            Y = cupy.ascontiguousarray(integers.matmul(W, X.T).T)
        else:
            Y = integers.matmul(X, W)
        return Y.reshape(shape) if flattens or is_vector else Y

    return multiply


def _widening_product(call: LinearCall) -> Callable[[Array, Array], Array]:
    def multiply(X: Array, W: Array) -> Array:
        W = W.reshape(-1, 1) if W.ndim == 1 else W.T if call.layout == "out_in" else W
        Z = cupy.empty((call.rows, call.m), "float32")
        X = blas.readable(X.reshape(call.rows, call.n))
        return blas.multiply(X, blas.readable(W), Z).reshape(call.shape)

    return multiply


def _epilogue(
    library: Library, call: LinearCall, work: str
) -> Callable[[Array, Any], Array] | None:
    """``Y = activation(Y + b)`` in place, or None where there is nothing to do."""
    if call.bias == "none" and call.activation is None:
        return None
    if call.activation is not None and not has_activation(call.activation):
        add_bias = _epilogue(library, call._replace(activation=None), work) or (lambda Y, b: Y)
        activate = activation_definition(library, ActivationCall(call.activation, work, work, None))
        return lambda Y, b: cupy.copyto(Y, activate.run(add_bias(Y, b)))
    b_shape = call.flat_bias_shape
    if work not in dtypes.REALS:  # integers and complex numbers take no activation
        if call.b_shape is None:
            return lambda Y, b: cupy.add(Y, call.number_type(b), out=Y)
        return lambda Y, b: cupy.add(Y, b.reshape(b_shape), out=Y)
    function = kernel("finish", work, call.activation)
    if call.b_shape is None:
        return lambda Y, b: finish(function, Y, None, 0.0 if b is None else float(b))
    if bias_repeats(b_shape, call.shape):
        return lambda Y, b: finish(function, Y, cupy.ascontiguousarray(b), 0.0)
    return lambda Y, b: finish(function, Y, cupy.broadcast_to(b, call.shape).copy("C"), 0.0)
