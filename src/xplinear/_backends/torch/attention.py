"""`attention` through torch's `scaled_dot_product_attention`, under this package's rules.

Every tracer and transform comes here, so no choice depends on a length that may change.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ..._core import dtypes, lengths
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import AttentionRoute
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from ..._standard.routes import as_scores, is_empty, window_mask, with_rank, within_window
from . import tracing
from .library import PLAIN, has_shape, live_shape

_KEYWORDS = ("mask", "bias", "causal", "scale", "grouped", "window")
# torch's backward passes subtract the rounded log-sum-exp from the scores. Beyond this, that costs
# the weights more than five digits of float32; beside a bias of -1e9 it makes each of them 1.
MOST_LOG_SUM_EXP = 256


def route(library: Library, call: AttentionCall) -> AttentionRoute | str:
    declined = "" if is_empty(library, call) else call.beyond(_KEYWORDS)
    return declined or Route("sdpa", partial(_attention, library, call))


def is_causal(library: Library, call: AttentionCall) -> bool:
    """Whether causality may hide a key. It hides none from a decoder's one query."""
    return call.diagonal is not None and not library.surely_equal(call.diagonal + 1, call.keys)


def _attention(library: Library, call: AttentionCall, operands: AttentionOperands) -> Array:
    call, operands = within_window(library, call, operands)
    Q, K, V, mask, bias = operands.Q, operands.K, operands.V, operands.mask, operands.bias
    # torch wants one dtype throughout, and a float32 bias must not be rounded to half.
    uniform = all(a is None or library.dtype_name(a) == call.dtype for a in (Q, K, V, bias))
    work = call.dtype if uniform else dtypes.accumulator(call.dtype)
    Q, K, V = library.astype(Q, work), library.astype(K, work), library.astype(V, work)
    bias = None if bias is None else as_scores(library, bias, work)
    if is_empty(library, call):
        dtype = library.product_dtype(call.dtype, call.device)
        return library.zeros_from(operands, call.shape, dtype, call.device)

    scale = call.scale if "scale" in call.keywords else None
    if scale is not None and scale <= 0:  # the fused kernels scale their -inf too
        Q, scale = (-Q, -scale) if scale else (Q * 0, 1.0)
    causal = is_causal(library, call)
    if "window" in call.keywords:
        mask, causal = window_mask(library, call, mask), False
    is_unmasked = mask is None and bias is None
    if causal and is_unmasked and _has_lower_right_kernels(library, call, Q):
        Y = _lower_right(library, call, Q, K, V, scale)
    else:
        if causal and not (is_unmasked and library.surely_equal(call.diagonal, 0)):
            mask, causal = window_mask(library, call, mask), False
        if causal:
            K, V = without_later_keys(library, call, K, V)
        elif mask is not None:
            K = without_hidden_keys(library, call, K, mask)
        allowed, blind = _combined(mask, bias, _trains(Q, K, V, bias))
        allowed = None if allowed is None else mask_in_four_axes(library, call, allowed)
        Y = _sdpa(library, call, Q, K, V, allowed, causal=causal, scale=scale)
        if call.device.type == "cpu":  # where torch's kernel gives zeros for a NaN query
            Y = Y + (torch.detach(Q) * 0).sum(-1, keepdim=True).to(Y.dtype)
        if blind is not None:
            Y = Y.masked_fill(blind, 0)
    return library.astype(Y, call.dtype) if Y.dtype == Q.dtype else Y  # else autocast chose


def _sdpa(
    library: Library,
    call: AttentionCall,
    Q: Array,
    K: Array,
    V: Array,
    allowed: Any,
    *,
    causal: bool,
    scale: float | None,
) -> Array:
    Q, K, V = in_four_axes(library, call, Q, K, V)
    grouped = bool(call.group > 1)
    if grouped and not _takes_groups(library, call, (Q, K, V), allowed, causal):
        K, V = _repeated(library, K, call.group), _repeated(library, V, call.group)
        grouped = False
    options = {"enable_gqa": True} if grouped else {}
    Y = F.scaled_dot_product_attention(Q, K, V, allowed, is_causal=causal, scale=scale, **options)
    return library.reshape(Y, call.shape)


def _takes_groups(
    library: Library, call: AttentionCall, operands: tuple[Array, ...], allowed: Any, causal: bool
) -> bool:
    """Whether `enable_gqa` costs nothing. Repeating K and V costs less than holding the scores."""
    if not tracing.is_compiling() and torch.jit.is_tracing():
        return False  # the ONNX exporter that reads such traces may refuse it
    if call.device.type != "cuda":
        return True
    # The flash kernel knows groups, within the limits of `can_use_flash_attention`, which tracers
    # cannot ask. The memory-efficient kernel serves the rest, and may need equal numbers of heads.
    Q, K, _ = operands
    dtype = library.product_dtype(library.dtype_name(Q), call.device)
    has_mask = isinstance(allowed, torch.Tensor) and not hasattr(allowed, "seq_len_q")
    is_square = not causal or library.surely_equal(library.shape(Q)[-2], library.shape(K)[-2])
    has_backward = not (192 < call.depth <= 224 and _trains(*operands))  # which some GPUs lack
    fits = call.depth == call.value_depth and call.depth <= 256 and has_backward
    return bool(dtype in dtypes.HALVES and not has_mask and is_square and fits and _has_flash(Q))


def _trains(*arrays: Array) -> bool:
    """Whether a backward pass may follow. A batched tensor does not tell."""
    is_asked = any(array is not None and array.requires_grad for array in arrays)
    may_be_batched = not tracing.is_compiling() and torch._C._are_functorch_transforms_active()
    return torch.is_grad_enabled() and (is_asked or may_be_batched)


def _has_flash(Q: Array) -> bool:
    """Whether the GPU, torch's build and its settings allow the kernel, as far as is known."""
    if not (Q.is_cuda and torch.cuda.is_available()):
        return True
    cuda: Any = torch.backends.cuda
    is_on = tracing.is_compiling() or (
        cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()
    )
    return bool(is_on and torch.cuda.get_device_properties(Q.device).major >= 8)


def _repeated(library: Library, array: Array, group: int) -> Array:
    batch, heads, length, depth = library.shape(array)
    copies = array[:, :, None].expand(-1, -1, group, -1, -1)
    return library.reshape(copies, (batch, heads * group, length, depth))


def _has_lower_right_kernels(library: Library, call: AttentionCall, Q: Array) -> bool:
    """torch reaches them through a tensor subclass, which tracers and transforms cannot follow."""
    if call.device.type != "cuda" or not library.is_fixed(call.diagonal) or call.diagonal == 0:
        return False
    return type(Q) in PLAIN and not torch._C._are_functorch_transforms_active()


def _lower_right(
    library: Library, call: AttentionCall, Q: Array, K: Array, V: Array, scale: float | None
) -> Array:
    """With no dense mask, which would rule out the flash kernel."""
    blind = call.queries - call.keys
    if blind > 0:  # these queries precede every key, and the rest are a square
        square = call._replace(queries=call.keys)
        Y = _sdpa(library, square, Q[..., blind:, :], K, V, None, causal=True, scale=scale)
        return F.pad(Y, (0, 0, blind, 0))
    from torch.nn.attention.bias import causal_lower_right  # imports torch's compiler

    # Given the lengths, its constructor allocates an unused (2, L, S) tensor on the host.
    allowed = causal_lower_right(0, 0)
    allowed.seq_len_q, allowed.seq_len_kv = call.queries, call.keys
    # It calls the kernels directly, past autocast.
    dtype = library.product_dtype(library.dtype_name(Q), call.device)
    Q, K, V = (library.astype(array, dtype) for array in (Q, K, V))
    return _sdpa(library, call, Q, K, V, allowed, causal=False, scale=scale)


def _combined(mask: Array, bias: Array, trains: bool) -> tuple[Array, Array]:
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
    if trains:  # a softmax ignores what is added to a whole row
        peak = bias.detach().amax(dim=-1, keepdim=True)
        bias = bias - torch.where(peak.abs() > MOST_LOG_SUM_EXP, peak, 0)
    return bias.masked_fill(blind, 0), blind


def without_later_keys(
    library: Library, call: AttentionCall, K: Array, V: Array
) -> tuple[Array, Array]:
    """With the upper left alignment no query sees them, and they may be an unfilled cache."""
    if library.surely_equal(call.queries, call.keys):
        return K, V
    if library.is_fixed(call.queries) and library.is_fixed(call.keys):
        return K[..., : call.queries, :], V[..., : call.queries, :]
    # A slice would make the tracer ask which length is the greater.
    seen = library.arange(call.keys, call.device) < lengths.live(call.queries)
    return torch.where(seen[:, None], K, 0), V


def without_hidden_keys(library: Library, call: AttentionCall, K: Array, mask: Array) -> Array:
    """torch adds -inf to masked scores, which a NaN in padded keys would survive."""
    seen = mask if mask.ndim == 1 else mask.any(dim=-2)
    if call.group > 1 and seen.ndim > 1 and library.shape(seen)[-2] != 1:
        *outer, heads, keys = library.shape(seen)
        split: Array = library.reshape(seen, (*outer, heads // call.group, call.group, keys))
        seen = split.any(dim=-2)
    return torch.where(seen[..., None], K, 0)


def in_four_axes(
    library: Library, call: AttentionCall, Q: Array, K: Array, V: Array
) -> tuple[Array, Array, Array]:
    """(batch, heads, length, depth), which the fused kernels need."""
    shared = call.leading
    if call.group > 1:
        shared = (*shared[:-1], shared[-1] // call.group)
    Q = _four_axes(library, Q, call.leading)
    return Q, _four_axes(library, K, shared), _four_axes(library, V, shared)


def mask_in_four_axes(library: Library, call: AttentionCall, mask: Array) -> Array:
    mask = _expanded(library, mask, (*library.shape(mask)[:-1], call.keys))
    if mask.ndim > 4:
        return _four_axes(library, mask, (*call.leading[:-1], library.shape(mask)[-3]))
    return with_rank(mask, 4)


def _four_axes(library: Library, array: Array, leading: Shape) -> Array:
    array = _expanded(library, array, (*leading, *library.shape(array)[-2:]))
    return array.flatten(0, array.ndim - 4) if array.ndim > 4 else with_rank(array, 4)


def _expanded(library: Library, array: Array, shape: Shape) -> Array:
    return array if has_shape(library, array, shape) else array.expand(live_shape(shape))
