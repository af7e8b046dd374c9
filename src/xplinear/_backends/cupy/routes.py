"""CuPy's routes: flatten, one `dot`, then one kernel for the bias and the activation."""

import math
import operator
from collections.abc import Callable
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import ActivationCall, LinearCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import ActivationRoute, LinearRoute
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from ..._standard.routes import activation_route as activation_definition
from . import blas, integers
from .kernels import finish, has_activation, kernel, launch


def linear_route(library: Library, call: LinearCall) -> LinearRoute:
    """CuPy's own `dot` would sum halves in half precision, and round before the bias."""
    given, wide = operand_dtype(call), dtypes.accumulator(call.dtype)
    multiply = _product(call) if given == wide else _widening_product(call)
    epilogue = _epilogue(library, call)

    def run(X: Array, W: Array, b: Any) -> Array:
        with call.device:
            return epilogue(multiply(library.astype(X, given), library.astype(W, given)), b)

    reason = f"one {given} product serves all rows"
    if call.bias != "none" or call.activation is not None:
        reason += ", and one kernel finishes it"
    return Route("matmul" if call.batch_ndim else "dot", run, reason)


def activation_route(library: Library, call: ActivationCall) -> ActivationRoute | str:
    if not has_activation(call.activation):
        return f"there is no CUDA kernel for {call.activation}"
    function = kernel("pull_back" if call.is_gradient else "finish", call.z_dtype, call.activation)

    def run(Z: Array, dY: Array) -> Array:
        with Z.device:
            if dY is None:
                return library.astype(finish(function, Z.copy("C"), None, 0.0), call.dtype)
            dZ = cupy.empty(Z.shape, Z.dtype)
            return launch(function, dZ, cupy.ascontiguousarray(Z), cupy.ascontiguousarray(dY))

    return Route("fused", run)


def operand_dtype(call: LinearCall) -> str:
    """Half precision stays so in a step towards a half-precision result, if cuBLAS takes it.

    Tensor cores truncate their sums, which the bound on a float32 result would not allow.
    """
    wide = dtypes.accumulator(call.dtype)
    is_uniform = wide == "float32" and call.x_dtype == call.w_dtype == (
        call.b_dtype or call.x_dtype
    )
    fits = all(0 < length <= blas.MOST_LENGTH for length in (call.rows or 0, call.n, call.m))
    is_half = is_uniform and fits and blas.multiplies(call.x_dtype, call.device)
    return call.x_dtype if is_half else wide


def bias_repeats(b_shape: Shape, shape: Shape) -> bool:
    """Whether b, broadcast to `shape` and flattened, is its own values over and over."""
    kept = list(b_shape)
    while kept and kept[0] == 1:
        del kept[0]
    return tuple(kept) == shape[len(shape) - len(kept) :]


def _product(call: LinearCall) -> Callable[[Array, Array], Array]:
    """``X Wᵀ`` as a new C-contiguous array of the result's shape."""
    transposes, is_integer = call.layout == "out_in", call.dtype in dtypes.INTEGERS
    if call.batch_ndim:
        matmul = integers.matmul if is_integer else operator.matmul
        return lambda X, W: matmul(X, W.swapaxes(-1, -2) if transposes else W)
    # Only a 2-D `dot` reads a transposed W in place.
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
    batch = [math.prod(call.w_shape[:-2])] if call.batch_ndim else []

    def multiply(X: Array, W: Array) -> Array:
        X = X.reshape(*batch, -1, call.n)
        W = W.reshape(*batch, *(call.w_shape[-2:] if W.ndim > 1 else (1, call.n)))
        W = W.swapaxes(-1, -2) if call.layout == "out_in" else W
        Z = cupy.empty((*X.shape[:-1], call.m), "float32")
        return blas.multiply(blas.readable(X), blas.readable(W), Z).reshape(call.shape)

    return multiply


def _epilogue(library: Library, call: LinearCall) -> Callable[[Array, Any], Array]:
    """``activation(Z + b)`` in the result's dtype, for a wide Z that it may change."""
    wide = dtypes.accumulator(call.dtype)
    if call.activation is not None and not has_activation(call.activation):
        add_bias = _epilogue(library, call._replace(activation=None, dtype=wide))
        last = activation_definition(
            library, ActivationCall(call.activation, wide, call.dtype, None)
        )
        return lambda Z, b: last.run(add_bias(Z, b), None)
    if call.bias == "none" and call.activation is None and wide == call.dtype:
        return lambda Z, b: Z
    b_shape = call.flat_bias_shape
    if wide not in dtypes.REALS:  # integers and complex numbers take no activation
        if call.b_shape is None:
            return lambda Z, b: cupy.add(Z, call.number_type(b), out=Z)
        return lambda Z, b: cupy.add(Z, library.reshape(library.astype(b, wide), b_shape), out=Z)
    # A bias of another dtype may not fit a half result's range, though the result does.
    rounds = call.dtype != wide and call.b_dtype in (None, call.dtype)
    work, repeats = call.dtype if rounds else wide, bias_repeats(b_shape, call.shape)
    function = kernel("finish_rounded" if rounds else "finish", work, call.activation)

    def run(Z: Array, b: Any) -> Array:
        if call.b_shape is None:
            b, number = None, 0.0 if b is None else float(b)
        else:
            b, number = library.astype(b, work), 0.0
            b = cupy.ascontiguousarray(b if repeats else cupy.broadcast_to(b, call.shape))
        if not rounds:
            return library.astype(finish(function, Z, b, number), call.dtype)
        Y = cupy.empty(call.shape, library.dtype(work))
        return launch(function, Y, Z, None, b, number, 1 if b is None else b.size)

    return run
