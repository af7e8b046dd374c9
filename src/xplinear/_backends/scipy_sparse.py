"""`scipy.sparse` operands beside NumPy ones: a sparse product, and a dense result."""

import math
from typing import Any

import numpy as np
from scipy import sparse

from .._core import calls, dtypes, views
from .._core.calls import LinearCall
from .._core.library import Library
from .._core.routes import Backend, Route
from .._core.runs import LinearRoute
from .._core.typing import OwnArray as Array
from .._core.typing import Shape
from .numpy import BACKEND as NUMPY
from .numpy.blas import epilogue
from .numpy.library import NumPyLibrary


class SparseLibrary(NumPyLibrary):
    accepts_numpy = True
    is_dense_in_memory = False

    def adopt(self, argument: str, value: Any) -> Array:
        if argument not in ("X", "W", "Y", "weight", "like"):
            raise TypeError(
                f"{argument} is a scipy.sparse array, but only the X and W of a linear map may be "
                f"sparse. Pass {argument}.toarray()."
            )
        return value

    def is_differentiable(self, array: Array) -> bool:
        return not sparse.issparse(array) and super().is_differentiable(array)

    def stamp(self, array: Array) -> tuple[Any, ...]:
        if not sparse.issparse(array):
            return super().stamp(array)
        return super().stamp(array.tocoo().data if array.format in ("lil", "dok") else array.data)

    def tied(self, base: Array, there: views.Change, back: views.Change) -> Array:
        if not sparse.issparse(base):
            return there(base)
        return views.tied(base, there, back, assign=_assign)

    def detached(self, array: Array) -> Array:
        return array.tocsr() if sparse.issparse(array) else array  # whose rows can be sliced

    def rows(self, matrix: Array, rows: slice | None) -> Array:
        return _dense(super().rows(matrix, rows))

    def copy(self, array: Array) -> Array:
        return np.array(_dense(array), order="C")

    def reshape(self, array: Array, shape: Shape) -> Array:
        if array.shape == shape:
            return array
        return (sparse.coo_array(array) if sparse.issparse(array) else array).reshape(shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        if order == tuple(range(len(order))):
            return array
        return array.T if order == (1, 0) else array.transpose(order)


def _assign(kind: type[Any], array: Array, values: Array) -> None:
    kind.__init__(array, values)  # assigning to its elements would make it dense


def _dense(array: Array) -> Array:
    return array.toarray() if sparse.issparse(array) else array


def _product(library: Library, call: LinearCall) -> LinearRoute:
    if call.batch_ndim:
        raise TypeError(
            "A scipy.sparse operand cannot have batch axes, indices that X, W and the output "
            "all have. Pass it with .toarray(), or loop over the batch."
        )
    wide = dtypes.accumulator(call.dtype)
    rows = math.prod(call.x_shape[:-1])
    finish = epilogue(library, call)

    def run(X: Array, W: Array, b: Any) -> Array:
        X = library.reshape(X, (rows, call.n))
        X = X.astype(wide, copy=False)
        W = library.reshape(W, (1, call.n)) if len(call.w_shape) == 1 else W
        W = W.astype(wide, copy=False)
        product = _dense(X @ (W.T if call.layout == "out_in" else W))
        Z = np.ascontiguousarray(product).reshape(call.shape)
        Y = Z if wide == call.dtype else np.empty(call.shape, call.dtype)
        with np.errstate(all="ignore"):
            finish(Z, b if call.b_shape is None else b.reshape(call.flat_bias_shape), Y)
        return Y

    return Route("sparse", run, "scipy.sparse multiplies without densifying an operand")


BACKEND = Backend(
    SparseLibrary("numpy", title="scipy.sparse"),
    # All but the products are on dense arrays.
    {**NUMPY.candidates, LinearCall: (_product,), calls.FrozenCall: ()},
)
