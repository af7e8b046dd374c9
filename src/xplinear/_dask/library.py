"""Dask's primitives. NumPy operands may accompany Dask ones, so each also takes NumPy arrays."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from .._backends.numpy.library import NumPyLike
from .._core import dtypes, views
from .._core.library import Library
from .._core.typing import OwnArray as Array
from .._core.typing import Shape
from .._dispatch import NUMPY, backend_of
from . import graph, shapes, tasks
from .graph import Grid, Operand, example_block, snapshot

_NUMPY = NUMPY.library


@dataclass(frozen=True)
class Blocks:
    """Stands for the device of an array whose blocks are not NumPy's, such as CuPy's."""

    library: Library

    def __str__(self) -> str:
        return f"'{self.library.title} blocks'"


class DaskLibrary(NumPyLike):
    accepts_numpy = True
    is_dense_in_memory = False

    def adopt(self, argument: str, value: Any) -> Array:
        if isinstance(example_block(value), np.ma.MaskedArray):
            raise TypeError(
                f"{argument} has masked blocks, and the product would ignore their mask. Say what "
                f"masked entries count as: dask.array.ma.filled({argument}, 0)."
            )
        return value

    def signature(self, X: Any, W: Any, b: Any) -> None:
        return None  # building a graph costs far more than planning it

    def pinned(self, array: Array) -> Array:
        return array.copy()  # of the graph's handle

    def tied(self, base: Array, there: views.Change, back: views.Change) -> Array:
        return views.tied(base, there, back) if isinstance(base, da.Array) else there(base)

    def checked(self, index: Array, count: int, check: Callable[..., None]) -> Array:
        return elementwise("checked", functools.partial(tasks.checked, check), [index], "int64")

    def shape(self, array: Array) -> Shape:
        return shapes.shape_of(array)

    def device(self, array: Array) -> Blocks | None:
        backend = backend_of(example_block(array))
        return (
            None if backend is None or backend.library.name == "numpy" else Blocks(backend.library)
        )

    def can_read(self, array: Array) -> bool:
        return not isinstance(array, da.Array)

    def integers(self, vector: Array) -> list[int]:
        return super().integers(vector.compute())

    def expanded_at_once(self, device: Any) -> int:
        return sys.maxsize  # the chunks bound it

    def holder_of(self, half: str, device: Blocks | None) -> str:
        return (_NUMPY if device is None else device.library).holder_of(half, None)

    def to_numpy(self, array: Array) -> Array:
        whole = array.compute() if isinstance(array, da.Array) else array
        backend = backend_of(whole) or NUMPY
        return backend.library.to_numpy(backend.library.copy(whole))

    def from_numpy(self, array: Array, dtype: str, device: Blocks | None) -> Array:
        if device is None:
            return snapshot(_NUMPY.astype(array, dtype))
        return da.from_array(device.library.from_numpy(array, dtype, None), asarray=False)

    def zeros(self, shape: Shape, dtype: str, device: Blocks | None) -> Array:
        return self.from_numpy(np.zeros(shape, dtype), dtype, device)

    def astype(self, array: Array, dtype: str) -> Array:
        if self.dtype_name(array) == dtype:
            return self.detached(array)
        return _on_blocks("astype", array, dtype, dtype)

    def reinterpret(self, array: Array, dtype: str) -> Array:
        return _on_blocks("reinterpret", array, dtype, dtype)

    def can_fill(self, like: Array) -> bool:
        return False

    def detached(self, array: Array) -> Array:
        return array if isinstance(array, da.Array) else snapshot(array)

    def copy(self, array: Array) -> Array:
        return _on_blocks("copy", array, self.dtype_name(array))

    def reshape(self, array: Array, shape: Shape) -> Array:
        return shapes.reshaped(array, shape)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        wide = self.astype(array, dtypes.accumulator(self.dtype_name(array)))
        # NumPy adds a block's rows one after another, which is too many for float32.
        return wide.sum(axis=axes, dtype="float64") if axes else self.copy(wide)


def elementwise(name: str, task: Callable[..., Any], arrays: Sequence[Array], dtype: str) -> Array:
    """``task(*blocks)`` on arrays of one shape, in the first one's chunks. None is left out."""
    arrays = [array for array in arrays if array is not None]
    first = arrays[0] if isinstance(arrays[0], da.Array) else snapshot(arrays[0])
    labels = [f"axis{axis}" for axis in range(first.ndim)]
    grid = Grid(dict(zip(labels, first.chunks, strict=True)))
    operands = [grid.cut(Operand(array, labels)) for array in (first, *arrays[1:])]
    meta = graph.result_meta(dict(zip(("Y", "dY"), arrays, strict=False)), first.ndim, dtype)
    return grid.map(name, task, operands, meta, is_cheap=True)


def _on_blocks(primitive: str, array: Array, dtype: str, *options: str) -> Array:
    return elementwise(
        primitive, functools.partial(tasks.primitive, primitive, options), [array], dtype
    )
