"""CuPy: flatten, one `dot`, then one kernel for the bias and the activation.

CuPy computes on the current device wherever its operands are, so every method that computes
enters theirs. None of them synchronizes.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any

import cupy
import numpy as np

from .. import _dtypes
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array, Shape
from .blockwise import Blockwise
from .cupy_kernels import finish, kernel, launch
from .portable import Backend
from .weights import Compressed, Weights

# A block of float32 scores is 36 MiB. Each costs some twenty launches, so fewer are better.
_ATTENTION_BLOCK = 3072

_ndarray = cupy.ndarray


class CuPyBackend(Backend):
    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        if not isinstance(W, _ndarray):
            return None
        bias: Any = (b.shape, b.dtype, b.data.device_id) if isinstance(b, _ndarray) else type(b)
        return X.shape, X.dtype, X.data.device_id, W.shape, W.dtype, W.data.device_id, bias

    def on_device(self, device: Any) -> Any:
        return cupy.cuda.Device(device)  # None is the current one

    def dtype(self, name: str) -> Any:
        return np.dtype(name)  # "bfloat16" is known wherever an operand has it

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return "int64", "float64"

    def offered(self, dtype: str, device: Any) -> str:
        return dtype

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        with np.errstate(all="ignore"):
            host = np.asarray(array, dtype)
        with self.on_device(device):
            return cupy.array(host)

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        with self.on_device(device):
            return cupy.zeros(shape, dtype)

    def astype(self, array: Array, dtype: str) -> Array:
        if array.dtype == dtype:
            return array
        with array.device:
            # CuPy's bfloat16 converts to and from float; other casts of it may not compile.
            if "bfloat16" in (dtype, array.dtype.type.__name__):
                array = array.astype("float32", copy=False)
            return array.astype(dtype, copy=False)

    def copy(self, array: Array) -> Array:
        with array.device:
            return array.copy("C")

    def reshape(self, array: Array, shape: Shape) -> Array:
        with array.device:  # strided input is copied
            return array.reshape(shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        with array.device:
            return super().sum(array, axes)

    def route(self, call: LinearCall) -> Route:
        work = working_dtype(call)
        multiply, add_bias_and_activate = product(call, work), _epilogue(call, work)
        casts_x, casts_w = call.x_dtype != work, call.w_dtype != work
        casts_b, rounds = call.b_dtype not in (None, work), call.dtype != work
        device = call.device

        def run(X: Array, W: Array, b: Any) -> Array:
            with device:
                X = self.astype(X, work) if casts_x else X
                Y = multiply(X, self.astype(W, work) if casts_w else W)
                if add_bias_and_activate is not None:
                    add_bias_and_activate(Y, self.astype(b, work) if casts_b else b)
                return self.astype(Y, call.dtype) if rounds else Y

        reason = f"one {work} product serves all rows"
        if add_bias_and_activate is not None:
            reason += ", and one kernel finishes it in place"
        return Route("matmul" if call.batch_ndim else "dot", reason, run)

    def matmul(self, A: Array, B: Array) -> Array:
        # A batched `@` fails on bfloat16, and computes float16 in float32 in any case.
        dtypes = [self.dtype_name(A), self.dtype_name(B)]
        wide = _dtypes.accumulator(_dtypes.promote(dtypes, [], self.default_dtypes(A.device)))
        with A.device:
            return self.astype(A, wide) @ self.astype(B, wide)

    def activated(self, Z: Array, activation: str | None, dtype: str) -> Array:
        if activation is not None:
            with Z.device:
                Z = finish(kernel("finish", self.dtype_name(Z), activation), Z.copy("C"), None, 0.0)
        return self.astype(Z, dtype)

    def activation_gradient(self, Z: Array, dY: Array, activation: str) -> Array:
        pull_back = kernel("pull_back", self.dtype_name(Z), activation)
        with Z.device:
            dZ = cupy.empty(Z.shape, Z.dtype)
            return launch(pull_back, dZ, cupy.ascontiguousarray(Z), cupy.ascontiguousarray(dY))

    def to_half(self, W: Array, storage: str) -> Array:
        if storage == "float16":
            return self.astype(W, storage)
        # CuPy has bfloat16 only where ml_dtypes is installed, so keep the bits.
        with W.device:
            W = cupy.ascontiguousarray(self.astype(W, "float32"))
            return launch(kernel("to_bfloat16"), cupy.empty(W.shape, "uint16"), W)

    def from_half(self, values: Array) -> Array:
        if values.dtype != np.uint16:
            return values
        with values.device:
            W = cupy.empty(values.shape, "float32")
            return launch(kernel("from_bfloat16"), W, cupy.ascontiguousarray(values))

    def arrange(self, compressed: Compressed) -> Weights:
        return (_Int8Weights if compressed.storage == "int8" else Weights)(self, compressed)

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        if not call.dtype == weights.storage == "bfloat16":
            return super().frozen_route(call, weights)
        # The stored bits are the weights in the result's dtype, so nothing is expanded.
        route, W = self.route(call._replace(w_dtype=call.dtype)), weights.values.view(call.dtype)
        return route._replace(run=lambda X, weights, b: route.run(X, W, b))

    def attention(self, call: AttentionCall, *operands: Array) -> Array:
        with call.device:
            return Blockwise(self, call, _ATTENTION_BLOCK, *operands).attention()

    def attention_gradients(self, call: AttentionCall, *arguments: Any) -> tuple[Any, ...]:
        *operands, dY, wanted = arguments
        with call.device:
            return Blockwise(self, call, _ATTENTION_BLOCK, *operands).gradients(dY, wanted)


class _Int8Weights(Weights):
    def expanded(self) -> Array:
        with self.values.device:
            W = cupy.empty(self.shape, "float32")
            return launch(kernel("from_int8"), W, self.values, self.scales, self.shape[1])


def working_dtype(call: LinearCall) -> str:
    """The dtype of the product. Half precision stays so only where cuBLAS multiplies it."""
    # An operand of another dtype may not fit a half result's range, though the result does.
    uniform = call.x_dtype == call.w_dtype == (call.b_dtype or call.dtype) == call.dtype
    # For a result of one element, `dot` rounds each term to the operands' dtype.
    if uniform and not call.batch_ndim and math.prod(call.shape) != 1:
        return call.dtype
    return _dtypes.accumulator(call.dtype)


def bias_repeats(b_shape: Shape, shape: Shape) -> bool:
    """Whether b, broadcast to `shape` and flattened, is its own values over and over."""
    kept = list(b_shape)
    while kept and kept[0] == 1:
        del kept[0]
    return tuple(kept) == shape[len(shape) - len(kept) :]


def product(call: LinearCall, work: str) -> Callable[[Array, Array], Array]:
    """``X Wᵀ`` as a new C-contiguous array of the result's shape."""
    transposes, is_integer = call.layout == "out_in", work in _dtypes.INTEGERS
    if call.batch_ndim:
        return lambda X, W: X @ (W.swapaxes(-1, -2) if transposes else W)
    # Only a 2-D `dot` reads a transposed W in place, and keeps half precision operands so.
    shape, rows_shape, row_shape = call.shape, (call.rows, call.n), (1, call.n)
    flattens, is_vector = len(call.x_shape) != 2, len(call.w_shape) == 1

    def multiply(X: Array, W: Array) -> Array:
        X = X.reshape(rows_shape) if flattens else X
        W = W.reshape(row_shape) if is_vector else W
        if transposes and is_integer:
            # The integer `dot` copies a transposed operand, so let that be X.
            Y = cupy.ascontiguousarray(W.dot(X.T).T)
        else:
            Y = X.dot(W.T if transposes else W)
        return Y.reshape(shape) if flattens or is_vector else Y

    return multiply


def _epilogue(call: LinearCall, work: str) -> Callable[[Array, Any], Array] | None:
    """``Y = activation(Y + b)`` in place, or None where there is nothing to do."""
    if call.bias == "none" and call.activation is None:
        return None
    b_shape = call.flat_bias_shape
    if work not in _dtypes.REALS:  # integers and complex numbers take no activation
        if call.b_shape is None:
            return lambda Y, b: cupy.add(Y, call.number_type(b), out=Y)
        return lambda Y, b: cupy.add(Y, b.reshape(b_shape), out=Y)
    function = kernel("finish", work, call.activation)
    if call.b_shape is None:
        return lambda Y, b: finish(function, Y, None, 0.0 if b is None else float(b))
    if bias_repeats(b_shape, call.shape):
        return lambda Y, b: finish(function, Y, cupy.ascontiguousarray(b), 0.0)
    return lambda Y, b: finish(function, Y, cupy.broadcast_to(b, call.shape).copy("C"), 0.0)


BACKEND: Backend = CuPyBackend("cupy", cupy)
