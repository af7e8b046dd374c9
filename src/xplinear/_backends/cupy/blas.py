"""cuBLAS's products of half precision with float32 results, which CuPy's own functions lack.

They run on the tensor cores, and neither round nor overflow before the kernel that follows them.
Callers enter the operands' device first.
"""

from typing import Any, cast

import cupy
import numpy as np

from ..._core.typing import OwnArray as Array

MOST_LENGTH = 2**31 - 1

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # as in cudaDataType
_SUMS = {"float32": 68, "float64": 70}  # as in cublasComputeType_t
_FACTORS = {name: np.array([0, 1], name) for name in _SUMS}
_AS_IT_IS, _TRANSPOSED, _ANY_ALGORITHM = 0, 1, -1


def multiplies(dtype: str, device: Any) -> bool:
    """Whether this is a half precision that cuBLAS takes on `device`."""
    if dtype == "bfloat16":
        return int(cupy.cuda.Device(device).compute_capability) >= 80
    return dtype == "float16"


def readable(matrices: Array) -> Array:
    """The array itself if cuBLAS can read it, or else a copy."""
    is_readable = _layout(matrices) is not None and min(matrices.strides) >= 0
    return matrices if is_readable else matrices.copy("C")


def multiply(left: Array, right: Array, out: Array, *, adds: bool = False) -> Array:
    """``out = left @ right``, or ``+=``, for `readable` matrices or equal batches of them.

    Nothing is empty. `out` is float32 or float64, and the elements of its rows are neighbours.
    """
    cublas, sums = cupy.cuda.cublas, out.dtype.name
    zero = _FACTORS[sums].ctypes.data
    one = zero + out.itemsize
    # cuBLAS is column-major, so it computes the transpose: rightᵀ leftᵀ.
    (turn_a, *A), (turn_b, *B), (_, *C) = map(_described, (right, left, out))
    sizes = out.shape[-1], out.shape[-2], left.shape[-1]
    arguments = turn_a, turn_b, *sizes, one, *A, *B, one if adds else zero, *C, *out.shape[:-2]
    product = cublas.gemmEx if out.ndim == 2 else cublas.gemmStridedBatchedEx
    product(cupy.cuda.get_cublas_handle(), *arguments, _SUMS[sums], _ANY_ALGORITHM)
    return out


def _described(matrices: Array) -> tuple[int, ...]:
    turn, leading = cast("tuple[int, int]", _layout(matrices))
    batch = [stride // matrices.itemsize for stride in matrices.strides[:-2]]
    return turn, matrices.data.ptr, _TYPES[matrices.dtype.name], leading, *batch


def _layout(matrices: Array) -> tuple[int, int] | None:
    """How cuBLAS is to take them, and their leading dimension."""
    for turn, outer, inner in ((_AS_IT_IS, -2, -1), (_TRANSPOSED, -1, -2)):
        length = matrices.shape[inner]
        stride = matrices.strides[outer] // matrices.itemsize
        leading = stride if matrices.shape[outer] > 1 else length
        is_dense = length == 1 or matrices.strides[inner] == matrices.itemsize
        if is_dense and length <= leading <= MOST_LENGTH:
            return turn, leading
    return None
