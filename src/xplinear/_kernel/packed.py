"""Frozen weights in the kernel's own packing, whose layout only the kernel knows."""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.calls import ArrangeCall
from .._core.typing import Array
from .._core.weights import Arrangement, Parts, Weights
from . import ABSENCE, ISA, native
from .access import Access

_CACHE_LINE = 64
_PACKING = threading.Lock()


def format_name(weights: Arrangement) -> str:
    """Weights that are kept as they are go by their dtype."""
    return weights.format.name or weights.decoded_dtype


def why_not_packed(weights: Arrangement) -> str:
    if ISA is None:
        return ABSENCE
    if weights.decoded_dtype not in dtypes.REALS or format_name(weights) not in native.FORMATS:
        return f"the kernel cannot read {format_name(weights)} weights"
    return "the weights are empty" if 0 in weights.shape else ""


class PackedWeights(Weights):
    """Parts that it may keep are packed when the kernel first needs them."""

    def __init__(self, access: Access, call: ArrangeCall, blocks: Iterable[Parts]) -> None:
        self.arrangement, self._access = call.weights._replace(is_packed=True), access
        self._code = native.FORMATS.index(format_name(call.weights))
        self._waiting: tuple[Parts, list[Any]] | None = None
        if call.may_keep:
            (parts,) = blocks
            self._waiting = parts, self._buffers(parts)
        else:
            self._pack(map(self._buffers, blocks))

    @functools.cached_property
    def memory(self) -> Array:
        with _PACKING:
            if self._waiting is not None:
                self._pack([self._waiting[1]])
                self._waiting = None
        return vars(self)["memory"]

    def parts(self, rows: slice | None = None) -> Parts:
        waiting = self._waiting
        if waiting is not None:
            return Weights(self.arrangement, waiting[0]).parts(rows)
        start, stop = (0, self.arrangement.shape[0]) if rows is None else (rows.start, rows.stop)
        names = [name for name, _ in self.arrangement.parts]
        return dict(zip(names, self._unpack(start, stop), strict=True))

    def _buffers(self, parts: Parts) -> list[Any]:
        return [self._access.buffer(parts[name]) for name, _ in self.arrangement.parts]

    def _pack(self, blocks: Iterable[list[Any]]) -> None:
        size = native.packed_size(self._code, *self.arrangement.shape)
        # NumPy asks for huge pages, which streaming needs, but aligns to 16 bytes only.
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        memory = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
        row = 0
        for buffers in blocks:
            native.pack(self._code, memory, *self.arrangement.shape, row, *buffers)
            row += len(buffers[0])
        self._hold(memory)

    def _hold(self, memory: Array) -> None:
        self.memory = memory

    def _unpack(self, start: int, stop: int) -> list[Array]:
        parts = [np.empty((stop - start, p.columns), p.dtype) for _, p in self.arrangement.parts]
        native.unpack(self._code, self.memory, *self.arrangement.shape, start, *parts)
        return parts
