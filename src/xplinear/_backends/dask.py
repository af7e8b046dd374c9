"""Dask: lazy graphs in which every block takes the tuned route of its own library.

NumPy operands may accompany Dask ones, so every method here also takes NumPy arrays.
"""

import functools
from dataclasses import dataclass
from typing import Any

import array_api_compat.dask.array as xp
import dask.array as da
import numpy as np

from .. import _dtypes
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array, Shape
from . import NUMPY, backend_of, dask_graph, dask_linear, dask_shapes, dask_tasks
from .dask_attention import AttentionGraph
from .dask_graph import Grid, Operand, example_block, snapshot
from .portable import Backend
from .weights import Weights


@dataclass(frozen=True)
class Blocks:
    """Stands for the device of an array whose blocks are not NumPy's, such as CuPy's."""

    backend: Backend

    def __str__(self) -> str:
        return f"'{self.backend.library} blocks'"


class DaskBackend(Backend):
    accepts_numpy = True

    def adopt(self, argument: str, value: Any) -> Array:
        if isinstance(example_block(value), np.ma.MaskedArray):
            raise TypeError(
                f"{argument} has masked blocks, and the product would ignore their mask. Say what "
                f"masked entries count as: dask.array.ma.filled({argument}, 0)."
            )
        return value

    def may_cache(self) -> bool:
        return False  # building a graph costs far more than planning it

    def shape(self, array: Array) -> Shape:
        return dask_shapes.shape_of(array)

    def device(self, array: Array) -> Blocks | None:
        backend = backend_of(example_block(array))
        return None if backend is None or backend.name == "numpy" else Blocks(backend)

    def dtype_name(self, array: Array) -> str:
        return NUMPY.dtype_name(array)

    def dtype(self, name: str) -> Any:
        return NUMPY.dtype(name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return NUMPY.default_dtypes(None)

    def offered(self, dtype: str, device: Any) -> str:
        return dtype

    def from_numpy(self, array: Array, dtype: str, device: Blocks | None) -> Array:
        if device is None:
            return snapshot(NUMPY.astype(array, dtype))
        return da.from_array(device.backend.from_numpy(array, dtype, None), asarray=False)

    def zeros(self, shape: Shape, dtype: str, device: Blocks | None) -> Array:
        return self.from_numpy(np.zeros(shape, dtype), dtype, device)

    def astype(self, array: Array, dtype: str) -> Array:
        if self.dtype_name(array) == dtype:
            return self.detached(array)
        return _elementwise("astype", [array], (dtype,), dtype)

    def detached(self, array: Array) -> Array:
        return array if isinstance(array, da.Array) else snapshot(array)

    def copy(self, array: Array) -> Array:
        return _elementwise("copy", [array], (), self.dtype_name(array))

    def reshape(self, array: Array, shape: Shape) -> Array:
        return dask_shapes.reshaped(array, shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else array.transpose(order)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        wide = self.astype(array, _dtypes.accumulator(self.dtype_name(array)))
        # NumPy adds a block's rows one after another, which is too many for float32.
        return wide.sum(axis=axes, dtype="float64") if axes else self.copy(wide)

    def route(self, call: LinearCall) -> Route:
        reason = "each block takes its own library's route when it is computed"
        return Route("blockwise", reason, functools.partial(dask_linear.product, call))

    def resolve(
        self, call: LinearCall, route: Route, X: Array, W: Array, b: Any
    ) -> tuple[Route, str]:
        dask_graph.result_meta({"X": X, "W": W, "b": b}, 0, call.dtype)  # for its refusals
        grid = dask_linear.choose_grid(call, X, W, b)
        terms = len(grid.chunks["n"])
        finish = "bias and activation fused"
        if terms > 1:
            wide = _dtypes.accumulator(call.dtype)
            finish = f"sums of {terms} in {wide} before bias and activation"
        reason = f"{route.reason} (products: {grid.cells:,}, with {finish})"
        return route._replace(reason=reason), call.dtype

    def matmul(self, A: Array, B: Array) -> Array:
        a, b = self.shape(A), self.shape(B)
        if min(len(a), len(b)) < 2 or a[:-2] != b[:-2]:
            return super().matmul(A, B)
        dtypes = [self.dtype_name(A), self.dtype_name(B)]
        call = LinearCall(
            x_shape=a,
            w_shape=b,
            b_shape=None,
            x_dtype=dtypes[0],
            w_dtype=dtypes[1],
            b_dtype=None,
            bias="none",
            activation=None,
            layout="in_out",
            n=a[-1],
            m=b[-1],
            shape=(*a[:-1], b[-1]),
            dtype=_dtypes.accumulator(_dtypes.promote(dtypes, [], self.default_dtypes(None))),
            device=None,
        )
        return dask_linear.product(call, A, B, None)

    def activated(self, Z: Array, activation: str | None, dtype: str) -> Array:
        if activation is None:
            return self.astype(Z, dtype)
        return _elementwise("activated", [Z], (activation, dtype), dtype)

    def activation_gradient(self, Z: Array, dY: Array, activation: str) -> Array:
        return _elementwise("activation_gradient", [Z, dY], (activation,), self.dtype_name(Z))

    def to_half(self, W: Array, storage: str) -> Array:
        return self._like_blocks("to_half", W, storage)

    def from_half(self, values: Array) -> Array:
        return self._like_blocks("from_half", values)

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        if weights.backend is NUMPY:
            return self.route(call._replace(w_dtype=weights.expanded_dtype))
        return super().frozen_route(call, weights)

    def attention(self, call: AttentionCall, *operands: Array) -> Array:
        return AttentionGraph(self, call, *operands).attention()

    def attention_gradients(self, call: AttentionCall, *arguments: Any) -> tuple[Any, ...]:
        *operands, wanted = arguments
        return AttentionGraph(self, call, *operands).gradients(wanted)

    def _like_blocks(self, method: str, array: Array, *options: str) -> Array:
        """An elementwise method whose result's dtype is up to the blocks' library."""
        example = dask_tasks.apply(method, options, example_block(array))
        return _elementwise(method, [array], options, self.dtype_name(example))


def _elementwise(method: str, arrays: list[Array], options: tuple[str, ...], dtype: str) -> Array:
    """The `method` of the blocks' backend on arrays of one shape, in the first one's chunks."""
    first = arrays[0] if isinstance(arrays[0], da.Array) else snapshot(arrays[0])
    labels = [f"axis{axis}" for axis in range(first.ndim)]
    grid = Grid(dict(zip(labels, first.chunks, strict=True)))
    operands = [grid.cut(Operand(array, labels)) for array in (first, *arrays[1:])]
    meta = dask_graph.result_meta(dict(zip(("Y", "dY"), arrays, strict=False)), first.ndim, dtype)
    task = functools.partial(dask_tasks.apply, method, options)
    return grid.map(method, task, operands, meta, is_cheap=True)


BACKEND: Backend = DaskBackend("dask", xp)
