"""Routes: the ways to compute a call. The first of a backend's candidates that takes it wins."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias

from .library import Library

if TYPE_CHECKING:  # Python's own TypeVar has no default before 3.13
    from typing_extensions import TypeVar

    Run = TypeVar("Run", bound=Callable[..., Any], default=Callable[..., Any], covariant=True)
else:
    from typing import TypeVar

    Run = TypeVar("Run")

ANY_ROWS = range(sys.maxsize)


class Unsuited(NamedTuple):
    """Numbers of rows that a route leaves to the next one."""

    rows: range
    reason: str


class Shortcut(NamedTuple):
    """How a route serves the calls that differ from its own only in their rows, or their keys."""

    # Of the operands as the user gave them. The dispatcher guards it with the route's guard, and
    # it then gives None where no next route has a shortcut.
    run: Callable[..., Any] | None = None
    # Gives None, or an operation with which the kernel makes the call itself. That is tried first.
    bind: Callable[..., Any] | None = None


class Route(NamedTuple, Generic[Run]):
    """One way to compute a call. `guard` and `details` take the arguments of `run`.

    `runs` names the type of each operation's routes. A bare `Route` may be any operation's.
    """

    name: str
    run: Run
    # Why it is a good choice. If empty, the reason why the route before it declined.
    reason: str = ""
    # Why it must decline these very operands, or None: for state that no plan can hold, such as
    # autograd's. If empty, its own `reason` passes on. The dispatcher puts the next in `otherwise`.
    guard: Callable[..., str | None] | None = None
    otherwise: "Route | None" = None
    shortcut: Shortcut | None = None
    # A product's candidate that precedes a shortcut says this instead of declining by the rows, so
    # that the cache knows how far a plan reaches. The dispatcher adds the other candidates'.
    unsuited: tuple[Unsuited, ...] = ()
    # What `explain` adds to the reason.
    details: Callable[..., str] | None = None
    # `run`, which also gives what spares the gradients work; or None if it cannot now.
    saving: Callable[..., tuple[Any, Any] | None] | None = None

    def why_unsuited(self, rows: int | None) -> str:
        return next((each.reason for each in self.unsuited if (rows or 0) in each.rows), "")

    def rows_like(self, rows: int) -> range:
        """The numbers of rows for which every candidate decides as it does for this one."""
        edges = [edge for each in self.unsuited for edge in (each.rows.start, each.rows.stop)]
        first = max((edge for edge in edges if edge <= rows), default=0)
        return range(first, min((edge for edge in edges if edge > rows), default=ANY_ROWS.stop))


# From a library and a call to a route, or to the reason for declining.
Candidate: TypeAlias = Callable[[Library, Any], Route | str]
# From a call to the route that the same backend has for it.
Find: TypeAlias = Callable[[Any], Route]


class Composed(NamedTuple):
    """A candidate whose route is made of those of other calls."""

    candidate: Callable[[Library, Any, Find], Route | str]


class Backend:
    """A library, and its candidates for each type of call, the best first."""

    def __init__(
        self,
        library: Library,
        candidates: Mapping[type, Sequence[Candidate | Composed]],
        compiled_layer: Callable[..., Any] | None = None,
    ) -> None:
        self.library = library
        self.candidates = candidates
        # (X, packed weights, b, activation, their dtype) → Y, or None where the call needs a plan.
        # At every call, torch.compile checks each function and constant that it once traced.
        self.compiled_layer = compiled_layer
