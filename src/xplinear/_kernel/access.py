"""What the kernel's routes need of a library with arrays in CPU memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.calls import LinearCall
from .._core.typing import Array, OwnArray, Shape


class Access:
    """As written here, for NumPy's arrays. Other libraries subclass it."""

    may_pair = False  # whether the library's own product uses the CPU's bfloat16 instructions
    # Why the kernel must not read these operands now, or None. None itself where it always may.
    obstacle: Callable[..., str | None] | None = None

    def maker(self, dtype: str) -> tuple[Callable[..., OwnArray], Any, bool]:
        """How the kernel allocates: ``empty``, its dtype, and whether strides precede that."""
        return np.empty, np.dtype(dtype), False

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        """A maker of empty results."""
        empty: Callable[..., OwnArray] = np.empty
        return partial(empty, shape, np.dtype(dtype))

    def for_any_rows(self, call: LinearCall) -> Callable[[Array], Array]:
        """A maker of the empty result for an X, whatever its leading lengths are."""
        usual = self.allocator(call.shape, call.dtype)
        x_shape, outputs, dtype = call.x_shape, call.shape[len(call.x_shape) - 1 :], call.dtype
        if call.batch_ndim:
            return lambda X: usual()

        def empty(X: Array) -> Array:
            shape = X.shape
            return usual() if shape == x_shape else self.allocator((*shape[:-1], *outputs), dtype)()

        return empty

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
