"""Frozen weights of tensors. Packed ones must come back as tensors under every tracer."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ... import _kernel
from ..._core.calls import ArrangeCall, EncodeCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array
from ..._core.weights import Parts, Weights
from ..._kernel import encode
from ..._kernel.packed import PackedWeights, why_not_packed
from ..._standard.routes import arrange_route
from .access import ACCESS, values_are_at_hand
from .library import PLAIN


def encode_route(library: Library, call: EncodeCall) -> Route | str:
    if not values_are_at_hand(call.example):
        return "the kernel takes only plain tensors on the CPU, in eager mode"
    return encode.encode_route(ACCESS, library, call)


def packed_route(library: Library, call: ArrangeCall) -> Route | str:
    if type(call.example) not in PLAIN or not call.example.is_cpu:
        return "the kernel takes only plain tensors on the CPU"
    return why_not_packed(call.weights) or Route(
        "kernel", lambda blocks: _PackedTensors(ACCESS, _for_autograd(call), blocks)
    )


def plain_route(library: Library, call: ArrangeCall) -> Route:
    route = arrange_route(library, _for_autograd(call))

    def run(blocks: Iterable[Parts]) -> Weights:
        with torch.inference_mode(False):
            weights: Weights = route.run(blocks)
        return weights

    return route._replace(run=run)


def _for_autograd(call: ArrangeCall) -> ArrangeCall:
    """The layer may later feed autograd, which refuses tensors made in inference mode."""
    return call._replace(may_keep=call.may_keep and not call.example.is_inference())


class _PackedTensors(PackedWeights):
    def _hold(self, memory: Array) -> None:
        self._tensor = torch.frombuffer(memory, dtype=torch.uint8)
        super()._hold(memory)

    def _unpack(self, start: int, stop: int) -> list[Array]:
        columns = [part.columns for _, part in self.arrangement.parts]
        dtypes = " ".join([part.dtype for _, part in self.arrangement.parts])
        description = list(self._code), *self.arrangement.shape, start, stop, columns, dtypes
        if not torch.compiler.is_dynamo_compiling():
            return _unpack(self.memory, *description)
        if _is_exporting():  # the graph must load without this package
            return [_constant(self._tensor, index, *description) for index in range(len(columns))]
        # Not a constant, so that one compiled graph serves every layer of this shape.
        return list(torch.ops.xplinear.unpack(self._tensor, *description))


def _unpack(
    memory: Any,
    code: list[int],
    m: int,
    n: int,
    start: int,
    stop: int,
    columns: list[int],
    dtypes: str,
) -> list[Array]:
    """Through NumPy, since under a tracer or a mode a tensor that torch allocates may be fake."""
    kinds = [getattr(torch, name) for name in dtypes.split()]
    pairs = zip(columns, kinds, strict=True)
    arrays = [np.empty((stop - start, count), f"i{kind.itemsize}") for count, kind in pairs]
    _kernel.native.unpack(tuple(code), memory, m, n, start, *arrays)
    return [
        torch.frombuffer(array, dtype=kind).view(array.shape)
        for array, kind in zip(arrays, kinds, strict=True)
    ]


def _unpack_tensor(tensor: Array, *description: Any) -> list[Array]:
    return _unpack(tensor.numpy(), *description)


def _fake_unpack(tensor: Array, *description: Any) -> list[Array]:
    *_, start, stop, columns, dtypes = description
    return [
        tensor.new_empty((stop - start, count), dtype=getattr(torch, name))
        for count, name in zip(columns, dtypes.split(), strict=True)
    ]


def _constant(tensor: Array, index: int, *description: Any) -> Array:
    return _unpack_tensor(tensor, *description)[index]


_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)
# What `torch.compiler.assume_constant_result` does, without importing the compiler.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]

torch.library.define(
    "xplinear::unpack",
    "(Tensor packed, SymInt[] code, SymInt m, SymInt n, SymInt start, SymInt stop, "
    "SymInt[] columns, str dtypes) -> Tensor[]",
)
torch.library.impl("xplinear::unpack", "cpu", _unpack_tensor)
torch.library.register_fake("xplinear::unpack", _fake_unpack)
