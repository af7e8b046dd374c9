"""The rules of `attention`, and the messages that name a mistake's mend."""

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
from .attention_options import AttentionOptions, checked_scale, checked_softcap, diagonals
from .operands import Operands, gather, result_dtype

_PLAIN_OPTIONS = frozenset([bool, str, int, float, type(None)])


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
        return plan, _for_routes(given)
    family = None if key is None else _family(given, key[0])
    kin: AttentionPlan | None = None if family is None else cache.find_kin(family)
    if kin is not None:
        plan = _with_keys(kin, options, given.K.shape[-2])
        cache.succeed(plan, family, key, signed)
        _keep_bound(plan, given, options)
        return plan, _for_routes(given)
    operands = gather(given.named())
    call = _describe(given, operands, options)
    if any(array is not passed for array, passed in zip(operands.arrays, given, strict=True)):
        labels.check(*labels.attention_terms(given.named(), len(call.shape)))
    plan = AttentionPlan(operands.backend, call, route(operands.backend, call))
    if key is not None and cache.keep(plan, key, signed, given, operands) and family is not None:
        cache.succeed(plan, family, key, signed)
        _keep_bound(plan, given, options)
    return plan, _for_routes(AttentionOperands(*operands.arrays))


def _keep_bound(plan: AttentionPlan, given: AttentionOperands, options: AttentionOptions) -> None:
    printed = options.causal, options.grouped, options.scale, options.softcap
    cache.keep_bound_attention(plan.route, printed, given)


def _for_routes(operands: AttentionOperands) -> AttentionOperands:
    if operands.sinks is None:
        return operands
    return operands._replace(sinks=operands.sinks[..., None, None])


def _cache_key(given: AttentionOperands, options: AttentionOptions) -> tuple[Hashable, ...] | None:
    """All but Q, K and V: the options, and then the other operands."""
    extras = ["absent" if extra is None else signature(given.Q, extra, None) for extra in given[3:]]
    window = options.window if type(options.window) is tuple else (options.window,)
    # With their types, since causal=1 is refused though it equals True.
    kinds = tuple(map(type, (*options[:3], options.softcap, *window)))
    if None in extras or not _PLAIN_OPTIONS.issuperset(kinds):
        return None
    return ("attention", options, kinds), *extras


def _family(given: AttentionOperands, options: Hashable) -> Hashable | None:
    """A key for the calls that differ only in the number of keys, as a decoder's steps do."""
    Q, K, V, mask, bias, sinks = given
    signatures: list[Any] = [a if a is None else signature(Q, a, None) for a in given[1:]]
    if None in signatures[:2] or min(K.ndim, V.ndim) < 2:
        return None
    k, v = K.shape, V.shape
    if type(k[-2]) is not int or k[-2] != v[-2]:
        return None
    kinds = [s and tuple([part for part in s if not isinstance(part, tuple)]) for s in signatures]
    along_keys = [
        a if a is None else (a.shape[:-1], "S" if a.shape[-1:] == k[-2:-1] else a.shape[-1:])
        for a in (mask, bias)
    ]
    fixed = Q.shape, k[:-2], k[-1], v[:-2], v[-1], None if sinks is None else sinks.shape
    return options, fixed, *along_keys, *kinds


def _with_keys(plan: AttentionPlan, options: AttentionOptions, keys: int) -> AttentionPlan:
    """Of all the rules, only those of the diagonals depend on the number of keys."""
    backend, call, _ = plan
    lower, upper = diagonals(backend.library, options, call.queries, keys)
    call = call._replace(keys=keys, lower_diagonal=lower, diagonal=upper)
    return AttentionPlan(backend, call, route(backend, call))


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
