"""Hand NumPy arrays to the compiled kernel, which reads any strides in place."""

from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _dtypes, _kernel
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array
from .packed import PackedWeights
from .softmax import split_heads

if TYPE_CHECKING:
    from .portable import Backend


def route(call: LinearCall) -> Route:
    multiply, empty = _kernel.native.multiply, np.empty
    spec, shape, dtype = _kernel.product_spec(call), call.shape, np.dtype(call.dtype)

    def run(X: Array, W: Array, b: Any) -> Array:
        Y = empty(shape, dtype)
        multiply(spec, X, W, b, Y)
        return Y

    return _with_floating_operands(call, Route("kernel", _kernel.reason(), run))


def packed_route(call: LinearCall, weights: PackedWeights) -> Route:
    multiply, empty = _kernel.native.multiply_packed, np.empty
    call = call._replace(w_dtype="float32")
    spec = _kernel.product_spec(call, weights.kernel_dtype)
    shape, dtype = call.shape, np.dtype(call.dtype)

    def run(X: Array, weights: PackedWeights, b: Any) -> Array:
        Y = empty(shape, dtype)
        multiply(spec, X, weights.values, weights.scales, b, Y)
        return Y

    return _with_floating_operands(call, Route("kernel", _kernel.reason(), run))


def matmul(A: Array, B: Array, a_dtype: str, b_dtype: str) -> Array:
    """``A @ B`` in float32 or wider, for matrices of one rank whose batch axes broadcast."""
    dtype = "float64" if "float64" in (a_dtype, b_dtype) else "float32"
    batch = [b if a == 1 else a for a, b in zip(A.shape[:-2], B.shape[:-2], strict=True)]
    Y = np.empty((*batch, A.shape[-2], B.shape[-1]), dtype)
    spec = _kernel.spec(a_dtype, b_dtype, None, dtype, None, "in_out", len(batch))
    _kernel.native.multiply(spec, A, B, None, Y)
    return Y


def activated(Z: Array, z_dtype: str, activation: str, dtype: str) -> Array:
    Y = np.empty(Z.shape, dtype)
    _kernel.native.finish(_kernel.spec(z_dtype, None, None, dtype, activation), Z, None, Y)
    return Y


def activation_gradient(Z: Array, dY: Array, dtype: str, activation: str) -> Array:
    dZ = np.empty(Z.shape, dtype)
    _kernel.native.pull_back(_kernel.spec(dtype, None, dtype, dtype, activation), Z, dY, dZ)
    return dZ


def attention(backend: "Backend", call: AttentionCall, *operands: Array) -> Array:
    Y = np.empty(call.shape, call.dtype)
    arrays = [*operands, Y]
    if call.group > 1:
        arrays = [split_heads(backend, call, array) for array in arrays]
    dtypes = [call.dtype if array is None else backend.dtype_name(array) for array in arrays]
    for position in range(3):
        if dtypes[position] in _dtypes.INTEGERS:
            dtypes[position] = _dtypes.accumulator(call.dtype)
            arrays[position] = arrays[position].astype(dtypes[position])
    types = [_kernel.TYPES[dtype] for dtype in dtypes]
    diagonal = call.keys if call.diagonal is None else call.diagonal
    _kernel.native.attend(bytes(types), *arrays, call.scale, diagonal)
    return Y


def _with_floating_operands(call: LinearCall, route: Route) -> Route:
    """The kernel reads floating arrays only: cast integer operands first."""
    casts = [dtype in _dtypes.INTEGERS for dtype in (call.x_dtype, call.w_dtype, call.b_dtype)]
    if not any(casts):
        return route
    wide = _dtypes.accumulator(call.dtype)

    def run(*operands: Any) -> Array:
        pairs = zip(operands, casts, strict=True)
        return route.run(*(operand.astype(wide) if cast else operand for operand, cast in pairs))

    return route._replace(run=run)
