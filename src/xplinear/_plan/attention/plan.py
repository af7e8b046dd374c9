"""The rules of `attention`, and the messages that name a mistake's mend."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ..._core import dtypes, lengths
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.plans import PLANS, store
from ..._core.typing import Array, OptionalArray, Shape
from ..._dispatch import route, signature
from .. import cache
from ..inputs import labels, shapes
from ..inputs.operands import Operands, gather, result_dtype
from ..inputs.options import checked_flag
from .options import (
    AttentionOptions,
    checked_scale,
    checked_softcap,
    diagonals,
    window_for_any_keys,
)

_PLAIN_OPTIONS = frozenset([bool, str, int, float, type(None)])

ATTENTION = cache.FastPath(6, "keys")
AttentionPlan = cache.Plan[AttentionCall]


def plan_attention(
    given: AttentionOperands, options: AttentionOptions
) -> tuple[AttentionPlan, AttentionOperands]:
    """The plan for a call, and the operands in the form that its route takes."""
    key = _cache_key(given, options)
    try:
        plan: AttentionPlan | None = None if key is None else PLANS.get(key)
    except TypeError:  # symbolic lengths have no hash
        key = plan = None
    if plan is None:
        operands = gather(given.named())
        call = _describe(given, operands, options)
        if any(array is not passed for array, passed in zip(operands.arrays, given, strict=True)):
            labels.check(*labels.attention_terms(given.named(), len(call.shape)))
        plan = cache.Plan(operands.backend, call, route(operands.backend, call))
        if key is not None and cache.is_reusable(operands, given):
            store(key, plan)
            _keep_shortcut(plan, given, options)
        given = AttentionOperands(*operands.arrays)
    elif plan.call.keys != (keys := given.K.shape[-2]):
        # Of all the rules, only those of the diagonals depend on the number of keys.
        backend, call, _ = plan
        lower, upper = diagonals(backend.library, options, call.queries, keys)
        call = call._replace(keys=keys, lower_diagonal=lower, diagonal=upper)
        plan = PLANS[key] = cache.Plan(backend, call, route(backend, call))
    if given.sinks is not None:
        given = given._replace(sinks=given.sinks[..., None, None])
    return plan, given


def _keep_shortcut(
    plan: AttentionPlan, given: AttentionOperands, options: AttentionOptions
) -> None:
    bind = plan.route.shortcut and plan.route.shortcut.bind
    if bind is not None:
        window = window_for_any_keys(plan.backend.library, options, plan.call.queries)
        ATTENTION.add((*given, *options), bind(given, *window), None)


def _cache_key(given: AttentionOperands, options: AttentionOptions) -> Hashable | None:
    """Like the fast path's, it leaves out the number of keys, which a decoder's steps raise."""
    Q, K = given.Q, given.K
    window = options.window if type(options.window) is tuple else (options.window,)
    # With their types, since causal=1 is refused though it equals True.
    kinds = tuple(map(type, (*options[:3], *options[4:], *window)))
    if not _PLAIN_OPTIONS.issuperset(kinds) or K is None or given.V is None:
        return None
    key: list[Hashable] = ["attention", options, kinds]
    for array, axis in zip(given[1:], (-2, -2, -1, -1, None), strict=True):
        signed: Any = None if array is None else signature(Q, array, None)
        if array is not None and (signed is None or min(Q.ndim, K.ndim) < 2):
            return None
        if array is None or axis is None:
            key.append(signed)
            continue
        keys, shape = K.shape[-2], list(array.shape)
        if type(keys) is not int or type(Q.shape[-2]) is not int:
            return None
        if len(shape) >= -axis and shape[axis] == keys and keys not in (0, 1, Q.shape[-2]):
            shape[axis] = None
        # A signature's tuples are shapes.
        key += *[part for part in signed if not isinstance(part, tuple)], tuple(shape)
    return Q.shape, *key


def _describe(
    given: AttentionOperands, operands: Operands, options: AttentionOptions
) -> AttentionCall:
    library, device = operands.backend.library, operands.device
    arrays = AttentionOperands(*operands.arrays)
    dtype = result_dtype(library, device, [arrays.Q, arrays.K, arrays.V], floating=True)
    if dtype in dtypes.COMPLEXES:
        raise TypeError(f"attention needs real Q, K and V, but together they are {dtype}.")
    q, k, v = library.shape(arrays.Q), library.shape(arrays.K), library.shape(arrays.V)
    _check_matrices(q, k, v)
    if not isinstance(options.grouped, (bool, np.bool_)):
        raise ValueError(f"grouped is {options.grouped!r}. Valid values: False, True.")
    leading, group = _leading_axes(q, k, v, bool(options.grouped))
    _check_mask_and_bias_dtypes(library, arrays.mask, arrays.bias)
    scores = (*leading, q[-2], k[-2])
    for argument, array in (("mask", arrays.mask), ("bias", arrays.bias)):
        if array is not None:
            _check_against_scores(argument, library.shape(array), scores)
    if arrays.sinks is not None:
        _check_sinks(library, arrays.sinks, leading)
    lower, upper = diagonals(library, options, q[-2], k[-2])
    # Read off the records, so that a new keyword cannot be left out.
    keywords = zip((*given._fields[3:], *options._fields), (*given[3:], *options), strict=True)
    used = [name for name, value in keywords if value is not None and value is not False]
    return AttentionCall(
        leading=leading,
        queries=q[-2],
        keys=k[-2],
        depth=q[-1],
        value_depth=v[-1],
        group=group,
        diagonal=upper,
        lower_diagonal=lower,
        scale=checked_scale(options.scale, q[-1]),
        softcap=checked_softcap(options.softcap, dtype),
        keywords=tuple(name for name in used if name != "quantize_inputs"),
        dtype=dtype,
        device=device,
        quantize_inputs=checked_flag("quantize_inputs", options.quantize_inputs),
    )


def _check_matrices(q: Shape, k: Shape, v: Shape) -> None:
    for argument, shape, axes in (("Q", q, "L, D"), ("K", k, "S, D"), ("V", v, "S, E")):
        if len(shape) < 2:
            raise ValueError(
                f"{argument} has shape {shape}, but must have shape (..., {axes}). For a single "
                f"token pass {argument}[None, :]."
            )
        if any(length is None for length in shape):
            raise ValueError(shapes.unknown_length(argument, shape))
    if q[-1] != k[-1]:
        raise ValueError(
            f"Q has shape {q} and K has shape {k}, but their last axes must be equal: Q is "
            "(..., L, D) and K is (..., S, D)."
            + (" Pass K itself, not its transpose." if q[-1] == k[-2] else "")
        )
    if k[-2] != v[-2]:
        raise ValueError(
            f"K has shape {k} and V has shape {v}, but they need one row for each key: K is "
            "(..., S, D) and V is (..., S, E)."
        )


def _grouped_axes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int] | None:
    shared = shapes.broadcast([k[:-2], v[:-2]])
    if min(len(q), len(k), len(v)) < 3 or shared is None:
        return None
    heads, shared_heads = q[-3], shared[-1]
    outer = shapes.broadcast([q[:-3], shared[:-1]])
    if outer is None:
        return None
    if shared_heads == heads or shared_heads == 1:
        return (*outer, heads), 1
    if 0 < shared_heads < heads and heads % shared_heads == 0:
        return (*outer, heads), _fixed(heads // shared_heads)
    return None


def _fixed(length: Any) -> Any:
    """Routes choose by the size of a group, so a recorded trace keeps the example's."""
    return int(length) if lengths.is_recorded(length) else length


def _leading_axes(q: Shape, k: Shape, v: Shape, grouped: bool) -> tuple[Shape, int]:
    if grouped:
        found = _grouped_axes(q, k, v)
        if found is None:
            raise ValueError(
                f"Q, K and V have shapes {q}, {k} and {v}. With grouped=True axis -3 is heads: "
                "Q's must be a multiple of K's and V's, and the axes before it must broadcast."
            )
        return found
    leading = shapes.broadcast([q[:-2], k[:-2], v[:-2]])
    if leading is None:
        mend = "Make each leading axis equal or 1."
        if _grouped_axes(q, k, v) is not None:
            mend = "If query heads share the heads of K and V, pass grouped=True."
        raise ValueError(
            f"Q, K and V have shapes {q}, {k} and {v}, whose leading axes do not broadcast. {mend}"
        )
    return leading, 1


def _check_mask_and_bias_dtypes(library: Library, mask: OptionalArray, bias: OptionalArray) -> None:
    if mask is not None and library.dtype_name(mask) != "bool":
        raise TypeError(
            f"mask has dtype {library.dtype_name(mask)}, but must be boolean, with True where a "
            "key is attended. For 0/1 values pass mask != 0; pass 0/-inf values as bias."
        )
    if bias is not None and library.dtype_name(bias) not in dtypes.REALS:
        raise TypeError(
            f"bias has dtype {library.dtype_name(bias)}, but must be real floating: it is added "
            "to the scores. Cast it to float32, or pass booleans as mask."
        )


def _check_against_scores(argument: str, shape: Shape, scores: Shape) -> None:
    if 2 < len(shape) < len(scores):
        missing = ", ".join(["None"] * (len(scores) - len(shape)))
        per_sample = (shape[0], *[1] * (len(scores) - len(shape)), *shape[1:])
        per_head = (*[1] * (len(scores) - len(shape)), *shape)
        raise ValueError(
            f"{argument} has shape {shape} and the scores have shape {scores}, so it is unclear "
            f"which axis is missing. If its first axis is the batch, pass {argument}[:, {missing}]"
            f", of shape {per_sample}; if it is heads, {argument}[{missing}], of shape {per_head}."
        )
    if len(shape) == 0 or not shapes.broadcasts_into(shape, scores):
        padding = len(shape) == 2 < len(scores) and shape == (scores[0], scores[-1])
        axes = ", ".join(["None"] * (len(scores) - 2))
        raise ValueError(
            f"{argument} has shape {shape}, but must be (S,) = {scores[-1:]}, (L, S) = "
            f"{scores[-2:]}, or broadcast into the scores' shape {scores}."
            + (f" For one row a sample pass {argument}[:, {axes}, :]." if padding else "")
        )


def _check_sinks(library: Library, sinks: Array, leading: Shape) -> None:
    dtype, shape = library.dtype_name(sinks), library.shape(sinks)
    if dtype not in dtypes.REALS:
        raise TypeError(
            f"sinks has dtype {dtype}, but must be real floating: they are logits. Cast it to "
            "float32."
        )
    if len(shape) > 0 and shape != leading[-1:]:
        per_head = (
            f"(H,) = {leading[-1:]}, one for each query head on axis -3, or " if leading else ""
        )
        raise ValueError(f"sinks has shape {shape}, but must have shape {per_head}().")
