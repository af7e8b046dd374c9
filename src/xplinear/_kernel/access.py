"""What the kernel's routes need of a library with arrays in CPU memory."""

from collections.abc import Callable
from typing import Any

from .._core.typing import Array, Shape


class Access:
    """As written here, for arrays with the buffer protocol. Other libraries subclass it."""

    may_pair = False  # whether the library's own product uses the CPU's bfloat16 instructions
    # Why the kernel must not read these operands now, or None. None itself where it always may.
    obstacle: Callable[..., str | None] | None = None

    def __init__(self, allocator: Callable[[Shape, str], Callable[[], Array]]) -> None:
        self.allocator = allocator  # from a shape and a dtype to a maker of empty results

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the kernel, for this library's arrays."""
        return function

    def each(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """A tuple of arrays or None, as an adapted function takes it."""
        return arrays

    def buffer(self, array: Array) -> Any:
        """The array's memory, with its shape and strides, under the buffer protocol."""
        return array

    def writable_buffer(self, array: Array) -> Any:
        """As `buffer`, for an array that `allocator` has just made."""
        return self.buffer(array)
