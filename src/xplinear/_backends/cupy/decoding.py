"""Attention for a decoder's few queries, through the two kernels of `decoding.cu`."""

import functools
import math
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import AttentionRoute
from ..._core.typing import OwnArray as Array
from . import kernels, scores

# Beyond this, cuBLAS's products should win.
_MOST_QUERIES = 16
_KEYS = 128  # in a split, and so the threads of a block
_ROWS = 8  # queries that one block serves
_MOST_BLOCKS = 2**31 - 1
_REASON = "two kernels read the keys and values in place, split across the GPU"


def route(library: Library, call: AttentionCall) -> AttentionRoute | str:
    seen = call.keys_seen_by(slice(0, call.queries))
    splits, rows = -((seen.start - seen.stop) // _KEYS), math.prod(call.shape[:-1])
    if call.queries > _MOST_QUERIES or rows * splits > _MOST_BLOCKS:
        return "the fused kernels serve a few queries"
    if declined := scores.why_not(call) if splits else "there is nothing to compute":
        return declined
    outers, inners, heads = scores.leading_axes(call.shape)
    wide = dtypes.accumulator(call.dtype)

    def floating(array: Array) -> Array:
        is_integer = library.dtype_name(array) in dtypes.INTEGERS
        return library.astype(array, wide) if is_integer else array

    def run(operands: AttentionOperands) -> Array:
        Q, K, V = map(floating, operands[:3])
        mask, bias, sinks = operands[3:]
        attend, join = _kernels(call.dtype, library.dtype_name(K), library.dtype_name(V))
        shared = scores.shared_heads(K, V)
        group = heads // shared
        blocks = outers * inners * shared * splits * -(-group * call.queries // _ROWS)
        arrays = scores.with_strides(Q, K, V, mask, bias)
        types = scores.type_code(library, Q), scores.type_code(library, bias)
        lengths = inners, shared, group, call.queries, call.depth, call.value_depth
        keys = seen.start, seen.stop, splits, *call.window
        with library.computing(call.device):
            parts = cupy.empty((rows, splits, call.value_depth + 2), wide)
            Y = cupy.empty(call.shape, library.dtype(call.dtype))
            scoring = call.scale, call.softcap or 0.0
            arguments = parts, *arrays, *types, *lengths, *keys, *scoring
            attend((blocks,), (_KEYS,), arguments)
            of_sinks = *scores.of_sinks(library, sinks), heads
            join((rows,), (_KEYS,), (Y, parts, *of_sinks, call.queries, call.value_depth, splits))
        return Y

    return Route("kernel", run, _REASON, scores.guard)


@functools.cache
def _kernels(dtype: str, key_dtype: str, value_dtype: str) -> tuple[Any, Any]:
    macros = {"KEY": key_dtype, "VALUE": value_dtype, "KEYS": _KEYS, "ROWS": _ROWS}
    kernel = functools.partial(kernels.kernel, dtype=dtype, files=("scores", "decoding"), **macros)
    return kernel("attend_to_split"), kernel("join_splits")
