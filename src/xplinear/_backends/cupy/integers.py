"""CuPy's integer product, in pieces that its kernel can take."""

import cupy

from ..._core.typing import OwnArray as Array

# A launch has at most 65,535 blocks of 128 rows, and the kernel indexes a matrix with 32 bits.
MOST_ROWS = 65535 * 128
MOST_ELEMENTS = 2**31 - 1


def matmul(A: Array, B: Array) -> Array:
    """``A @ B`` as a new C-contiguous array, for matrices with equal batch axes."""
    rows, n, m = A.shape[-2], A.shape[-1], B.shape[-1]
    width = max(min(m, MOST_ELEMENTS // max(n, 1)), 1)
    height = max(min(MOST_ROWS, MOST_ELEMENTS // max(n, width)), 1)
    if rows <= height and m <= width:
        return A @ B
    Y = cupy.empty((*A.shape[:-1], m), A.dtype)
    for left in range(0, m, width):
        columns = cupy.ascontiguousarray(B[..., left : left + width])
        for top in range(0, rows, height):
            piece = Y[..., top : top + height, left : left + width]
            cupy.matmul(A[..., top : top + height, :], columns, out=piece)
    return Y
