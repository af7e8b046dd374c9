"""The signature of each operation's routes, so that mypy checks them. `calls` has the meanings."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

from .calls import AttentionOperands
from .routes import Route
from .typing import Array, OptionalArray
from .weights import Parts, Weights

_Bias: TypeAlias = OptionalArray | complex
# Each backend's routes take the subclass of `Weights` that its own `ArrangeRoute` made.
_Arranged: TypeAlias = Any
# An array; for frozen experts, a tuple with an entry for each.
_Experts: TypeAlias = Any


class _Decode(Protocol):
    def __call__(self, **parts: Array) -> Array: ...


class _AttentionGradient(Protocol):
    def __call__(
        self, operands: AttentionOperands, dY: Array, saved: Any = None, /
    ) -> dict[str, Array]: ...


LinearRoute: TypeAlias = Route[Callable[[Array, Array, _Bias], Array]]
FrozenRoute: TypeAlias = Route[Callable[[Array, _Arranged, OptionalArray], Array]]
RowsRoute: TypeAlias = Route[Callable[[_Arranged, Array], Array]]
EncodeRoute: TypeAlias = Route[Callable[..., Parts]]
DecodeRoute: TypeAlias = Route[_Decode]
ArrangeRoute: TypeAlias = Route[Callable[[Iterable[Parts]], Weights]]
ActivationRoute: TypeAlias = Route[Callable[[Array, Any], Array]]
AttentionRoute: TypeAlias = Route[Callable[[AttentionOperands], Array]]
AttentionGradientRoute: TypeAlias = Route[_AttentionGradient]
IndexedRoute: TypeAlias = Route[Callable[[Array, _Experts, Array, _Experts], Array]]
ExpertGradientRoute: TypeAlias = Route[
    Callable[[Array, Array, Array], tuple[OptionalArray, OptionalArray]]
]
