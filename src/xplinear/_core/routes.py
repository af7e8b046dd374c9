"""Routes: the ways to compute a call. A backend lists offers, and the first that takes it wins."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from .library import Library


class Route(NamedTuple):
    """One way to compute a call. `obstacle` and `details` take the arguments of `run`."""

    name: str
    run: Callable[..., Any]
    # Why it is a good choice. If empty, the reason why the route before it declined.
    reason: str = ""
    # Why it must decline these very operands, or None: for state that no plan can hold, such as
    # autograd's. If empty, its own `reason` passes on. The dispatcher puts the next in `otherwise`.
    obstacle: Callable[..., str | None] | None = None
    otherwise: "Route | None" = None
    # From `run`, as the dispatcher has guarded it, and the next route's, to a quicker function
    # that may fall back on them.
    shortcut: Callable[..., Callable[..., Any]] | None = None
    # Attention's: from the operands to a function of (Q, K, V, mask, bias) that serves every call
    # with their fingerprint, or to None. That function gives None where `run` must decide.
    bind: Callable[..., Callable[..., Any] | None] | None = None
    # What `explain` adds to the reason.
    details: Callable[..., str] | None = None


# From a library and a call to a route, or to the reason for declining.
Offer: TypeAlias = Callable[[Library, Any], Route | str]
# From a call to the route that the same backend has for it.
Find: TypeAlias = Callable[[Any], Route]


class Composed(NamedTuple):
    """An offer whose route is made of those of other calls."""

    offer: Callable[[Library, Any, Find], Route | str]


class Backend:
    """A library, and its offers for each type of call, the best first."""

    def __init__(
        self,
        library: Library,
        offers: Mapping[type, Sequence[Offer | Composed]],
        compiled_layer: Callable[..., Any] | None = None,
    ) -> None:
        self.library = library
        self.offers = offers
        # (X, packed weights, b, activation, their dtype) → Y, or None where the call needs a plan.
        # At every call, torch.compile checks each function and constant that it once traced.
        self.compiled_layer = compiled_layer
