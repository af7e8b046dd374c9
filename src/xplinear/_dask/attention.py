"""The graph of attention: one task for each block of queries, with their keys and values whole."""

import functools
import operator
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.calls import AttentionCall, AttentionOperands
from .._core.library import Library
from .._core.typing import OwnArray as Array
from .._standard.routes import split_heads
from . import tasks
from .graph import Grid, Operand, chunks_along, result_meta

# The last two axes of each operand. Only the queries "L" are ever cut.
_MATRIX_LABELS = {
    "Q": "LD",
    "K": "SD",
    "V": "SE",
    "mask": "LS",
    "bias": "LS",
    "sinks": "LS",
    "dY": "LE",
}


class AttentionGraph:
    """One call, with `dY` for its gradients."""

    def __init__(
        self, library: Library, call: AttentionCall, operands: AttentionOperands, dY: Array = None
    ) -> None:
        self.library, self.call = library, call._replace(device=None)
        named = {**operands.named(), "dY": dY}
        self.named = {name: array for name, array in named.items() if array is not None}
        shape = call.split_heads(call.shape)
        leading = [f"leading{axis}" for axis in range(len(shape) - 2)]
        self.lengths = dict(zip([*leading, "L"], shape, strict=False))
        self.operands = {}
        for name, given in self.named.items():
            array = split_heads(library, call, given)
            labels = [*leading, *_MATRIX_LABELS[name]]
            self.operands[name] = Operand(array, labels[-array.ndim :])
        chunks = {label: self._chunks(label) for label in self.lengths}
        chunks.update(S=(call.keys,), D=(call.depth,), E=(call.value_depth,))
        self.grid = Grid(chunks, axes=[*self.lengths, "E"])

    def attention(self) -> Array:
        meta = result_meta(self.named, len(self.lengths) + 1, self.call.dtype)
        task = functools.partial(tasks.attention, self.call, tuple(self.named))
        Y = self._map("attention", task, meta)
        return self.library.reshape(Y, self.call.shape)

    def gradients(self, wanted: tuple[str, ...]) -> dict[str, Array]:
        task = functools.partial(tasks.attention_gradients, self.call, wanted, tuple(self.named))
        meta = np.empty((0,) * (len(self.lengths) + 1), dtypes.accumulator(self.call.dtype))
        cells = self._map("attention_gradients", task, meta)
        return {
            name: self._gradient(name, cells.map_blocks(operator.getitem, position, meta=meta))
            for position, name in enumerate(wanted)
        }

    def _gradient(self, name: str, terms: Array) -> Array:
        """The terms added up along the axes where the operand was shared between cells."""
        array, labels = self.operands[name]
        kept = [
            label if length == sum(self.grid.chunks[label]) else None
            for label, length in zip(labels, array.shape, strict=True)
        ]
        dtype = self.library.dtype_name(array)
        finish = functools.partial(tasks.rounded_total, dtype)
        total = self.grid.add_up(terms, kept, result_meta(self.named, len(kept), dtype), finish)
        return self.library.reshape(total, self.library.shape(self.named[name]))

    def _map(self, name: str, task: Any, meta: Array) -> Array:
        has_window = self.call.diagonal is not None or self.call.lower_diagonal is not None
        is_shifted = has_window and len(self.grid.chunks["L"]) > 1
        positions = Operand(np.arange(self.call.queries), "L") if is_shifted else Operand(None)
        operands = [self.grid.cut(operand) for operand in (positions, *self.operands.values())]
        return self.grid.map(name, task, operands, meta)

    def _chunks(self, label: str) -> tuple[Any, ...]:
        """Cut wherever Q, K or V is; where they are all NumPy arrays, wherever the others are."""
        length, operands = self.lengths[label], list(self.operands.values())
        found = chunks_along(label, length, operands[:3]) or chunks_along(label, length, operands)
        return found or (length,)
