"""How attention's operands reach the kernels that are built on `scores.cu`."""

from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.typing import OwnArray as Array

_LEADING_AXES = 3
_TYPES = ("float32", "float16", "bfloat16", "float64")  # as `read_any` numbers them
_KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")


def why_not(call: AttentionCall) -> str:
    if 0 in (call.keys, *call.shape):
        return "there is nothing to compute"
    if len(call.leading) > _LEADING_AXES:
        return f"the fused kernels take {_LEADING_AXES} leading axes"
    return call.beyond(_KEYWORDS)


def guard(operands: AttentionOperands) -> str | None:
    # Only a Dask task, which has split the heads, has sinks along two axes.
    is_spread = operands.sinks is not None and any(n > 1 for n in operands.sinks.shape[:-3])
    return "the fused kernels take one axis of sinks" if is_spread else None


def leading_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The lengths of the two batch axes and the heads."""
    return ((1,) * _LEADING_AXES + shape[:-2])[-_LEADING_AXES:]


def shared_heads(K: Array, V: Array) -> int:
    return max(leading_axes(K.shape)[-1], leading_axes(V.shape)[-1])


def with_strides(*arrays: Array) -> list[Array | int]:
    """The arguments of `OPERAND` for each."""
    return [item for array in arrays for item in (array, *_strides(array))]


def type_code(library: Library, array: Array) -> int:
    return 0 if array is None else _TYPES.index(library.dtype_name(array))


def of_sinks(library: Library, sinks: Array) -> tuple[Array, int, int]:
    return sinks, _strides(sinks)[-3], type_code(library, sinks)


def _strides(array: Array) -> list[int]:
    """Along the leading axes, rows and columns; 0 where the array broadcasts."""
    pairs = () if array is None else zip(array.shape, array.strides, strict=True)
    own = [0 if length == 1 else stride for length, stride in pairs]
    return ([0] * (_LEADING_AXES + 2) + own)[-_LEADING_AXES - 2 :]
