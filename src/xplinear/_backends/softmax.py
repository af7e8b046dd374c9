"""The definition of attention and its gradients, with the scores held whole."""

import math
from typing import TYPE_CHECKING, Any

from .. import _dtypes
from .._calls import AttentionCall
from .._typing import Array, Shape

if TYPE_CHECKING:
    from .portable import Backend


def attention(backend: "Backend", call: AttentionCall, *operands: Array) -> Array:
    Q, K, V, mask, bias = _widened(backend, call, *operands)
    if _is_empty(call):
        return backend.zeros(call.shape, call.dtype, call.device)
    Y = _probabilities(backend, call, Q, K, mask, bias) @ V
    return backend.astype(backend.reshape(Y, call.shape), call.dtype)


def gradients(backend: "Backend", call: AttentionCall, *arguments: Any) -> tuple[Any, ...]:
    *operands, dY, wanted = arguments
    xp, transposed = backend.xp, backend.transposed
    Q, K, V, mask, bias = _widened(backend, call, *operands)
    dY = backend.astype(split_heads(backend, call, dY), _dtypes.accumulator(call.dtype))
    sums: list[Any] = [None] * 4
    if not _is_empty(call):
        P = _probabilities(backend, call, Q, K, mask, bias)
        if wanted[2]:
            sums[2] = transposed(P) @ dY
        if wanted[0] or wanted[1] or wanted[3]:
            dP = dY @ transposed(V)
            dS = sums[3] = P * (dP - xp.sum(P * dP, axis=-1, keepdims=True))
        if wanted[0]:
            sums[0] = (dS @ without_masked_junk(xp, K)) * call.scale
        if wanted[1]:
            sums[1] = (transposed(dS) @ without_masked_junk(xp, Q)) * call.scale

    def fitted(total: Array, split: Array, operand: Array) -> Array:
        dtype = backend.dtype_name(operand)
        if total is None:
            return backend.zeros(backend.shape(operand), dtype, call.device)
        total = backend.sum_to(total, backend.shape(split))
        return backend.astype(backend.reshape(total, backend.shape(operand)), dtype)

    parts = zip(wanted, sums, (Q, K, V, bias), (*operands[:3], operands[4]), strict=True)
    return tuple(fitted(*part) if is_wanted else None for is_wanted, *part in parts)


def without_masked_junk(xp: Any, array: Array) -> Array:
    """A masked key or query may be NaN, and its zero gradient times that must stay zero."""
    return xp.where(xp.isfinite(array), array, xp.zeros_like(array))


def split_shape(call: AttentionCall, shape: Shape) -> Shape:
    """`shape` with its heads split into (shared heads, group), so that grouping broadcasts."""
    if call.group == 1 or len(shape) < 3:
        return shape
    heads = shape[-3]
    group = call.group if heads == call.leading[-1] else 1
    return (*shape[:-3], heads // group, group, *shape[-2:])


def split_heads(backend: "Backend", call: AttentionCall, array: Array) -> Array:
    if array is None or call.group == 1:
        return array
    return backend.reshape(array, split_shape(call, backend.shape(array)))


def causal_mask(backend: "Backend", call: AttentionCall) -> Array:
    """(L, S), True where a query sees a key."""
    queries, keys = (backend.arange(count, call.device) for count in (call.queries, call.keys))
    return keys[None, :] <= queries[:, None] + call.diagonal


def _is_empty(call: AttentionCall) -> bool:
    return call.keys == 0 or math.prod(call.shape) == 0


def _widened(backend: "Backend", call: AttentionCall, *operands: Array) -> list[Any]:
    wide = _dtypes.accumulator(call.dtype)
    Q, K, V, mask, bias = (split_heads(backend, call, operand) for operand in operands)
    Q, K, V = (backend.astype(array, wide) for array in (Q, K, V))
    return [Q, K, V, mask, None if bias is None else backend.astype(bias, wide)]


def _probabilities(
    backend: "Backend", call: AttentionCall, Q: Array, K: Array, mask: Array, bias: Array
) -> Array:
    xp = backend.xp
    may_hide_keys = mask is not None
    if call.diagonal is not None and call.diagonal < call.keys - 1:
        mask = causal_mask(backend, call) if mask is None else mask & causal_mask(backend, call)
        may_hide_keys = may_hide_keys or call.queries + call.diagonal < call.keys
    if may_hide_keys:
        # Autograd multiplies a hidden key by its zero gradient, which a NaN would survive.
        seen = mask if mask.ndim == 1 else xp.any(mask, axis=-2)
        K = xp.where(seen[..., None], K, xp.zeros_like(K))
    scores = (Q * call.scale) @ backend.transposed(K)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = xp.where(mask, scores, xp.full_like(scores, -math.inf))
    # A row with nothing to attend has a peak of -inf and a total of 0.
    peak = xp.max(scores, axis=-1, keepdims=True)
    weights = xp.exp(scores - xp.where(peak == -math.inf, xp.zeros_like(peak), peak))
    total = xp.sum(weights, axis=-1, keepdims=True)
    # Made so, pydata sparse stores the 1 over a fill value of 0, which `@` needs of the result.
    one = backend.astype(backend.arange(2, call.device)[1:], backend.dtype_name(total))
    return weights * (one / xp.where(total == 0, xp.ones_like(total), total))
