"""MLX: the definitions, with an integer product and sums whose error does not grow with length."""

import math
from collections.abc import Hashable
from typing import Any

import mlx.core as mx
import numpy as np

from .._core import dtypes, views
from .._core.library import Library
from .._core.routes import Backend
from .._core.typing import OwnArray as Array
from .._core.typing import Shape

# Terms of an integer product that are held at a time, unless the result itself has more.
_MOST_TERMS = 1 << 22
# MLX's CPU code adds terms one after another; beyond this many, float32 loses too much.
_MOST_TERMS_IN_A_RUN = 64


class _Namespace:
    bool = mx.bool_

    def __getattr__(self, name: str) -> Any:
        return getattr(mx, name)

    def matmul(self, A: Array, B: Array) -> Array:
        if mx.issubdtype(A.dtype, mx.inexact):
            return A @ B
        if B.ndim == 1:
            return self.matmul(A, B[:, None])[..., 0]
        if A.ndim == 1:
            return self.matmul(A[None, :], B)[..., 0, :]
        return _integer_product(A, B)

    def sum(
        self, array: Array, axis: Any = None, keepdims: Any = False, dtype: Any = None
    ) -> Array:
        array = array if dtype is None else array.astype(dtype)
        axes = range(array.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        for each in axes:
            while array.shape[each] > _MOST_TERMS_IN_A_RUN:
                array = _sums_of_runs(array, each)
            array = mx.sum(array, axis=each, keepdims=True)
        return array if keepdims else mx.squeeze(array, tuple(axes))


def _integer_product(A: Array, B: Array) -> Array:
    """MLX multiplies only floating matrices, which would not be exact."""
    batch = mx.broadcast_shapes(A.shape[:-2], B.shape[:-2])
    Y = mx.zeros((*batch, A.shape[-2], B.shape[-1]), A.dtype)
    step = max(_MOST_TERMS // max(Y.size, 1), 1)
    for start in range(0, A.shape[-1] if Y.size else 0, step):
        run = slice(start, start + step)
        Y = Y + mx.sum(A[..., :, run, None] * B[..., None, run, :], axis=-2)
    return Y


def _sums_of_runs(array: Array, axis: int) -> Array:
    array = mx.moveaxis(array, axis, -1)
    runs = math.ceil(array.shape[-1] / _MOST_TERMS_IN_A_RUN)
    padding = [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % _MOST_TERMS_IN_A_RUN)]
    split = mx.pad(array, padding).reshape(*array.shape[:-1], runs, _MOST_TERMS_IN_A_RUN)
    return mx.moveaxis(mx.sum(split, axis=-1), -1, axis)


def _recast(array: Array, subclass: type) -> Array:
    view: Array = mx.array.__new__(subclass)
    mx.array.__init__(view, array)
    return view


class MlxLibrary(Library):
    """Its arrays lie in memory that all devices share, so they have no device."""

    is_lazy = True
    pickles_float64 = False

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).rpartition(".")[2]

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        own: Any = super().signature(X, W, b)
        return own and (*own, mx.default_device().type)  # which decides on float64

    def pinned(self, array: Array) -> Array:
        return mx.reshape(array, array.shape)  # writing to an array never changes another

    def tied(self, base: Array, there: views.Change, back: views.Change) -> Array:
        return views.tied(base, there, back, _recast)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return "int32", "float32"

    def supported_dtype(self, dtype: str, device: Any) -> str:
        if dtype == "float64" and mx.default_device().type != mx.cpu:
            return "float32"
        return "complex64" if dtype == "complex128" else dtype

    def to_numpy(self, array: Array) -> Array:
        return np.asarray(array)

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        with np.errstate(all="ignore"):
            host = np.array(array, "float32" if dtype in dtypes.HALVES else dtype, order="C")
        return mx.array(host, dtype=self.dtype(dtype))

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        return mx.zeros(shape, self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        return mx.stop_gradient(array)

    def copy(self, array: Array) -> Array:
        return mx.contiguous(self.detached(array))  # writing to an array never changes another


BACKEND = Backend(MlxLibrary("mlx", _Namespace()), {})
