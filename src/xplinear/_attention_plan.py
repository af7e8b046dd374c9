"""The rules of `attention`, and the messages that name a mistake's mend."""

import math
import numbers
from collections.abc import Hashable
from typing import Any

import numpy as np

from . import _array_likes, _dtypes, _shapes
from ._backends import Backend, signature
from ._calls import AttentionCall
from ._operands import Operands, gather, result_dtype
from ._plan import is_reusable, remember
from ._typing import Array, Shape

_PLANS: dict[Hashable, tuple[Backend, AttentionCall]] = {}
_PLAIN_OPTIONS = frozenset([bool, str, int, float, type(None)])


def plan_attention(
    named: dict[str, Any], causal: Any, scale: Any, grouped: Any
) -> tuple[Backend, AttentionCall, list[Any]]:
    """`named` holds Q, K, V, mask and bias, in that order; so does the list returned."""
    given = list(named.values())
    key = _cache_key(given, (causal, scale, grouped))
    plan = None if key is None else _PLANS.get(key)
    if plan is not None:
        return plan[0], plan[1], given
    operands = gather(named)
    call = _describe(named, operands, causal, scale, grouped)
    if key is not None and is_reusable(operands, given):
        remember(_PLANS, key, (operands.backend, call))
    return operands.backend, call, operands.arrays


def _cache_key(operands: list[Any], options: tuple[Any, ...]) -> Hashable | None:
    Q, K, V, mask, bias = operands
    parts = [signature(Q, K, V)]
    if parts[0] is None:
        return None
    parts += ["absent" if extra is None else signature(Q, extra, None) for extra in (mask, bias)]
    # With their types, since causal=1 is refused though it equals True.
    kinds = tuple(map(type, options))
    if None in parts or not _PLAIN_OPTIONS.issuperset(kinds):
        return None
    return *parts, options, kinds


def _describe(
    named: dict[str, Any], operands: Operands, causal: Any, scale: Any, grouped: Any
) -> AttentionCall:
    backend, device, (Q, K, V, mask, bias) = operands
    dtype = result_dtype(backend, device, [Q, K, V], floating=True)
    if dtype in _dtypes.COMPLEXES:
        raise TypeError(f"attention needs real Q, K and V, but together they are {dtype}.")
    q, k, v = backend.shape(Q), backend.shape(K), backend.shape(V)
    _check_matrices(q, k, v)
    if Q is not named["Q"] and K is not named["K"]:
        q_labels, k_labels = (_array_likes.feature_labels(named[name], -1) for name in "QK")
        _array_likes.check_labels(q_labels, k_labels, ("Q", "K"))
    if not isinstance(grouped, (bool, np.bool_)):
        raise ValueError(f"grouped is {grouped!r}. Valid values: False, True.")
    leading, group = _leading_axes(q, k, v, bool(grouped))
    _check_mask_and_bias_dtypes(backend, mask, bias)
    scores = (*leading, q[-2], k[-2])
    for argument, array in (("mask", mask), ("bias", bias)):
        if array is not None:
            _check_against_scores(argument, backend.shape(array), scores)
    return AttentionCall(
        leading=leading,
        queries=q[-2],
        keys=k[-2],
        depth=q[-1],
        value_depth=v[-1],
        group=group,
        diagonal=_diagonal(causal, q[-2], k[-2]),
        scale=_scale(scale, q[-1]),
        dtype=dtype,
        device=device,
    )


def _check_matrices(q: Shape, k: Shape, v: Shape) -> None:
    for argument, shape, axes in (("Q", q, "L, D"), ("K", k, "S, D"), ("V", v, "S, E")):
        if len(shape) < 2:
            raise ValueError(
                f"{argument} has shape {shape}, but must have shape (..., {axes}). For a single "
                f"token pass {argument}[None, :]."
            )
        if any(length is None for length in shape):
            raise ValueError(_shapes.unknown_length(argument, shape))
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


def _broadcast(shapes: list[Shape]) -> Shape | None:
    result: list[Any] = [1] * max(len(shape) for shape in shapes)
    for axis in range(-len(result), 0):
        lengths = [shape[axis] for shape in shapes if len(shape) >= -axis]
        result[axis] = lengths[0]
        for length in lengths[1:]:
            if length == result[axis] or length == 1:
                continue
            if result[axis] != 1:
                return None
            result[axis] = length
    return tuple(result)


def _grouped_axes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int] | None:
    shared = _broadcast([k[:-2], v[:-2]])
    if min(len(q), len(k), len(v)) < 3 or shared is None:
        return None
    heads, shared_heads = q[-3], shared[-1]
    outer = _broadcast([q[:-3], shared[:-1]])
    if outer is None:
        return None
    if shared_heads in (heads, 1):
        return (*outer, heads), 1
    if 0 < shared_heads < heads and heads % shared_heads == 0:
        return (*outer, heads), heads // shared_heads
    return None


def _leading_axes(q: Shape, k: Shape, v: Shape, grouped: bool) -> tuple[Shape, int]:
    if grouped:
        found = _grouped_axes(q, k, v)
        if found is None:
            raise ValueError(
                f"Q, K and V have shapes {q}, {k} and {v}. With grouped=True axis -3 is heads: "
                "Q's must be a multiple of K's and V's, and the axes before it must broadcast."
            )
        return found
    leading = _broadcast([q[:-2], k[:-2], v[:-2]])
    if leading is None:
        mend = "Make each leading axis equal or 1."
        if _grouped_axes(q, k, v) is not None:
            mend = "If query heads share the heads of K and V, pass grouped=True."
        raise ValueError(
            f"Q, K and V have shapes {q}, {k} and {v}, whose leading axes do not broadcast. {mend}"
        )
    return leading, 1


def _check_mask_and_bias_dtypes(backend: Backend, mask: Array, bias: Array) -> None:
    if mask is not None and backend.dtype_name(mask) != "bool":
        raise TypeError(
            f"mask has dtype {backend.dtype_name(mask)}, but must be boolean, with True where a "
            "key is attended. For 0/1 values pass mask != 0; pass 0/-inf values as bias."
        )
    if bias is not None and backend.dtype_name(bias) not in _dtypes.REALS:
        raise TypeError(
            f"bias has dtype {backend.dtype_name(bias)}, but must be real floating: it is added "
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
    if len(shape) == 0 or not _shapes.broadcasts_into(shape, scores):
        padding = len(shape) == 2 < len(scores) and shape == (scores[0], scores[-1])
        axes = ", ".join(["None"] * (len(scores) - 2))
        raise ValueError(
            f"{argument} has shape {shape}, but must be (S,) = {scores[-1:]}, (L, S) = "
            f"{scores[-2:]}, or broadcast into the scores' shape {scores}."
            + (f" For one row a sample pass {argument}[:, {axes}, :]." if padding else "")
        )


def _diagonal(causal: Any, queries: int, keys: int) -> int | None:
    if isinstance(causal, (bool, np.bool_)):
        if causal and queries != keys:
            raise ValueError(
                f"causal=True needs as many queries as keys, but L = {queries} and S = {keys}. "
                'Pass causal="lower_right" if the queries are the last L positions, as with a '
                'key-value cache, or causal="upper_left" if they are the first L, as in torch.'
            )
        return 0 if causal else None
    if isinstance(causal, str) and causal in ("lower_right", "upper_left"):
        return keys - queries if causal == "lower_right" else 0
    raise ValueError(
        f'causal is {causal!r}. Valid values: False, True, "lower_right", "upper_left".'
    )


def _scale(scale: Any, depth: int) -> float:
    if scale is None:
        return 1 / math.sqrt(depth) if depth else 1.0
    if isinstance(scale, (np.ndarray, np.generic)) and scale.ndim == 0:
        scale = scale.item()
    if not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(
            f"scale is a {type(scale).__name__}, but must be a real number. Pass float(scale), or "
            "multiply Q by an array of scales."
        )
    return float(scale)
