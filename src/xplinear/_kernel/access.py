"""What the kernel's routes need of a library with arrays in CPU memory."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.calls import LinearCall
from .._core.routes import Unsuited
from .._core.typing import Array, OwnArray, Shape
from . import native


def recycling_empty() -> Callable[..., OwnArray]:
    """`np.empty` of a shape and a dtype, which uses the memory of its freed arrays again."""
    table = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    empty: Callable[..., OwnArray] = native.bind_recycling(np.empty, table)
    return empty


_empty: Callable[..., OwnArray] = np.empty if native is None else recycling_empty()


class Access:
    """As written here, for NumPy's arrays. Other libraries subclass it."""

    may_pair = False  # whether the library's own product uses the CPU's bfloat16 instructions
    # Why the kernel must not read these operands now, or None. None itself where it always may.
    guard: Callable[..., str | None] | None = None

    def left_to_library(self, call: LinearCall) -> tuple[Unsuited, ...]:
        """The rows for which the library's own product has better instructions than the kernel."""
        return ()

    def maker(self, dtype: str) -> dict[str, Any]:
        """The options with which an operation allocates its result."""
        return {"empty": _empty, "dtype": np.dtype(dtype)}

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        """A maker of empty results."""
        return partial(_empty, shape, np.dtype(dtype))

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
