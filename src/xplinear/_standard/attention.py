"""The definition of attention and its gradients, with the scores held whole.

All operands have one rank, and leading axes that broadcast. `mask` includes causality and the
window.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from .._core.calls import AttentionCall, AttentionOperands
from .._core.typing import Array, Namespace, OptionalArray

# A library's product may add its terms one after another, with an error that grows as they do.
_RUN = 512
_MOST_KEYS_AT_ONCE = 4 * _RUN


class _Weights(NamedTuple):
    P: Array
    sinks_share: OptionalArray  # what the sink takes of each row; None without sinks
    tanh: OptionalArray  # the capped scores over the cap; None without one


def attention(
    xp: Namespace, operands: AttentionOperands, call: AttentionCall, *, in_runs: bool
) -> Array:
    """``softmax(cap(Q Kᵀ · scale) + bias) V``. `in_runs` needs a fixed number of keys."""
    P, V = _weights(xp, operands, call).P, operands.V
    if in_runs and V.shape[-2] > _MOST_KEYS_AT_ONCE:
        return _product_in_runs(xp, P, V)
    return xp.matmul(P, V)


def attention_gradients(
    xp: Namespace,
    operands: AttentionOperands,
    call: AttentionCall,
    dY: Array,
    wanted: Collection[str],
) -> dict[str, Array]:
    """The `wanted` gradients by name, before they are summed over the axes that broadcast."""
    (P, sinks_share, tanh), scale = _weights(xp, operands, call), call.scale
    gradients = {}
    if "V" in wanted:
        gradients["V"] = xp.matmul(xp.matrix_transpose(P), dY)
    if any(name != "V" for name in wanted):
        dP = xp.matmul(dY, xp.matrix_transpose(operands.V))
        expected = xp.sum(P * dP, axis=-1, keepdims=True)
        dS = P * (dP - expected)
        if "bias" in wanted:
            gradients["bias"] = dS
        if "sinks" in wanted and sinks_share is not None:
            gradients["sinks"] = -sinks_share * expected
        if tanh is not None:
            dS = dS * without_masked_junk(xp, 1 - tanh * tanh)
    if "Q" in wanted:
        gradients["Q"] = xp.matmul(dS, without_masked_junk(xp, operands.K)) * scale
    if "K" in wanted:
        gradients["K"] = xp.matmul(_transposed(xp, dS), without_masked_junk(xp, operands.Q) * scale)
    return gradients


def without_masked_junk(xp: Namespace, array: Array) -> Array:
    """A masked key or query may be NaN, and its zero gradient times that must stay zero."""
    return xp.where(xp.isfinite(array), array, xp.zeros_like(array))


def _transposed(xp: Namespace, array: Array) -> Array:
    """Unlike `matrix_transpose`, this works on the batches of torch's `is_grads_batched`."""
    last = array.ndim - 1
    return xp.permute_dims(array, (*range(last - 1), last, last - 1))


def _product_in_runs(xp: Namespace, P: Array, V: Array) -> Array:
    """``P @ V``, as products over runs of keys that are then added in pairs."""
    count = V.shape[-2] // _RUN
    whole = count * _RUN
    rest = xp.matmul(P[..., whole:], V[..., whole:, :]) if whole < V.shape[-2] else 0.0
    P = xp.moveaxis(xp.reshape(P[..., :whole], (*P.shape[:-1], count, _RUN)), -2, -3)
    terms = xp.matmul(P, xp.reshape(V[..., :whole, :], (*V.shape[:-2], count, _RUN, V.shape[-1])))
    while count > 1:
        if count % 2:
            rest = rest + terms[..., count - 1, :, :]
        count //= 2
        terms = terms[..., :count, :, :] + terms[..., count : 2 * count, :, :]
    return terms[..., 0, :, :] + rest


def _weights(xp: Namespace, operands: AttentionOperands, call: AttentionCall) -> _Weights:
    K, mask = operands.K, operands.mask
    if mask is not None:
        # Autograd multiplies a hidden key by its zero gradient, which a NaN would survive.
        K = xp.where(xp.any(mask, axis=-2)[..., None], K, xp.zeros_like(K))
    scores, tanh = xp.matmul(operands.Q * call.scale, xp.matrix_transpose(K)), None
    if call.softcap is not None:
        tanh = xp.tanh(scores / call.softcap)
        scores = tanh * call.softcap
    if operands.bias is not None:
        scores = scores + operands.bias
    if mask is not None:
        scores = xp.where(mask, scores, xp.full_like(scores, -math.inf))
    P, sinks_share = _softmax(xp, scores, operands.sinks)
    return _Weights(P, sinks_share, tanh)


def _softmax(xp: Namespace, scores: Array, sinks: OptionalArray) -> tuple[Array, OptionalArray]:
    # A row with nothing to attend has a peak of -inf and a total of 0, and gives zeros.
    peak = xp.max(scores, axis=-1, keepdims=True)
    if sinks is not None:
        peak = xp.where(sinks > peak, sinks, peak)
    shift = xp.where(peak == -math.inf, xp.zeros_like(peak), peak)
    weights, sunk = xp.exp(scores - shift), None if sinks is None else xp.exp(sinks - shift)
    total = xp.sum(weights, axis=-1, keepdims=True)
    total = total if sunk is None else total + sunk
    total = xp.where(total == 0, xp.ones_like(total), total)
    return weights / total, None if sunk is None else sunk / total
