"""Type names shared by the package."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

# An array of whichever library the call is on.
Array: TypeAlias = Any
# A module, such as `numpy`, that follows the array API standard.
Namespace: TypeAlias = Any
# None stands for a length that a lazy array does not know yet.
Shape: TypeAlias = tuple[Any, ...]

Layout: TypeAlias = Literal["out_in", "in_out"]
Causal: TypeAlias = bool | Literal["lower_right", "upper_left"]


class NativeArray(Protocol):
    """What sets a library's own array apart from a list, a table or a sparse matrix."""

    @property
    def dtype(self) -> Any: ...
    def __matmul__(self, other: Any, /) -> Any: ...
    def __bool__(self) -> bool: ...
    def __complex__(self) -> complex: ...


ArrayT = TypeVar("ArrayT", bound=NativeArray)


class Pullback(Protocol):
    """Maps the gradient of a result to the gradients of its operands."""

    def __call__(self, dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]: ...
