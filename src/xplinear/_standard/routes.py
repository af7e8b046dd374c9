"""The last route of each operation: widen and align the operands, and call the definition."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from .._core import dtypes, lengths
from .._core.calls import (
    ActivationCall,
    ArrangeCall,
    AttentionCall,
    AttentionGradientCall,
    AttentionOperands,
    DecodeCall,
    EncodeCall,
    LinearCall,
)
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import (
    ActivationRoute,
    ArrangeRoute,
    AttentionGradientRoute,
    AttentionRoute,
    DecodeRoute,
    EncodeRoute,
    LinearRoute,
)
from .._core.typing import Array, Namespace, OptionalArray
from .._core.weights import Parts, Weights, joined
from .activations import ACTIVATIONS
from .attention import attention, attention_gradients
from .linear import linear

_Run = TypeVar("_Run", bound=Callable[..., Any])
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def linear_route(
    library: Library,
    call: LinearCall,
    activation: Callable[[Namespace, Array], Array] | None = None,
    definition: Callable[..., Array] = linear,
) -> LinearRoute:
    """`activation` and `definition` may be the library's own spellings."""
    wide = dtypes.accumulator(call.dtype)
    if activation is None and call.activation is not None:
        activation = ACTIVATIONS[call.activation].value
    is_uniform = call.is_uniform and call.dtype == wide
    is_aligned = call.bias == "none" or (call.b_shape == (call.m,) and call.bias == "vector")

    def as_given(X: Array, W: Array, b: Any) -> Array:
        with library.computing(call.device):
            W = library.transposed(W) if call.layout == "in_out" else W
            return definition(library.xp, X, W, b, activation)

    def run(X: Array, W: Array, b: Any) -> Array:
        with library.computing(call.device):
            X, W = library.astype(X, wide), library.astype(W, wide)
            W = library.transposed(W) if call.layout == "in_out" else W
            if call.b_shape is not None:
                b = library.astype(b, wide)
                b = b if call.bias == "residual" else library.reshape(b, call.flat_bias_shape)
                b = with_rank(b, len(call.shape)) if b.ndim else b
            elif b is not None:
                b = call.number_type(b)
            Y = definition(library.xp, X, W, b, activation)
            return library.astype(Y, library.product_dtype(call.dtype, call.device))

    return _portable(as_given if is_uniform and is_aligned and library.is_standard else run)


def activation_route(library: Library, call: ActivationCall) -> ActivationRoute:
    (value, pull_back), wide = ACTIVATIONS[call.activation], dtypes.accumulator(call.z_dtype)

    def run(Z: Array, dY: OptionalArray) -> Array:
        with library.computing(call.device):
            z = library.astype(Z, wide)
            if dY is not None:
                dZ = pull_back(library.xp, z, library.astype(dY, wide))
                return library.astype(dZ, library.dtype_name(Z))
            dtype = library.product_dtype(call.dtype, call.device)
            return library.astype(value(library.xp, z), dtype)

    return _portable(run)


def encode_route(library: Library, call: EncodeCall) -> EncodeRoute:
    def run(*sources: Array) -> Parts:
        with library.computing(call.weights.device):
            return call.function(library, *sources)

    return _portable(run)


def decode_route(library: Library, call: DecodeCall) -> DecodeRoute:
    def run(**parts: Array) -> Array:
        with library.computing(call.weights.device):
            return call.weights.format.decode(library, call.weights.shape[1], **parts)

    return _portable(run)


def arrange_route(library: Library, call: ArrangeCall) -> ArrangeRoute:
    def run(blocks: Iterable[Parts]) -> Weights:
        if call.may_keep:
            (parts,) = blocks
            parts = {name: library.detached(parts[name]) for name in parts}
        else:
            parts = joined(library, blocks, call.weights.shape[0])
        return Weights(call.weights, parts, call.per_input)

    return _portable(run)


def attention_route(library: Library, call: AttentionCall) -> AttentionRoute:
    def run(operands: AttentionOperands) -> Array:
        dtype = library.product_dtype(call.dtype, call.device)
        seen, operands = within_window(library, call, operands)
        if is_empty(library, seen):
            return library.zeros_from(operands, call.shape, dtype, call.device)
        with library.computing(call.device):
            aligned = _aligned(library, seen, operands)
            Y = attention(library.xp, aligned, seen, in_runs=library.is_fixed(call.keys))
            return library.astype(library.reshape(Y, call.shape), dtype)

    return _portable(run)


def attention_gradient_route(
    library: Library, gradient_call: AttentionGradientCall
) -> AttentionGradientRoute:
    call, wanted = gradient_call

    def run(
        operands: AttentionOperands, dY: Array, saved: OptionalArray = None
    ) -> dict[str, Array]:
        given = {name: getattr(operands, name) for name in wanted}
        if is_empty(library, call):
            return {
                name: library.zeros(library.shape(array), library.dtype_name(array), call.device)
                for name, array in given.items()
            }
        with library.computing(call.device):
            aligned = _aligned(library, call, operands)
            dY = library.astype(split_heads(library, call, dY), dtypes.accumulator(call.dtype))
            terms = attention_gradients(library.xp, aligned, call, dY, wanted)
            return {name: fitted(terms[name], array) for name, array in given.items()}

    def fitted(terms: Array, operand: Array) -> Array:
        shape = library.shape(operand)
        total = library.reshape(library.sum_to(terms, call.split_heads(shape)), shape)
        return library.astype(total, library.dtype_name(operand))

    return _portable(run)


def split_heads(library: Library, call: AttentionCall, array: Array) -> Array:
    if call.group == 1:
        return array
    return library.reshape(array, call.split_heads(library.shape(array)))


def within_window(
    library: Library, call: AttentionCall, operands: AttentionOperands
) -> tuple[AttentionCall, AttentionOperands]:
    """Without the keys that the window hides from every query, and without it if that is all."""
    if call.lower_diagonal is None or not all(map(library.is_fixed, (call.queries, call.keys))):
        return call, operands
    seen = call.keys_seen_by(slice(0, call.queries))
    if (keys := seen.stop - seen.start) == call.keys:
        return call, operands
    mask, bias = (
        array
        if array is None or library.surely_equal(library.shape(array)[-1], 1)
        else array[..., seen]
        for array in (operands.mask, operands.bias)
    )
    K, V = operands.K[..., seen, :], operands.V[..., seen, :]
    call = call.shifted(-seen.start)._replace(keys=keys)
    if call.window[0] + call.queries <= 1 and call.diagonal == keys - call.queries:
        keywords = tuple(keyword for keyword in call.keywords if keyword != "window")
        call = call._replace(lower_diagonal=None, keywords=keywords)
    return call, operands._replace(K=K, V=V, mask=mask, bias=bias)


def window_mask(library: Library, call: AttentionCall, mask: OptionalArray = None) -> OptionalArray:
    """True where `mask`, causality and the window let a query see a key; None without them all."""
    if call.diagonal is None and call.lower_diagonal is None:
        return mask
    queries, keys = (library.arange(count, call.device) for count in (call.queries, call.keys))
    queries, keys, sides = queries[:, None], keys[None, :], []
    if call.diagonal is not None:
        sides.append(keys <= queries + lengths.live(call.diagonal))
    if call.lower_diagonal is not None:
        sides.append(keys >= queries + lengths.live(call.lower_diagonal))
    window = sides[0] if len(sides) == 1 else sides[0] & sides[1]
    return window if mask is None else mask & with_rank(window, mask.ndim)


def as_scores(library: Library, logits: Array, dtype: str) -> Array:
    """A bias or sinks in `dtype`. A finite one stays finite, since -inf would hide its key."""
    if library.dtype_name(logits) == "float64" != dtype:
        is_host = isinstance(logits, np.ndarray)  # JAX would narrow it on the way in
        xp, constant = (np, logits) if is_host else (library.xp, library.detached(logits))
        is_beyond = xp.isfinite(constant) & (xp.abs(constant) > _LARGEST_FLOAT32)
        with np.errstate(all="ignore") if is_host else contextlib.nullcontext():
            # The difference is 0, and lets autograd through.
            largest = xp.sign(constant) * _LARGEST_FLOAT32 + (logits - constant)
        logits = xp.where(is_beyond, largest, logits)
    return library.astype(logits, dtype)


def is_empty(library: Library, call: AttentionCall) -> bool:
    """Whether the result is surely all zeros, or has no elements."""
    return any(library.surely_equal(length, 0) for length in (call.keys, *call.shape))


def with_rank(array: Array, rank: int) -> Array:
    """With leading axes of length 1: JAX can be told to refuse operands of unequal rank."""
    return array if array.ndim >= rank else array[(*[None] * (rank - array.ndim), ...)]


def _portable(run: _Run) -> Route[_Run]:
    return Route("portable", run, "the array API standard serves this library")


def _aligned(
    library: Library, call: AttentionCall, operands: AttentionOperands
) -> AttentionOperands:
    """The operands as the definition takes them."""
    wide, rank = dtypes.accumulator(call.dtype), len(call.split_heads(call.shape))

    def align(array: Array) -> Array:
        return with_rank(split_heads(library, call, array), rank)

    Q, K, V = (align(library.astype(array, wide)) for array in operands[:3])
    mask = window_mask(library, call, None if operands.mask is None else align(operands.mask))
    bias, sinks = (a if a is None else align(as_scores(library, a, wide)) for a in operands[4:])
    return AttentionOperands(Q, K, V, mask if mask is None else with_rank(mask, rank), bias, sinks)
