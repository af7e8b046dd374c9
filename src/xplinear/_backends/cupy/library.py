"""CuPy's primitives.

CuPy computes on the current device wherever its operands are, so every method that computes
enters theirs. None of them synchronizes.
"""

from collections.abc import Hashable
from typing import Any

import cupy
import numpy as np

from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from ..numpy.library import NumPyLike
from . import blas, narrowing

_ndarray = cupy.ndarray


class CuPyLibrary(NumPyLike):
    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        if not isinstance(W, _ndarray):
            return None
        bias: Any = (b.shape, b.dtype, b.data.device_id) if isinstance(b, _ndarray) else type(b)
        return X.shape, X.dtype, X.data.device_id, W.shape, W.dtype, W.data.device_id, bias

    def is_at_hand(self, array: Array) -> bool:
        return False  # reading an element would wait for the device

    def computing(self, device: Any) -> Any:
        return cupy.cuda.Device(device)  # None is the current one

    def expanded_at_once(self, device: Any) -> int:
        return 1 << 22  # each run costs launches

    def narrowed(self, dZ: Array, dtype: str) -> tuple[Array, Array]:
        if not (dZ.size and blas.multiplies(dtype, dZ.device)):
            return dZ, None
        with dZ.device:
            return narrowing.narrowed(dZ) if dtype == "float16" else (self.astype(dZ, dtype), None)

    def to_numpy(self, array: Array) -> Array:
        return array.get()

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        with np.errstate(all="ignore"):
            host = np.asarray(array, dtype)
        with self.computing(device):
            return cupy.array(host)

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        with self.computing(device):
            return cupy.zeros(shape, dtype)

    def arange(self, stop: int, device: Any) -> Array:
        with self.computing(device):
            return cupy.arange(stop)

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

    def fill_rows(self, matrix: Array, start: int, block: Array) -> Array:
        with matrix.device:
            return super().fill_rows(matrix, start, block)

    def reshape(self, array: Array, shape: Shape) -> Array:
        with array.device:  # strided input is copied
            return array.reshape(shape)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        with array.device:
            return super().sum(array, axes)
