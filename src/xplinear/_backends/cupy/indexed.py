"""CuPy's routes for rows that choose their weights. The host never reads the index."""

import functools
import math

import cupy

from ..._core import dtypes
from ..._core.indexed import IndexedCall
from ..._core.library import Library
from ..._core.routes import Find, Route
from ..._core.runs import IndexedRoute
from ..._core.typing import OwnArray as Array
from ..._standard import tiled
from ..._standard.indexed import with_index_rules
from . import kernels

# The fused kernel reads a matrix for each row; tiles move each expert's about six times.
MOST_FUSED_ROWS_AN_EXPERT = 6

_kernel = functools.partial(kernels.kernel, files=("kernels", "indexed"))
_RUNS = 64


def fused_route(library: Library, call: IndexedCall) -> IndexedRoute | str:
    plain, rows = call.product, call.rows
    if call.frozen is not None or 0 in (rows, plain.n, plain.m):
        return ""
    if rows > MOST_FUSED_ROWS_AN_EXPERT * call.experts:
        return f"cuBLAS is faster beyond {MOST_FUSED_ROWS_AN_EXPERT} rows an expert"
    if not plain.is_uniform or plain.dtype not in dtypes.REALS:
        return "the fused kernel needs real operands of one dtype"
    if plain.activation is not None and not kernels.has_activation(plain.activation):
        return f"there is no CUDA kernel for {plain.activation}"
    function = _kernel("multiply_chosen", plain.dtype, plain.activation)

    def run(X: Array, W: Array, index: Array, b: Array) -> Array:
        with plain.device:
            X, index, repeats = flat_operands(call, X, index)
            sizes = call.experts, rows, repeats, plain.n, plain.m
            b = None if b is None else cupy.ascontiguousarray(b)
            W = W if plain.layout == "out_in" else W.swapaxes(1, 2)
            strides = [stride // W.itemsize for stride in W.strides]
            # Lanes read neighbours.
            split = kernels.WARP if abs(strides[2]) <= abs(strides[1]) else 4
            warps = rows * -(-plain.m * split // kernels.WARP)
            Y = cupy.empty(plain.shape, plain.dtype)
            kernels.run(function, warps * kernels.WARP, Y, X, W, index, b, *sizes, *strides, split)
            return Y

    return Route("fused", run, "one kernel reads the chosen weights and finishes the result")


def flat_operands(call: IndexedCall, X: Array, index: Array) -> tuple[Array, Array, int]:
    """Both contiguous, and how many consecutive indices each row of X serves."""
    # Top-k routing repeats each row of X, which then needs no copy.
    is_top_k = X.shape[:-1] == (*call.leading[:-1], 1)
    X = X if is_top_k else cupy.broadcast_to(X, (*call.leading, X.shape[-1]))
    index = cupy.ascontiguousarray(cupy.broadcast_to(index, call.leading), "int64")
    return cupy.ascontiguousarray(X), index, call.rows // math.prod(X.shape[:-1])


def tiled_route(library: Library, call: IndexedCall, find: Find) -> IndexedRoute | str:
    if not tiled.is_possible(library, call):
        return ""
    sort = functools.partial(_sort, call.experts + 1)
    route = with_index_rules(library, call, tiled.product(library, call, find, sort))
    return route._replace(name="tiled", reason="the rows are sorted by expert on the device")


def _sort(distinct: int, keys: Array) -> tuple[Array, Array]:
    """CuPy's own sort waits for the device."""
    keys = cupy.ascontiguousarray(keys)
    order, places = cupy.empty_like(keys), cupy.empty_like(keys)
    counts = cupy.empty(distinct * _RUNS, "int64")
    kernels.launch(_kernel("count_keys"), counts, keys, keys.size, _RUNS)
    kernels.launch(_kernel("place_keys"), counts, order, places, keys, keys.size, _RUNS)
    return order, places
