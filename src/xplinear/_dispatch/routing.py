"""Which of a backend's routes takes a call."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast, overload

from .._core import calls, runs
from .._core.indexed import ExpertGradientCall, IndexedCall
from .._core.routes import Backend, Candidate, Composed, Route
from .._core.settings import PORTABLE
from .._core.typing import Array
from .._core.weights import Weights
from .._standard import frozen, indexed
from .._standard import routes as standard

_DEFINITIONS: dict[type, Candidate | Composed] = {
    calls.LinearCall: standard.linear_route,
    calls.FrozenCall: Composed(frozen.frozen_route),
    calls.RowsCall: Composed(frozen.rows_route),
    calls.EncodeCall: standard.encode_route,
    calls.DecodeCall: standard.decode_route,
    calls.ArrangeCall: standard.arrange_route,
    calls.ActivationCall: standard.activation_route,
    calls.AttentionCall: standard.attention_route,
    calls.AttentionGradientCall: standard.attention_gradient_route,
    IndexedCall: Composed(indexed.indexed_route),
    ExpertGradientCall: Composed(indexed.expert_gradient_route),
}


@overload
def route(backend: Backend, call: calls.LinearCall) -> runs.LinearRoute: ...
@overload
def route(backend: Backend, call: calls.FrozenCall) -> runs.FrozenRoute: ...
@overload
def route(backend: Backend, call: calls.RowsCall) -> runs.RowsRoute: ...
@overload
def route(backend: Backend, call: calls.EncodeCall) -> runs.EncodeRoute: ...
@overload
def route(backend: Backend, call: calls.DecodeCall) -> runs.DecodeRoute: ...
@overload
def route(backend: Backend, call: calls.ArrangeCall) -> runs.ArrangeRoute: ...
@overload
def route(backend: Backend, call: calls.ActivationCall) -> runs.ActivationRoute: ...
@overload
def route(backend: Backend, call: calls.AttentionCall) -> runs.AttentionRoute: ...
@overload
def route(backend: Backend, call: calls.AttentionGradientCall) -> runs.AttentionGradientRoute: ...
@overload
def route(backend: Backend, call: IndexedCall) -> runs.IndexedRoute: ...
@overload
def route(backend: Backend, call: ExpertGradientCall) -> runs.ExpertGradientRoute: ...
def route(backend: Backend, call: Any) -> Route:
    """The first of the backend's routes that takes `call`, or else the definition."""
    candidates = backend.candidates.get(type(call), ())
    if not (PORTABLE and backend.library.is_dense_in_memory):
        return _first(backend, call, candidates)
    definition = _definition(backend, call)._replace(reason="XPLINEAR_PORTABLE=1 asks for it")
    if not isinstance(call, calls.LinearCall):
        return definition

    def guard(*operands: Any) -> str | None:
        return None if all(map(backend.library.is_dense, operands)) else "an operand is not dense"

    return _guarded(definition._replace(guard=guard), _first(backend, call, candidates))


def resolve(route: Route, *operands: Any) -> Route:
    """The route that `route.run` would end up on with these operands, now, and its full reason."""
    while route.guard is not None and route.otherwise is not None:
        why = route.guard(*operands)
        if why is None:
            break
        route = route.otherwise._replace(reason=why or route.reason or route.otherwise.reason)
    if route.details is None:
        return route
    return route._replace(reason=f"{route.reason} ({route.details(*operands)})")


def decoded(weights: Weights, rows: slice | None = None) -> Array:
    """The values that a frozen layer computes with. Not to be changed: they may be no copy."""
    backend = weights.arrangement.backend
    return frozen.decoder(backend.library, weights.arrangement, partial(_part, backend))(
        weights, rows
    )


def _first(backend: Backend, call: Any, candidates: Sequence[Candidate | Composed]) -> Route:
    declined = ""
    unsuited: tuple[Any, ...] = ()
    for position, candidate in enumerate(candidates):
        found = _asked(backend, call, candidate)
        if not isinstance(found, str) and found.unsuited:
            unsuited += found.unsuited
            found = found.why_unsuited(call.rows) or found
        if isinstance(found, str):
            declined = found or declined
            continue
        if found.guard is not None:
            otherwise = _first(backend, call, candidates[position + 1 :])
            found, unsuited = _guarded(found, otherwise), unsuited + otherwise.unsuited
        return found._replace(reason=found.reason or declined, unsuited=unsuited)
    last = _definition(backend, call)
    return last._replace(reason=declined or last.reason, unsuited=unsuited)


def _guarded(first: Route, otherwise: Route) -> Route:
    def either(usual: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *operands: (usual if guard(*operands) is None else fallback)(*operands)

    guard: Any = first.guard
    shortcut = first.shortcut
    if shortcut is not None and shortcut.run is not None:
        fallback = otherwise.shortcut and otherwise.shortcut.run
        shortcut = shortcut._replace(run=either(shortcut.run, fallback or (lambda *_: None)))
    run = either(first.run, otherwise.run)
    return first._replace(run=run, otherwise=otherwise, shortcut=shortcut)


def _part(backend: Backend, call: Any) -> Route:
    """A route for another to be made of, which must not inherit what serves only this call."""
    found: Any = route(backend, call)
    part: Route = found._replace(shortcut=None, unsuited=())
    return part


def _asked(backend: Backend, call: Any, candidate: Candidate | Composed) -> Route | str:
    if isinstance(candidate, Composed):
        return candidate.candidate(backend.library, call, partial(_part, backend))
    return candidate(backend.library, call)


def _definition(backend: Backend, call: Any) -> Route:
    return cast("Route", _asked(backend, call, _DEFINITIONS[type(call)]))
