"""Frozen weights whose columns are stored in another order, on the routes that know of none."""

from typing import Any

from .._core.calls import FrozenCall, RowsCall
from .._core.library import Library
from .._core.routes import Composed, Find, Route
from .._core.weights import Weights
from .._standard.frozen import restored


def _route(library: Library, call: FrozenCall | RowsCall, find: Find) -> Route | str:
    held = call.weights
    if not held.is_reordered:
        return ""
    stored = find(call._replace(weights=held._replace(per_input=())))

    def ordering_inputs(X: Any, weights: Weights, b: Any) -> Any:
        with library.computing(held.device):
            X = library.xp.take(X, weights.per_input["order"], axis=X.ndim - 1)
        return stored.run(X, weights, b)

    def ordering_result(*operands: Any) -> Any:
        weights = operands[isinstance(call, FrozenCall)]
        return restored(library, held, stored.run(*operands), weights.per_input)

    if isinstance(call, RowsCall) or call.is_gradient:  # which have a column for each input
        return Route(stored.name, ordering_result, stored.reason)
    route = Route(stored.name, ordering_inputs, stored.reason)
    return route._replace(guard=lambda X, *_: None if library.is_dense(X) else "")


REORDERED = Composed(_route)
