"""NumPy: the compiled kernel where it wins, BLAS elsewhere."""

import functools
from typing import Any

import numpy as np

from .. import _dtypes, _kernel
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array, Shape
from . import numpy_blas, numpy_kernel
from .blockwise import Blockwise
from .packed import PackedWeights, is_packable
from .portable import Backend
from .weights import Compressed, Weights

# A 512 x 512 block of float32 scores is 1 MiB, about one core's L2 cache.
_ATTENTION_BLOCK = 512
# NumPy adds rows one after another; beyond this many, float32 loses too much.
_MOST_TERMS_IN_FLOAT32 = 128


@functools.cache
def _dtype_name(dtype: "np.dtype[Any]") -> str:
    # `dtype.name` costs 2 µs, and calls longdouble float128 or float96.
    if dtype.char in "gG" and dtype.itemsize > (8 if dtype.char == "g" else 16):
        return f"{dtype.type.__name__} ({dtype.name})"
    return dtype.name


class NumPyBackend(Backend):
    def adopt(self, argument: str, value: Any) -> Array:
        if type(value) is not np.ndarray:
            if isinstance(value, np.ma.MaskedArray):
                raise TypeError(
                    f"{argument} is a masked array, and the product would ignore its mask. Say "
                    f"what masked entries count as: {argument}.filled(0) or .filled(np.nan)."
                )
            value = np.asarray(value)
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))

    def device(self, array: Array) -> None:
        return None

    def dtype_name(self, array: Array) -> str:
        return _dtype_name(array.dtype)

    def dtype(self, name: str) -> Any:
        return np.dtype(name)  # "bfloat16" is known wherever an operand has it

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return _dtype_name(np.dtype(int)), "float64"

    def offered(self, dtype: str, device: Any) -> str:
        return dtype

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        return self.astype(array, dtype)

    def astype(self, array: Array, dtype: str) -> Array:
        array = np.asarray(array)  # reductions and 0-D arithmetic give scalars
        if _dtype_name(array.dtype) == dtype:
            return array
        with np.errstate(all="ignore"):
            return array.astype(dtype)

    def copy(self, array: Array) -> Array:
        return np.array(self.adopt("array", array), order="C")

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array.transpose(order)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        wide = _dtypes.accumulator(self.dtype_name(array))
        terms = 1
        for axis in axes:
            terms *= array.shape[axis]
        total = np.add.reduce(array, axes, wide if terms <= _MOST_TERMS_IN_FLOAT32 else "float64")
        return np.asarray(total)

    def route(self, call: LinearCall) -> Route:
        if call.dtype in _dtypes.INTEGERS:
            return numpy_blas.integer_route(self, call)
        obstacle = _kernel.obstacle(call)
        if obstacle is None:
            return numpy_kernel.route(call)
        return numpy_blas.route(self, call, obstacle)

    def matmul(self, A: Array, B: Array) -> Array:
        dtypes = self.dtype_name(A), self.dtype_name(B)
        if _kernel.ISA is not None and dtypes[0] in _dtypes.REALS and dtypes[1] in _dtypes.REALS:
            return numpy_kernel.matmul(A, B, *dtypes)
        wide = _dtypes.accumulator(_dtypes.promote(list(dtypes), [], ("int64", "float64")))
        return self.astype(A, wide) @ self.astype(B, wide)

    def activated(self, Z: Array, activation: str | None, dtype: str) -> Array:
        if _kernel.ISA is None or activation is None:
            return super().activated(Z, activation, dtype)
        return numpy_kernel.activated(Z, self.dtype_name(Z), activation, dtype)

    def activation_gradient(self, Z: Array, dY: Array, activation: str) -> Array:
        if _kernel.ISA is None:
            return super().activation_gradient(Z, dY, activation)
        return numpy_kernel.activation_gradient(Z, dY, self.dtype_name(Z), activation)

    def to_half(self, W: Array, storage: str) -> Array:
        if storage == "float16":
            return self.astype(W, storage)
        # NumPy has no bfloat16 of its own, so keep the upper 16 bits, rounded to nearest even.
        W = self.astype(W, "float32")
        bits = W.view(np.uint32)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        return np.where(np.isnan(W), np.uint32(0x7FC0), rounded).astype(np.uint16)

    def from_half(self, values: Array) -> Array:
        if values.dtype != np.uint16:
            return values
        return (values.astype(np.uint32) << 16).view(np.float32)

    def arrange(self, compressed: Compressed) -> Weights:
        if not is_packable(self, compressed):
            return super().arrange(compressed)
        return PackedWeights(self, compressed, lambda memory, like: memory.view(like.dtype))

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        if isinstance(weights, PackedWeights) and call.dtype in _dtypes.REALS:
            return numpy_kernel.packed_route(call, weights)
        return super().frozen_route(call, weights)

    def attention(self, call: AttentionCall, *operands: Array) -> Array:
        if _kernel.takes_attention(call):
            return numpy_kernel.attention(self, call, *operands)
        with np.errstate(all="ignore"):
            return Blockwise(self, call, _ATTENTION_BLOCK, *operands).attention()

    def attention_gradients(self, call: AttentionCall, *arguments: Any) -> tuple[Any, ...]:
        *operands, dY, wanted = arguments
        with np.errstate(all="ignore"):
            return Blockwise(self, call, _ATTENTION_BLOCK, *operands).gradients(dY, wanted)


BACKEND = NumPyBackend("numpy", np)
