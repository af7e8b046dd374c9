"""Type names shared by the package."""

from collections.abc import Iterable
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

# An array of whichever library the call is on.
Array: TypeAlias = Any
OptionalArray: TypeAlias = Any
# An array of a known library, for code that uses more of its members than the standard has.
OwnArray: TypeAlias = Any
# A module, such as `numpy`, that follows the array API standard.
Namespace: TypeAlias = Any
# None stands for a length that a lazy array does not know yet.
Shape: TypeAlias = tuple[Any, ...]

Layout: TypeAlias = Literal["out_in", "in_out"]
Causal: TypeAlias = bool | Literal["lower_right", "upper_left"]


class _TorchDtype(Protocol):
    @property
    def is_floating_point(self) -> bool: ...


class _MlxDtype(Protocol):
    @property
    def size(self) -> int: ...


class NativeArray(Protocol):
    """An X whose type the result has: not a list, a table or a sparse matrix.

    Nor is it a NumPy array of integers, whose type names a dtype that floating weights replace.
    """

    @property
    def dtype(self) -> "np.dtype[np.inexact[Any]] | _TorchDtype | _MlxDtype": ...
    def __matmul__(self, other: Any, /) -> Any: ...
    def __bool__(self) -> bool: ...
    def __complex__(self) -> complex: ...


ArrayT = TypeVar("ArrayT", bound=NativeArray)


class Pullback(Protocol):
    """Maps the gradient of a result to the gradients of its operands."""

    def __call__(self, dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]: ...
