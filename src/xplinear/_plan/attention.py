"""The rules of `attention`, and the messages that name a mistake's mend."""

import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes, lengths
from .._core.calls import AttentionCall, AttentionOperands
from .._core.library import Library
from .._core.routes import Backend, Route
from .._core.typing import Array, Shape
from .._dispatch import route, signature
from . import cache, labels, shapes
from .operands import Operands, gather, result_dtype

_PLAIN_OPTIONS = frozenset([bool, str, int, float, type(None)])


class AttentionOptions(NamedTuple):
    """As the caller gave them."""

    causal: Any
    scale: Any
    grouped: Any


class AttentionPlan(NamedTuple):
    backend: Backend
    call: AttentionCall
    route: Route


def plan_attention(
    given: AttentionOperands, options: AttentionOptions
) -> tuple[AttentionPlan, AttentionOperands]:
    """The plan for a call, and the operands in the form that its route takes."""
    key, signed = _cache_key(given, options), (given.Q, given.K, given.V)
    plan: AttentionPlan | None = None if key is None else cache.find(key, *signed)
    if plan is not None:
        return plan, given
    operands = gather(given.named())
    call = _describe(given, operands, options)
    if any(array is not passed for array, passed in zip(operands.arrays, given, strict=True)):
        labels.check(*labels.attention_terms(given.named(), len(call.shape)))
    plan = AttentionPlan(operands.backend, call, route(operands.backend, call))
    if key is not None:
        cache.keep(plan, key, signed, given, operands)
    return plan, AttentionOperands(*operands.arrays)


def _cache_key(given: AttentionOperands, options: AttentionOptions) -> Hashable | None:
    """All but Q, K and V."""
    extras = ["absent" if extra is None else signature(given.Q, extra, None) for extra in given[3:]]
    # With their types, since causal=1 is refused though it equals True.
    kinds = tuple(map(type, options))
    if None in extras or not _PLAIN_OPTIONS.issuperset(kinds):
        return None
    return "attention", options, kinds, *extras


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
    # Read off the records, so that a new keyword cannot be left out.
    keywords = zip((*given._fields[3:], *options._fields), (*given[3:], *options), strict=True)
    return AttentionCall(
        leading=leading,
        queries=q[-2],
        keys=k[-2],
        depth=q[-1],
        value_depth=v[-1],
        group=group,
        diagonal=_diagonal(options.causal, q[-2], k[-2]),
        scale=_scale(options.scale, q[-1]),
        keywords=tuple(
            name for name, value in keywords if value is not None and value is not False
        ),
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


def _broadcast(candidates: list[Shape]) -> Shape | None:
    result: list[Any] = [1] * max(len(shape) for shape in candidates)
    for axis in range(-len(result), 0):
        found = [shape[axis] for shape in candidates if len(shape) >= -axis]
        result[axis] = found[0]
        for length in found[1:]:
            if length == result[axis]:
                result[axis] = lengths.common(result[axis], length)
            elif result[axis] == 1:
                result[axis] = length
            elif length != 1:
                return None
    return tuple(result)


def _grouped_axes(q: Shape, k: Shape, v: Shape) -> tuple[Shape, int] | None:
    shared = _broadcast([k[:-2], v[:-2]])
    if min(len(q), len(k), len(v)) < 3 or shared is None:
        return None
    heads, shared_heads = q[-3], shared[-1]
    outer = _broadcast([q[:-3], shared[:-1]])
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
    leading = _broadcast([q[:-2], k[:-2], v[:-2]])
    if leading is None:
        mend = "Make each leading axis equal or 1."
        if _grouped_axes(q, k, v) is not None:
            mend = "If query heads share the heads of K and V, pass grouped=True."
        raise ValueError(
            f"Q, K and V have shapes {q}, {k} and {v}, whose leading axes do not broadcast. {mend}"
        )
    return leading, 1


def _check_mask_and_bias_dtypes(library: Library, mask: Array, bias: Array) -> None:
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
