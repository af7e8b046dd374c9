"""`attention` through torch's `scaled_dot_product_attention`, under this package's rules."""

import math
from functools import partial

import torch
import torch.nn.functional as F

from ..._core import dtypes
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array, Shape
from ..._standard.routes import causal_mask

_KEYWORDS = ("mask", "bias", "causal", "scale", "grouped")


def route(library: Library, call: AttentionCall) -> Route | str:
    return call.beyond(_KEYWORDS) or Route("sdpa", partial(_attention, library, call))


def _attention(library: Library, call: AttentionCall, operands: AttentionOperands) -> Array:
    Q, K, V, mask, bias = operands.Q, operands.K, operands.V, operands.mask, operands.bias
    # torch wants one dtype throughout, and a float32 bias must not be rounded to half.
    uniform = all(a is None or library.dtype_name(a) == call.dtype for a in (Q, K, V, bias))
    work = call.dtype if uniform else dtypes.accumulator(call.dtype)
    Q, K, V = library.astype(Q, work), library.astype(K, work), library.astype(V, work)
    bias = None if bias is None else library.astype(bias, work)
    if call.keys == 0 or any(length == 0 for length in call.shape):
        # Zeros, as sums of nothing so that autograd reaches the operands.
        zero: Array = sum(a[..., :0].sum() for a in (Q, K, V, bias) if a is not None)
        return library.astype(zero.expand(call.shape).clone(), call.dtype)

    scale = call.scale
    if scale <= 0:  # the fused kernels scale their -inf too
        Q, scale = (-Q, -scale) if scale else (Q * 0, 1.0)
    causal = call.diagonal is not None and call.diagonal < call.keys - 1
    if causal and (call.diagonal != 0 or mask is not None or bias is not None):
        mask = causal_mask(library, call) if mask is None else mask & causal_mask(library, call)
        causal = False
    if causal:  # no query sees the later keys, which may be an unfilled cache
        K, V = K[..., : call.queries, :], V[..., : call.queries, :]
    elif mask is not None:
        K = _without_hidden_keys(call, K, mask)
    allowed, blind = _combined(mask, bias)

    shared = (*call.leading[:-1], call.leading[-1] // call.group) if call.leading else ()
    Y = F.scaled_dot_product_attention(
        _four_axes(Q, call.leading),
        _four_axes(K, shared),
        _four_axes(V, shared),
        attn_mask=None if allowed is None else _mask_in_four_axes(allowed, call),
        is_causal=causal,
        scale=scale,
        enable_gqa=call.group > 1,
    ).reshape(call.shape)
    if blind is not None:
        Y = Y.masked_fill(blind, 0)
    return library.astype(Y, call.dtype) if Y.dtype == Q.dtype else Y  # else autocast chose


def _combined(mask: Array, bias: Array) -> tuple[Array, Array]:
    """torch's one `attn_mask`, and the rows with nothing to attend.

    Some of torch's kernels give NaN for such a row, so it attends everything and is zeroed after.
    """
    if bias is None:
        if mask is None:
            return None, None
        blind = ~mask.any(dim=-1, keepdim=True)
        return mask | blind, blind
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf)
    blind = (bias == -math.inf).all(dim=-1, keepdim=True)
    return bias.masked_fill(blind, 0), blind


def _without_hidden_keys(call: AttentionCall, K: Array, mask: Array) -> Array:
    """torch adds -inf to masked scores, which a NaN in padded keys would survive."""
    seen = mask if mask.ndim == 1 else mask.any(dim=-2)
    if call.group > 1 and seen.ndim > 1 and seen.shape[-2] != 1:
        seen = seen.unflatten(-2, (-1, call.group)).any(dim=-2)
    return torch.where(seen[..., None], K, 0)


def _four_axes(array: Array, leading: Shape) -> Array:
    """(batch, heads, length, depth), which the fused kernels need."""
    matrix = array.shape[-2:]
    if tuple(array.shape[:-2]) != leading:
        array = array.expand(*leading, *matrix)
    return array.flatten(0, -4) if array.ndim >= 4 else array[(None,) * (4 - array.ndim)]


def _mask_in_four_axes(mask: Array, call: AttentionCall) -> Array:
    mask = mask.expand(*mask.shape[:-1], call.keys)
    if mask.ndim > 4:
        return _four_axes(mask, (*call.leading[:-1], mask.shape[-3]))
    return mask[(None,) * (4 - mask.ndim)]
