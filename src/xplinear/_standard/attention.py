"""The definition of attention and its gradients, with the scores held whole.

All operands have one rank, and leading axes that broadcast. `mask` includes causality.
"""

import math
from collections.abc import Collection

from .._core.calls import AttentionOperands
from .._core.typing import Array, Namespace


def attention(xp: Namespace, operands: AttentionOperands, scale: float) -> Array:
    """``softmax(Q Kᵀ · scale + bias) V``."""
    return xp.matmul(_probabilities(xp, operands, scale), operands.V)


def attention_gradients(
    xp: Namespace, operands: AttentionOperands, scale: float, dY: Array, wanted: Collection[str]
) -> dict[str, Array]:
    """The `wanted` gradients by name, before they are summed over the axes that broadcast."""
    P = _probabilities(xp, operands, scale)
    gradients = {}
    if "V" in wanted:
        gradients["V"] = xp.matmul(xp.matrix_transpose(P), dY)
    if any(name != "V" for name in wanted):
        dP = xp.matmul(dY, xp.matrix_transpose(operands.V))
        dS = P * (dP - xp.sum(P * dP, axis=-1, keepdims=True))
    if "Q" in wanted:
        gradients["Q"] = xp.matmul(dS, without_masked_junk(xp, operands.K)) * scale
    if "K" in wanted:
        gradients["K"] = xp.matmul(
            xp.matrix_transpose(dS), without_masked_junk(xp, operands.Q) * scale
        )
    if "bias" in wanted:
        gradients["bias"] = dS
    return gradients


def without_masked_junk(xp: Namespace, array: Array) -> Array:
    """A masked key or query may be NaN, and its zero gradient times that must stay zero."""
    return xp.where(xp.isfinite(array), array, xp.zeros_like(array))


def _probabilities(xp: Namespace, operands: AttentionOperands, scale: float) -> Array:
    K, mask = operands.K, operands.mask
    if mask is not None:
        # Autograd multiplies a hidden key by its zero gradient, which a NaN would survive.
        K = xp.where(xp.any(mask, axis=-2)[..., None], K, xp.zeros_like(K))
    scores = xp.matmul(operands.Q * scale, xp.matrix_transpose(K))
    if operands.bias is not None:
        scores = scores + operands.bias
    if mask is not None:
        scores = xp.where(mask, scores, xp.full_like(scores, -math.inf))
    return _softmax(xp, scores)


def _softmax(xp: Namespace, scores: Array) -> Array:
    # A row with nothing to attend has a peak of -inf and a total of 0, and gives zeros.
    peak = xp.max(scores, axis=-1, keepdims=True)
    weights = xp.exp(scores - xp.where(peak == -math.inf, xp.zeros_like(peak), peak))
    total = xp.sum(weights, axis=-1, keepdims=True)
    return weights / xp.where(total == 0, xp.ones_like(total), total)
