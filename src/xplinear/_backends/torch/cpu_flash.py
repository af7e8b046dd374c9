"""torch's fused CPU attention, for the eager calls on which it is right and needs no scores.

Its own operator is called, because that takes a mask beside causality and returns the log-sum-exp.
"""

import math

import numpy as np
import torch
from torch.nn.attention import SDPBackend

from ..._core import dtypes
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.typing import OwnArray as Array
from ..._standard.routes import as_scores, window_mask
from . import attention, states
from .library import LIBRARY

_flash, _choose_kernel = torch._scaled_dot_product_flash_attention_for_cpu, torch._fused_sdp_choice

_KEYWORDS = ("mask", "bias", "causal", "scale", "grouped")
# A mask that must be built may have this many entries, or this many for each of Q's.
_MOST_MASK_ENTRIES = 1 << 20
_MASK_ENTRIES_PER_QUERY_ENTRY = 4


def attempt(library: Library, call: AttentionCall, operands: AttentionOperands) -> Array | None:
    """The result, with torch's own backward pass; None where another route must give it."""
    Q, K, V, mask, bias = operands.Q, operands.K, operands.V, operands.mask, operands.bias
    causal = attention.is_causal(library, call)
    is_shifted = causal and call.diagonal != 0
    if not (_suits(library, call, operands) and _mask_is_small(call, operands, is_shifted)):
        return None
    if is_shifted:
        mask, causal = window_mask(library, call, mask), False
    if causal and mask is None and bias is None:
        K, V = attention.without_later_keys(library, call, K, V)
    if not _are_finite(Q, K):
        if mask is None:
            return None
        Q = torch.where(torch.any(mask, dim=-1, keepdim=True), Q, 0)
        K = attention.without_hidden_keys(library, call, K, mask)
        if not _are_finite(Q, K):
            return None

    Q, K, V = attention.in_four_axes(library, call, Q, K, V)
    if _choose_kernel(Q, K, V, enable_gqa=call.group > 1) != SDPBackend.FLASH_ATTENTION.value:
        return None
    added = _additive_mask(library, call, mask, bias)
    Y, log_sum_exp = _flash(Q, K, V, is_causal=causal, attn_mask=added, scale=call.scale)
    greatest = log_sum_exp.detach().abs().max().item()
    if not (greatest <= attention.MOST_LOG_SUM_EXP and _are_finite(Y)):
        return None
    if added is not None and Y.requires_grad:
        Y = Y.clone()  # the backward pass reads the original, and the caller may change this
    return library.reshape(Y, call.shape)


def _suits(library: Library, call: AttentionCall, operands: AttentionOperands) -> bool:
    if call.beyond(_KEYWORDS) or states.needs_gradient(operands.bias):
        return False
    uniform = all(library.dtype_name(array) == call.dtype for array in operands[:3])
    return uniform and call.depth == call.value_depth > 0 and call.scale > 0


def _mask_is_small(call: AttentionCall, operands: AttentionOperands, is_shifted: bool) -> bool:
    """Whether the one mask that torch takes exists already, or grows no faster than Q."""
    mask, bias = operands.mask, operands.bias
    if mask is None and not is_shifted and (bias is None or _is_ready(call, bias)):
        return True
    scores = (*call.leading, call.queries, call.keys)
    shapes = [array.shape for array in (mask, bias) if array is not None]
    shapes.append(scores[-2:] if is_shifted else scores[-1:])
    if any(len(shape) > 4 for shape in shapes):  # its batch axes are merged, in a copy
        shapes.append((*scores[:-3], 1, 1, 1))
    entries = math.prod(np.broadcast_shapes(*shapes))
    return entries <= max(_MOST_MASK_ENTRIES, _MASK_ENTRIES_PER_QUERY_ENTRY * math.prod(call.shape))


def _is_ready(call: AttentionCall, bias: Array) -> bool:
    is_whole = bias.ndim <= 4 and bias.shape[-1] == call.keys and bias.is_contiguous()
    return is_whole and LIBRARY.dtype_name(bias) in (call.dtype, dtypes.accumulator(call.dtype))


def _additive_mask(library: Library, call: AttentionCall, mask: Array, bias: Array) -> Array:
    if mask is None and bias is None:
        return None
    own, wide = getattr(torch, call.dtype), dtypes.accumulator(call.dtype)
    added = torch.zeros((), dtype=own) if bias is None else bias.detach()
    added = added if added.dtype == own else as_scores(library, added, wide)
    if mask is not None:
        added = torch.where(mask, added, -math.inf)
    return attention.mask_in_four_axes(library, call, added).contiguous()


def _are_finite(*tensors: Array) -> bool:
    """By their sums, which is quickest. One that overflows only costs the call this route."""
    return all(
        math.isfinite(t.detach().sum(dtype=torch.float32 if t.dtype == torch.float16 else None))
        for t in tensors
    )
