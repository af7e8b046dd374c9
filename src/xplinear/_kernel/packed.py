"""Frozen weights in the kernel's own packing, whose layout only the kernel knows."""

import os
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.calls import ArrangeCall
from .._core.typing import OwnArray
from .._core.weights import BALANCE, Arrangement, Parts, Weights
from . import ABSENCE, ISA, native
from .access import Access

_FEW_OUTPUTS = 4
_BALANCE_STEP = 64  # the kernel's copies of the two vectors are padded to a multiple of this

_packing = threading.Lock()


def _renew_lock() -> None:
    """A forked child lacks the thread that held it, and packs that thread's weights again."""
    global _packing  # noqa: PLW0603
    _packing = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def format_of(weights: Arrangement) -> dict[str, Any]:
    """As the kernel takes it."""
    name, numbers = weights.kernel_name, weights.format.parameters
    if name == "int8" and (weights.quantize_inputs or weights.shape[0] <= _FEW_OUTPUTS):
        # Its parts are those of "affine8", whose packing suits the integer tiles and few outputs.
        name, numbers = "affine8", (native.INT8_GROUP,)
    parameters = dict(zip(("group", "zero", "has_offsets"), numbers, strict=False))
    return {"name": name, "is_balanced": weights.is_balanced, **parameters}


def options(weights: Arrangement) -> dict[str, Any]:
    """Those of an operation on these weights."""
    return {"format": format_of(weights), "quantize_inputs": bool(weights.quantize_inputs)}


def why_unreadable(weights: Arrangement) -> str:
    """Why the kernel cannot compute with these weights as they are held; empty if it can."""
    if weights.is_reordered:
        return "the weights' inputs are reordered"
    unpacked = "" if weights.is_packed else "the weights are not packed for the kernel"
    return why_not_packed(weights) or unpacked


def why_not_packed(weights: Arrangement) -> str:
    if ISA is None:
        return ABSENCE
    if weights.decoded_dtype not in dtypes.REALS or weights.kernel_name not in native.FORMATS:
        return f"the kernel cannot read {weights.kernel_name} weights"
    return "the weights are empty" if 0 in weights.shape else ""


class _PackedWhenRead:
    """Hidden by the instance's own attribute once that is set, so later reads run no Python.

    Python 3.11's `cached_property` would do that under a lock of its own, which a fork keeps shut.
    """

    def __get__(self, weights: "PackedWeights | None", owner: type | None = None) -> Any:
        if weights is None:
            return self
        with _packing:
            if weights._waiting is not None:
                weights._pack([weights._waiting[1]])
                weights._waiting = None
        return vars(weights)["memory"]


class PackedWeights(Weights):
    """Parts that it may keep are packed when the kernel first needs them."""

    memory: Any = _PackedWhenRead()

    def __init__(self, access: Access, call: ArrangeCall, blocks: Iterable[Parts]) -> None:
        self.arrangement, self._access = call.weights._replace(is_packed=True), access
        self.per_input = call.per_input
        self._format = format_of(call.weights)
        size = native.packed_size(self._format, *self.arrangement.shape)
        # NumPy asks for huge pages, which streaming needs, but aligns to 16 bytes only. No page
        # is touched until the weights are packed.
        memory = np.empty(size + native.CACHE_LINE, np.uint8)
        self._reserved = memory[-memory.ctypes.data % native.CACHE_LINE :][:size]
        self._balance = [access.buffer(call.per_input[n]) for n in BALANCE if n in call.per_input]
        self._waiting: tuple[Parts, list[Any]] | None = None
        if call.may_keep:
            (parts,) = blocks
            self._waiting = parts, self._buffers(parts)
        else:
            self._pack(map(self._buffers, blocks))

    @property
    def nbytes(self) -> int:
        """Some quantized formats are packed wider than their parts."""
        held = self.arrangement
        is_plain_int8 = held.format.name == "int8" and not held.quantize_inputs
        if is_plain_int8 or self._format["name"] in dtypes.REALS:
            return held.nbytes
        m, n = held.shape
        band, vectors = (native.packed_size(self._format, rows, n) for rows in (native.BAND, 0))
        return int((band - vectors) * m // native.BAND)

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
        memory, row = self._reserved, 0
        clear, pack = map(self._access.adapt, (native.clear, native.pack))
        clear(memory)
        for buffers in blocks:
            pack(self._format, memory, *self.arrangement.shape, row, *buffers)
            row += len(buffers[0])
        if self._balance:  # as `balance_in` in csrc/python/packing.hpp finds it
            n = self.arrangement.shape[1]
            padded = n + -n % _BALANCE_STEP
            memory[-8 * padded :].view("float32").reshape(2, padded)[:, :n] = self._balance
        self.memory = memory

    def _unpack(self, start: int, stop: int) -> list[OwnArray]:
        parts = [np.empty((stop - start, p.columns), p.dtype) for _, p in self.arrangement.parts]
        native.unpack(self._format, self.memory, *self.arrangement.shape, start, *parts)
        return parts
