"""Frozen weights whose columns are stored in another order, on the routes that know of none."""

from .._core.calls import FrozenCall, FrozenGradientCall, RowsCall
from .._core.library import Library
from .._core.routes import Composed, Find, Route
from .._core.runs import FrozenRoute
from .._core.typing import Array, OptionalArray
from .._core.weights import Weights
from .._standard.frozen import restored


def _product(library: Library, call: FrozenCall, find: Find) -> FrozenRoute | str:
    """X is put in the weights' order."""
    if not call.weights.is_reordered:
        return ""
    stored = find(call._replace(weights=call.weights._replace(per_input=())))

    def run(X: Array, weights: Weights, b: OptionalArray) -> Array:
        with library.computing(call.product.device):
            X = library.xp.take(X, weights.per_input["order"], axis=X.ndim - 1)
        Y: Array = stored.run(X, weights, b)
        return Y

    return Route(stored.name, run, stored.reason, lambda X, *_: None if library.is_dense(X) else "")


def _result(library: Library, call: FrozenGradientCall | RowsCall, find: Find) -> Route | str:
    """The result has a column for each input, and is put in the caller's order."""
    held = call.weights
    if not held.is_reordered:
        return ""
    stored = find(call._replace(weights=held._replace(per_input=())))

    def run(*operands: Array | Weights) -> Array:
        (weights,) = (operand for operand in operands if isinstance(operand, Weights))
        return restored(library, held, stored.run(*operands), weights.per_input)

    return Route(stored.name, run, stored.reason)


PRODUCT, RESULT = Composed(_product), Composed(_result)
