"""The graph of attention: one task for each block of queries, with their keys and values whole."""

import functools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import dask.array as da
import numpy as np

from .. import _dtypes
from .._calls import AttentionCall
from .._typing import Array
from . import dask_tasks
from .dask_graph import Grid, Operand, common_chunks, result_meta
from .softmax import split_heads, split_shape

if TYPE_CHECKING:
    from .portable import Backend

# The last two axes of each operand. Only the queries "L" are ever cut.
_MATRIX_LABELS = {"Q": "LD", "K": "SD", "V": "SE", "mask": "LS", "bias": "LS", "dY": "LE"}


class AttentionGraph:
    """One call. `operands` are Q, K, V, mask and bias, and for the gradients dY too."""

    def __init__(self, backend: "Backend", call: AttentionCall, *operands: Array) -> None:
        self.backend, self.call = backend, call._replace(device=None)
        self.named = dict(zip(_MATRIX_LABELS, operands, strict=False))
        shape = split_shape(call, call.shape)
        leading = [f"leading{axis}" for axis in range(len(shape) - 2)]
        self.lengths = dict(zip([*leading, "L"], shape, strict=False))
        self.operands = {}
        for name, given in self.named.items():
            array = split_heads(backend, call, given)
            labels = [*leading, *_MATRIX_LABELS[name]]
            self.operands[name] = Operand(array, () if array is None else labels[-array.ndim :])
        chunks = {label: self._chunks(label) for label in self.lengths}
        chunks.update(S=(call.keys,), D=(call.depth,), E=(call.value_depth,))
        self.grid = Grid(chunks, axes=[*self.lengths, "E"])

    def attention(self) -> Array:
        meta = result_meta(self.named, len(self.lengths) + 1, self.call.dtype)
        Y = self._map("attention", functools.partial(dask_tasks.attention, self.call), meta)
        return self.backend.reshape(Y, self.call.shape)

    def gradients(self, wanted: Sequence[bool]) -> tuple[Any, ...]:
        task = functools.partial(dask_tasks.attention_gradients, self.call, tuple(wanted))
        meta = np.empty((0,) * (len(self.lengths) + 1), _dtypes.accumulator(self.call.dtype))
        cells = self._map("attention_gradients", task, meta)
        return tuple(
            self._gradient(name, cells.map_blocks(operator.getitem, position, meta=meta))
            if wanted[position]
            else None
            for position, name in enumerate(("Q", "K", "V", "bias"))
        )

    def _gradient(self, name: str, terms: Array) -> Array:
        """The terms added up along the axes where the operand was shared between cells."""
        array, labels = self.operands[name]
        kept = [
            label if length == sum(self.grid.chunks[label]) else None
            for label, length in zip(labels, array.shape, strict=True)
        ]
        dtype = self.backend.dtype_name(array)
        finish = functools.partial(dask_tasks.rounded_total, dtype)
        total = self.grid.add_up(terms, kept, result_meta(self.named, len(kept), dtype), finish)
        return self.backend.reshape(total, self.backend.shape(self.named[name]))

    def _map(self, name: str, task: Any, meta: Array) -> Array:
        is_shifted = self.call.diagonal is not None and len(self.grid.chunks["L"]) > 1
        positions = Operand(np.arange(self.call.queries), "L") if is_shifted else Operand(None)
        operands = [self.grid.cut(operand) for operand in (positions, *self.operands.values())]
        return self.grid.map(name, task, operands, meta)

    def _chunks(self, label: str) -> tuple[Any, ...]:
        """Cut wherever Q, K or V is; where they are all NumPy arrays, wherever the others are."""
        for names in (("Q", "K", "V"), tuple(self.operands)):
            found = [
                chunks
                for array, labels in map(self.operands.__getitem__, names)
                if isinstance(array, da.Array)
                for own, chunks in zip(labels, array.chunks, strict=True)
                if own == label and sum(chunks) == self.lengths[label]
            ]
            if found:
                return common_chunks(found)
        return (self.lengths[label],)
