"""What the kernel's routes need of a library with arrays in CPU memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.calls import LinearCall
from .._core.typing import Array, Shape


class Access:
    """As written here, for NumPy's arrays. Other libraries subclass it."""

    may_pair = False  # whether the library's own product uses the CPU's bfloat16 instructions
    # Why the kernel must not read these operands now, or None. None itself where it always may.
    obstacle: Callable[..., str | None] | None = None

    def maker(self, dtype: str) -> tuple[Callable[..., Array], Any]:
        """``(empty, dtype)`` for ``empty(shape, dtype)``, or with None for ``empty(*shape)``."""
        return np.empty, np.dtype(dtype)

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        """A maker of empty results."""
        empty, own = self.maker(dtype)
        return partial(empty, *(shape or [shape])) if own is None else partial(empty, shape, own)

    def for_any_rows(self, call: LinearCall) -> Callable[[Array], Array]:
        """A maker of the empty result for an X, whatever its leading lengths are."""
        if call.batch_ndim or len(call.x_shape) == 1:
            fixed = self.allocator(call.shape, call.dtype)
            return lambda X: fixed()
        (empty, own), outputs = self.maker(call.dtype), call.shape[len(call.x_shape) - 1 :]
        if own is None:
            return lambda X: empty(*X.shape[:-1], *outputs)
        return lambda X: empty(X.shape[:-1] + outputs, own)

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
