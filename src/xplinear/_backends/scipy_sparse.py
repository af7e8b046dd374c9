"""`scipy.sparse` operands beside NumPy ones: a sparse product, and a dense result."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from .. import _dtypes
from .._calls import LinearCall, Route
from .._typing import Array, Shape
from .numpy import BACKEND as NUMPY
from .numpy import NumPyBackend
from .numpy_blas import epilogue
from .portable import Backend
from .weights import Compressed, Weights


class SparseBackend(NumPyBackend):
    accepts_numpy = True

    def adopt(self, argument: str, value: Any) -> Array:
        if argument not in ("X", "W", "Y", "weight", "like"):
            raise TypeError(
                f"{argument} is a scipy.sparse array, but only the X and W of a linear map may be "
                f"sparse. Pass {argument}.toarray()."
            )
        return value

    def is_differentiable(self, array: Array) -> bool:
        return not sparse.issparse(array) and super().is_differentiable(array)

    def detached(self, array: Array) -> Array:
        return array.toarray() if sparse.issparse(array) else array

    def copy(self, array: Array) -> Array:
        return np.array(self.detached(array), order="C")

    def reshape(self, array: Array, shape: Shape) -> Array:
        if array.shape == shape:
            return array
        return (sparse.coo_array(array) if sparse.issparse(array) else array).reshape(shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        if order == tuple(range(len(order))):
            return array
        return array.T if order == (1, 0) else array.transpose(order)

    def route(self, call: LinearCall) -> Route:
        if call.batch_ndim:
            raise TypeError(
                "A scipy.sparse operand cannot have batch axes, indices that X, W and the output "
                "all have. Pass it with .toarray(), or loop over the batch."
            )
        wide = _dtypes.accumulator(call.dtype)
        rows = math.prod(call.x_shape[:-1])
        finish = epilogue(NUMPY, call)

        def run(X: Array, W: Array, b: Any) -> Array:
            X = self.reshape(X, (rows, call.n)).astype(wide, copy=False)
            W = self.reshape(W, (1, call.n)) if len(call.w_shape) == 1 else W
            W = W.astype(wide, copy=False)
            product = self.detached(X @ (W.T if call.layout == "out_in" else W))
            Z = np.ascontiguousarray(product).reshape(call.shape)
            Y = Z if wide == call.dtype else np.empty(call.shape, call.dtype)
            with np.errstate(all="ignore"):
                finish(Z, b if call.b_shape is None else b.reshape(call.flat_bias_shape), Y)
            return Y

        return Route("sparse", "scipy.sparse multiplies without densifying an operand", run)

    def arrange(self, compressed: Compressed) -> Weights:
        return NUMPY.arrange(compressed)

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        return Backend.frozen_route(self, call, weights)


BACKEND: Backend = SparseBackend("numpy", np, "scipy.sparse")
