"""The kernel's encoders, which give a format's parts in one pass and with the same bits."""

from typing import Any

import numpy as np

from .._core.calls import EncodeCall
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import EncodeRoute
from .._core.typing import Array
from .._core.weights import Parts
from . import native, packed
from .access import Access


def encode_route(access: Access, library: Library, call: EncodeCall) -> EncodeRoute | str:
    weights = call.weights
    if declined := packed.why_not_packed(weights):
        return declined
    name = weights.kernel_name
    if call.convert is not None or weights.format.name is None or not native.can_encode(name):
        return "the kernel has no encoder for this format"
    if weights.format.name == "bfloat16" and library.dtype_name(call.example) == "float64":
        return "through float32 the weights would be rounded twice"
    encode = access.adapt(native.encode)

    def run(W: Array) -> Parts:
        rows = np.require(access.buffer(library.astype(W, "float32")), requirements=["C", "A"])
        parts = {n: access.allocator((len(rows), p.columns), p.dtype)() for n, p in weights.parts}
        buffers: list[Any] = [access.writable_buffer(part) for part in parts.values()]
        if encode(name, rows, *buffers):
            return parts
        with library.computing(weights.device):  # the definition says why the format cannot
            return call.function(library, W)

    return Route("kernel", run)
