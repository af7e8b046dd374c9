"""NumPy's routes through BLAS: one flattened product, and no second array of the result's size."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import _kernel
from ..._core import dtypes, thresholds
from ..._core.blocks import blocks
from ..._core.calls import LinearCall
from ..._core.library import Library
from ..._core.routes import Route, Shortcut
from ..._core.runs import LinearRoute
from ..._core.settings import PORTABLE
from ..._core.typing import OwnArray as Array
from ..._kernel import routes as kernel
from ..._kernel.access import Access
from ..._standard.activations import ACTIVATIONS

# Elements in a block of the epilogue: its dozen temporaries stay in the L2 cache.
_EPILOGUE_BLOCK = 1 << 14
# Elements in a block of X and Y that is multiplied in another dtype: enough rows for BLAS.
_PRODUCT_BLOCK = 1 << 20
# Multiplications in one call of `matmul`, whose integer loop is hundreds of times slower than BLAS.
_INTEGER_WORK, _BLAS_WORK = 1 << 24, 1 << 34
_LEAST_BLAS_ROWS = 512  # BLAS packs W anew for each call
# The largest whole numbers below which each float format is exact.
_EXACT_UP_TO = {"float32": 1 << 24, "float64": 1 << 53}
INTEGER_REASON = "integers are multiplied as floats where their magnitudes prove that exact"


def floating_route(library: Library, call: LinearCall) -> LinearRoute:
    wide = dtypes.accumulator(call.dtype)
    finish, empty = epilogue(library, call), Access().for_any_rows(call)

    def run(X: Array, W: Array, b: Any) -> Array:
        Y = empty(X)
        with np.errstate(all="ignore"):
            if wide == call.dtype and X.size * call.m <= thresholds.MOST_WORK_AT_ONCE:
                _at_once(call, X, W, Y)
                finish(Y, _bias_block(call, b, Y, (...,)), Y)
                return Y
            for index, Z in _products(call, X, W, Y, wide):
                finish(Z, _bias_block(call, b, Y, index), Y[index])
        return Y

    return Route("blas", run, shortcut=Shortcut(run))


def integer_route(library: Library, call: LinearCall) -> LinearRoute | str:
    if call.dtype not in dtypes.INTEGERS:
        return "the result is not an integer"
    empty = Access().for_any_rows(call)

    def in_floats(X: Array, W: Array, Y: Array) -> None:
        # No partial sum, in any order, can pass this bound.
        bound = call.n * _magnitude(X) * _magnitude(W)
        exact = next((name for name, most in _EXACT_UP_TO.items() if bound <= most), call.dtype)
        for index, Z in _products(call, X, W, Y, exact):
            if exact != call.dtype:
                Y[index] = Z

    def run(X: Array, W: Array, b: Any) -> Array:
        Y, work = empty(X), X.size * call.m
        # Beside a vector, bounding and converting the matrix takes longer than the product.
        has_vector = call.m == 1 or X.size == call.n
        if work <= (_INTEGER_WORK if has_vector else thresholds.MOST_WORK_AT_ONCE):
            _at_once(call, X, W, Y)
        else:
            in_floats(X, W, Y)
        if b is not None:
            Y += _bias_block(call, b, Y, (...,))
        return Y

    return Route("integer", run, INTEGER_REASON, shortcut=Shortcut(run))


def epilogue(library: Library, call: LinearCall) -> Callable[[Array, Any, Array], None]:
    """``finish(Z, b, Y)`` writes ``activation(Z + b)`` to Y. It may change Z, which may be Y."""
    wide = dtypes.accumulator(call.dtype)

    def in_kernel(Z: Array, b: Any, Y: Array) -> None:
        b = b.astype(wide) if call.b_dtype in dtypes.INTEGERS else b
        b_dtype = wide if call.b_dtype in dtypes.INTEGERS else call.b_dtype
        operation = _kernel.native.Operation(
            x=wide, b=b_dtype, y=call.dtype, activation=call.activation
        )
        operation.finish(Z, b, Y)

    def in_numpy(Z: Array, b: Any, Y: Array) -> None:
        if b is not None:
            np.add(Z, b, out=Z, dtype=wide, casting="unsafe")
        if call.activation == "relu":
            np.maximum(Z, 0, out=Z)
        elif call.activation is not None:
            for index in blocks(Z.shape, _EPILOGUE_BLOCK):
                Z[index] = ACTIVATIONS[call.activation].value(library.xp, Z[index])
        if wide != call.dtype:
            Y[...] = Z

    has_work = call.bias != "none" or call.activation is not None or wide != call.dtype
    usable = not (PORTABLE or kernel.why_not(call.dtype, call.activation))
    return in_kernel if usable and has_work else in_numpy


def _at_once(call: LinearCall, X: Array, W: Array, Y: Array) -> None:
    """``X Wᵀ`` into Y, in its dtype."""
    W = W.mT if W.ndim > 1 and call.layout == "out_in" else W
    np.matmul(X.astype(Y.dtype, copy=False), W.astype(Y.dtype, copy=False), out=Y)


def _products(
    call: LinearCall, X: Array, W: Array, Y: Array, dtype: str
) -> Iterator[tuple[Any, Array]]:
    """``X Wᵀ`` in `dtype`, as (index into Y, block). In Y's own dtype the block is part of Y."""
    W = W.astype(dtype, copy=False)
    W = W.mT if W.ndim > 1 and call.layout == "out_in" else W
    whole = dtype == call.dtype == call.x_dtype
    rows = _PRODUCT_BLOCK // max(call.n, call.m, 1)
    for leading in [()] if whole else blocks(X.shape[:-1], max(rows, 128)):
        index = (*leading, ...)
        block = X[index].astype(dtype, copy=False)
        out = Y[index]
        Z = out if dtype == call.dtype else np.empty(out.shape, dtype)
        if call.batch_ndim:
            _matmul(block, W[leading[:-1]], Z)
        else:
            count = math.prod(block.shape[:-1])
            _matmul(block.reshape(count, call.n), W, Z.reshape(count, *W.shape[1:]))
        yield index, Z


def _matmul(A: Array, B: Array, out: Array) -> None:
    """In pieces of well under a second, between which Python sees Ctrl-C."""
    is_integer, n = out.dtype.kind == "i", A.shape[-1]
    most = (_INTEGER_WORK if is_integer else _BLAS_WORK) // max(n, 1)
    if out.size <= most:
        np.matmul(A, B, out=out)
        return
    if B.ndim == 1:
        B, out = B[:, None], out[..., None]
    if not is_integer:
        most = max(most, _LEAST_BLAS_ROWS * out.shape[-1])
    for *batch, rows, columns in blocks(out.shape, max(most, 1)):
        np.matmul(A[*batch, rows], B[*batch, :, columns], out=out[*batch, rows, columns])


def _bias_block(call: LinearCall, b: Any, Y: Array, index: Any) -> Any:
    if call.b_shape is None:
        return b
    if call.bias == "residual":
        return np.broadcast_to(b, Y.shape)[index]
    return b.reshape(call.flat_bias_shape)


def _magnitude(array: Array) -> int:
    return max(int(array.max()), -int(array.min())) if array.size else 0
