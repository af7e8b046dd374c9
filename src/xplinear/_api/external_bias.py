"""A frozen layer's weights with a bias and an activation given for one call.

A converted torch module keeps its bias as a parameter, which may change between any two calls.
"""

from collections.abc import Sequence
from typing import Any

from .._core.typing import OwnArray as Array
from .._dispatch import is_dynamo_tracing
from .._plan import cache
from .._plan.frozen.plan import FrozenState, plan_frozen
from .._standard.activations import Activation
from .layers import FrozenLinear

_FAST_PATH = cache.FastPath(3, cache.Free.FROZEN_ROWS)
# ``repeat(X, layer._weights, b, layer._key, activation)``: what `call_with` has done before, with
# no Python, or None. Not for use while torch.compile traces.
repeat = _FAST_PATH.repeat


def call_with(layer: FrozenLinear, X: Array, b: Array, activation: Activation | None) -> Array:
    """``activation(layer(X) + b)`` in one pass, or None if the caller must take the steps.

    `layer` has neither of its own.
    """
    own, weights = layer._state, layer._weights
    if is_dynamo_tracing():
        if own.compiled is None or not _is_one_for_each_output(b, layer):
            return None
        return own.compiled(X, weights, b, activation, own.dtype)
    Y = repeat(X, weights, b, layer._key, activation)
    if Y is not None:
        return Y
    if not (weights.arrangement.backend.library.may_cache() and _is_one_for_each_output(b, layer)):
        return None
    is_own = b is None and activation is None
    state = own if is_own else FrozenState(weights, own.like, b, activation, None)
    plan, operand = plan_frozen(X, state)
    if cache.find(state.key, X, state.like, b) is plan:
        _FAST_PATH.keep(plan.route, X, weights, b, layer._key, activation, rows=plan.call.rows)
    return plan.route.run(operand, weights, b)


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


def _is_one_for_each_output(b: Array, layer: FrozenLinear) -> bool:
    return b is None or (b.is_cpu and b.shape == (layer.out_features,))
