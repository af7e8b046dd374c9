"""A frozen layer's weights with a bias given for one call.

A converted torch module keeps its bias as a parameter, which may change between any two calls.
"""

from collections.abc import Sequence
from typing import Any

from .._core.typing import OwnArray as Array
from .._dispatch import is_dynamo_tracing
from .._plan.frozen.plan import FROZEN, plan_frozen
from .layers import FrozenLinear


def call_with(layer: FrozenLinear, X: Array, b: Array) -> Array:
    """``layer(X) + b`` in one pass, for a layer with no bias; None if the caller must add it."""
    own, weights = layer._state, layer._weights
    if b is not None and not (b.is_cpu and b.shape == (layer.out_features,)):
        return None
    if is_dynamo_tracing():
        return own.compiled and own.compiled(X, weights, b, None, own.dtype)
    if not weights.arrangement.backend.library.may_cache():
        return None
    Y = FROZEN.repeat(X, weights, b, layer._key)
    if Y is not None:
        return Y
    plan, X = plan_frozen(X, own, b)
    return plan.route.run(X, weights, b)


def dtype_of(layer: FrozenLinear) -> Any:
    """That of the weights that were frozen."""
    return layer._state.like.dtype


def memory_of(layers: Sequence[FrozenLinear]) -> tuple[list[Array], str]:
    """The tensors that hold the weights, and for a lone layer how torch's operators read them."""
    held: list[Any] = [layer._weights for layer in layers]
    if not held[0].arrangement.is_packed:
        return [part for W in held for part in (W.parts() | W.per_input).values()], ""
    is_for_operators = len(layers) == 1 and layers[0]._state.compiled is not None
    return [weights.tensor for weights in held], held[0].packing * is_for_operators
