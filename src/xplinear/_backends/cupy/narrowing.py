"""Rounding float32 gradients to float16 whatever their size, by the kernels of `narrowing.cu`."""

import functools

import cupy

from ..._core.typing import OwnArray as Array
from . import kernels

_kernel = functools.partial(kernels.kernel, dtype="float16", files=("kernels", "narrowing"))
_PER_THREAD = 16


def narrowed(values: Array) -> tuple[Array, Array]:
    """`values`, which are not empty, as float16; and the 0-D power of two that restores them."""
    values, threads = cupy.ascontiguousarray(values), kernels.THREADS
    blocks = min(-(-values.size // (threads * _PER_THREAD)), threads)
    peaks, factor = cupy.empty(blocks, "float32"), cupy.empty((), "float32")
    kernels.run(_kernel("find_peaks"), blocks * threads, peaks, values, values.size)
    halves, arguments = cupy.empty(values.shape, "float16"), (factor, values, peaks, blocks)
    return kernels.launch(_kernel("narrow"), halves, *arguments, per_thread=_PER_THREAD), factor
