"""Attention for a decoder's few queries, through the two kernels of `decoding.cu`."""

import functools
import math
from pathlib import Path
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array
from .kernels import ELEMENTS

# Beyond this, cuBLAS's products should win.
_MOST_QUERIES = 16
_KEYS = 128  # in a split, and so the threads of a block
_ROWS = 8  # queries that one block serves
_MOST_BLOCKS = 2**31 - 1
_LEADING_AXES = 3
_TYPES = ("float32", "float16", "bfloat16", "float64")  # as `read_any` numbers them
_KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_REASON = "two kernels read the keys and values in place, split across the GPU"
_TEXT = Path(__file__).with_suffix(".cu").read_text("ascii")


def route(library: Library, call: AttentionCall) -> Route | str:
    seen = call.keys_seen_by(slice(0, call.queries))
    splits, rows = -((seen.start - seen.stop) // _KEYS), math.prod(call.shape[:-1])
    if call.queries > _MOST_QUERIES or rows * splits > _MOST_BLOCKS:
        return "the fused kernels serve a few queries"
    if 0 in (splits, *call.shape):
        return "there is nothing to compute"
    if len(call.leading) > _LEADING_AXES:
        return f"the fused kernels take {_LEADING_AXES} leading axes"
    outers, inners, heads = (1,) * (_LEADING_AXES - len(call.leading)) + call.leading
    wide = dtypes.accumulator(call.dtype)

    def floating(array: Array) -> Array:
        is_integer = library.dtype_name(array) in dtypes.INTEGERS
        return library.astype(array, wide) if is_integer else array

    def code(array: Array) -> int:
        return 0 if array is None else _TYPES.index(library.dtype_name(array))

    def run(operands: AttentionOperands) -> Array:
        Q, K, V = map(floating, operands[:3])
        mask, bias, sinks = operands[3:]
        attend, join = _kernels(call.dtype, library.dtype_name(K), library.dtype_name(V))
        shared = max(array.shape[-3] if array.ndim > 2 else 1 for array in (K, V))
        group = heads // shared
        blocks = outers * inners * shared * splits * -(-group * call.queries // _ROWS)
        arrays = [item for array in (Q, K, V, mask, bias) for item in (array, *_strides(array))]
        lengths = inners, shared, group, call.queries, call.depth, call.value_depth
        keys = seen.start, seen.stop, splits, *call.band
        with library.computing(call.device):
            parts = cupy.empty((rows, splits, call.value_depth + 2), wide)
            Y = cupy.empty(call.shape, library.dtype(call.dtype))
            scoring = call.scale, call.softcap or 0.0
            arguments = parts, *arrays, code(Q), code(bias), *lengths, *keys, *scoring
            attend((blocks,), (_KEYS,), arguments)
            of_sinks = sinks, _strides(sinks)[-3], code(sinks), heads
            join((rows,), (_KEYS,), (Y, parts, *of_sinks, call.queries, call.value_depth, splits))
        return Y

    def obstacle(operands: AttentionOperands) -> str | None:
        # Only a Dask task, which has split the heads, has sinks along two axes.
        is_spread = operands.sinks is not None and math.prod(operands.sinks.shape[:-3]) > 1
        return "the fused kernels take one axis of sinks" if is_spread else None

    return call.beyond(_KEYWORDS) or Route("kernel", run, _REASON, obstacle)


def _strides(array: Array) -> list[int]:
    """Along the leading axes, rows and columns; 0 where the array broadcasts."""
    pairs = () if array is None else zip(array.shape, array.strides, strict=True)
    own = [0 if length == 1 else stride for length, stride in pairs]
    return ([0] * (_LEADING_AXES + 2) + own)[-_LEADING_AXES - 2 :]


@functools.cache
def _kernels(dtype: str, key_dtype: str, value_dtype: str) -> tuple[Any, Any]:
    macros = {
        "ELEMENT": dtype,
        "KEY": key_dtype,
        "VALUE": value_dtype,
        "KEYS": _KEYS,
        "ROWS": _ROWS,
    }
    source = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    source += ELEMENTS + _TEXT
    return cupy.RawKernel(source, "attend_to_split"), cupy.RawKernel(source, "join_splits")
