"""Frozen weights of tensors. Packed ones must come back as tensors under every tracer."""

import functools
import json
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _kernel
from ..._core.calls import ArrangeCall, EncodeCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import ArrangeRoute, EncodeRoute
from ..._core.typing import OwnArray as Array
from ..._core.weights import Parts, Weights
from ..._kernel import encode
from ..._kernel.packed import PackedWeights, options, why_not_packed
from ..._standard.routes import arrange_route
from . import tracing
from .access import ACCESS
from .library import PLAIN

# By the address of their memory, which some are still to be packed into.
_PACKED: "weakref.WeakValueDictionary[int, PackedTensors]" = weakref.WeakValueDictionary()
_WAITING: "weakref.WeakValueDictionary[int, PackedTensors]" = weakref.WeakValueDictionary()


def encode_route(library: Library, call: EncodeCall) -> EncodeRoute | str:
    if not (library.is_at_hand(call.example) and library.is_dense(call.example)):
        return "the kernel takes only plain tensors on the CPU, in eager mode"
    return encode.encode_route(ACCESS, library, call)


def packed_route(library: Library, call: ArrangeCall) -> ArrangeRoute | str:
    if type(call.example) not in PLAIN or not call.example.is_cpu:
        return "the kernel takes only plain tensors on the CPU"
    return why_not_packed(call.weights) or Route(
        "kernel", lambda blocks: PackedTensors(_for_autograd(call), blocks)
    )


def plain_route(library: Library, call: ArrangeCall) -> ArrangeRoute:
    route = arrange_route(library, _for_autograd(call))

    def run(blocks: Iterable[Parts]) -> Weights:
        with torch.inference_mode(False):
            weights: Weights = route.run(blocks)
        return weights

    return route._replace(run=run)


def _for_autograd(call: ArrangeCall) -> ArrangeCall:
    """The layer may later feed autograd, which refuses tensors made in inference mode."""
    with torch.inference_mode(False):
        per_input = {name: torch.clone(vector) for name, vector in call.per_input.items()}
    may_keep = call.may_keep and not call.example.is_inference()
    return call._replace(per_input=per_input, may_keep=may_keep)


class Packing(NamedTuple):
    """What an operator must know of packed weights. It travels as JSON, which stays fixed."""

    m: int
    n: int
    options: dict[str, Any]  # of an operation on them

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def parsed(description: str) -> "Packing":
        return Packing(*json.loads(description))


def memory_of(packed: Array) -> Array:
    """The bytes of a `PackedTensors.tensor`, which are packed now if they were not yet."""
    weights = _PACKED.get(packed.data_ptr())
    memory = None if weights is None else weights.memory
    return memory if memory is not None and memory.shape == packed.shape else packed.numpy()


def pack_waiting(tensors: Iterable[Array]) -> None:
    """`memory_of` for a whole model's tensors, which takes no time once all are packed."""
    for tensor in tensors if _WAITING else ():
        if tensor.data_ptr() in _WAITING:
            memory_of(tensor)
            _WAITING.pop(tensor.data_ptr(), None)


class PackedTensors(PackedWeights):
    """Its `tensor` exists before the packing does, so that a compiled graph sees no change."""

    def __init__(self, call: ArrangeCall, blocks: Iterable[Parts]) -> None:
        self.packing = json.dumps(Packing(*call.weights.shape, options(call.weights)))
        self.row_shape = torch.Size(call.weights.shape[1:])
        super().__init__(ACCESS, call, blocks)
        with torch.inference_mode(False):
            self.tensor = torch.frombuffer(self._reserved, dtype=torch.uint8)
        _PACKED[self._reserved.ctypes.data] = self
        if call.may_keep:
            _WAITING[self._reserved.ctypes.data] = self

    def _unpack(self, start: int, stop: int) -> list[Array]:
        columns = [part.columns for _, part in self.arrangement.parts]
        dtypes = " ".join([part.dtype for _, part in self.arrangement.parts])
        description = self.packing, start, stop, columns, dtypes
        if not torch.compiler.is_dynamo_compiling():
            return _unpack(self.memory, *description)
        if tracing.is_exporting():  # the graph must load without this package
            return [_constant(self.tensor, index, *description) for index in range(len(columns))]
        # Not a constant, so that one compiled graph serves every layer of this shape.
        return list(torch.ops.xplinear.unpack(self.tensor, *description))


def _unpack(
    memory: Any, weights: str, start: int, stop: int, columns: list[int], dtypes: str
) -> list[Array]:
    """Through NumPy, since under a tracer or a mode a tensor that torch allocates may be fake."""
    kinds = [getattr(torch, name) for name in dtypes.split()]
    pairs = zip(columns, kinds, strict=True)
    arrays = [np.empty((stop - start, count), f"i{kind.itemsize}") for count, kind in pairs]
    m, n, held = Packing.parsed(weights)
    _kernel.native.unpack(held["format"], memory, m, n, start, *arrays)
    return [
        torch.frombuffer(array, dtype=kind).view(array.shape)
        for array, kind in zip(arrays, kinds, strict=True)
    ]


def _unpack_tensor(tensor: Array, *description: Any) -> list[Array]:
    return _unpack(memory_of(tensor), *description)


def _fake_unpack(tensor: Array, *description: Any) -> list[Array]:
    *_, start, stop, columns, dtypes = description
    return [
        tensor.new_empty((stop - start, count), dtype=getattr(torch, name))
        for count, name in zip(columns, dtypes.split(), strict=True)
    ]


def _constant(tensor: Array, index: int, *description: Any) -> Array:
    return _unpack_tensor(tensor, *description)[index]


# What `torch.compiler.assume_constant_result` does, without importing the compiler.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]

torch.library.define(
    "xplinear::unpack",
    "(Tensor packed, str weights, SymInt start, SymInt stop, SymInt[] columns, str dtypes) "
    "-> Tensor[]",
)
torch.library.impl("xplinear::unpack", "cpu", _unpack_tensor)
torch.library.register_fake("xplinear::unpack", _fake_unpack)
