"""The kernel's routes for attention, forward and backward."""

import functools
from typing import Any

from .._core import dtypes
from .._core.calls import (
    AttentionCall,
    AttentionGradientCall,
    AttentionOperands,
    SavingAttentionCall,
)
from .._core.library import Library
from .._core.routes import Route
from .._core.typing import Array
from . import ISA, native, specs
from .access import Access
from .routes import why_not

# Keeps the kernel's buffers within a few MiB.
_MOST_DEPTH = 2048
# With no more queries, saving for the backward pass would cost the forward pass its faster path.
_FEW_QUERIES = 6
_KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_DIFFERENTIABLE = ("Q", "K", "V", "bias", "sinks")
_MASK = AttentionOperands._fields.index("mask")
_REASON = f"the {ISA} kernel reads these operands in place, a block of keys at a time"


def forward(access: Access, library: Library, call: AttentionCall) -> Route | str:
    if declined := why_declined(call):
        return declined
    attend, empty = access.adapt(native.attend), access.allocator(call.shape, call.dtype)
    numbers = _numbers(call)

    def run(operands: AttentionOperands, saved: Array = None) -> Array:
        Y = empty()
        attend(*_arguments(library, call, *operands, saved, Y), *numbers)
        return Y

    obstacle = access.obstacle
    return Route("kernel", run, _REASON, obstacle and (lambda operands: obstacle(*operands)))


def saving(access: Access, library: Library, saving_call: SavingAttentionCall) -> Route | str:
    call = saving_call.forward
    plain = forward(access, library, call)
    if isinstance(plain, str):
        return plain

    def run(operands: AttentionOperands) -> tuple[Array, Array]:
        saved = _room_to_save(access, call) if call.queries > _FEW_QUERIES else None
        return plain.run(operands, saved), saved

    return plain._replace(run=run)


def backward(access: Access, library: Library, gradient_call: AttentionGradientCall) -> Route | str:
    call, wanted = gradient_call
    plain = forward(access, library, call)
    if isinstance(plain, str):
        return plain
    if 0 in (*call.shape, call.keys):
        return "there is nothing to compute"
    attend_backward, wide = access.adapt(native.attend_backward), dtypes.accumulator(call.dtype)

    def run(operands: AttentionOperands, dY: Array, saved: Array = None) -> dict[str, Array]:
        if saved is None:
            saved = _room_to_save(access, call)
            plain.run(operands, saved)
        given = operands.named()
        shapes = {name: given[name].shape for name in wanted}
        if "sinks" in shapes:
            shapes["sinks"] = (*call.shape[:-1], 1)  # a term for each query
        sums = {name: access.allocator(shape, wide)() for name, shape in shapes.items()}
        arrays = *operands, saved, *map(sums.get, _DIFFERENTIABLE), dY
        attend_backward(*_arguments(library, call, *arrays), *_numbers(call))
        if "sinks" in sums:
            sums["sinks"] = library.sum_to(sums["sinks"], tuple(operands.sinks.shape))
        return {name: library.astype(sums[name], library.dtype_name(given[name])) for name in sums}

    return Route("kernel", run, _REASON)


def why_declined(call: AttentionCall) -> str:
    if max(call.depth, call.value_depth) > _MOST_DEPTH:
        return "the heads are too deep for the kernel's buffers"
    return why_not(call.dtype) or call.beyond(_KEYWORDS)


def _room_to_save(access: Access, call: AttentionCall) -> Array:
    """For each query: its result before rounding, and its log-sum-exp in two parts."""
    shape = (*call.shape[:-1], call.value_depth + 2)
    return access.allocator(shape, dtypes.accumulator(call.dtype))()


def _numbers(call: AttentionCall) -> tuple[float, float, int, int]:
    return call.scale, call.softcap or 0.0, *call.band


@functools.cache
def _floating_types(*names: str | None) -> bytes | None:
    """None if an array must be cast first."""
    needs_cast = any(name in dtypes.INTEGERS for i, name in enumerate(names) if i != _MASK)
    return None if needs_cast else bytes(specs.types(*names))


def _arguments(library: Library, call: AttentionCall, *arrays: Array) -> list[Any]:
    """The types, and then the arrays: floating, and with heads that broadcast."""
    if call.group == 1:
        types = _floating_types(*[a if a is None else library.dtype_name(a) for a in arrays])
        if types is not None:
            return [types, *arrays]
    names: list[str | None] = []
    prepared: list[Array] = []
    for given in arrays:
        array, name = given, None if given is None else library.dtype_name(given)
        if name in dtypes.INTEGERS and len(prepared) != _MASK:
            name = dtypes.accumulator(call.dtype)
            array = library.astype(array, name)
        if name and call.group > 1:
            array = array.reshape(call.split_heads(array.shape))
        names.append(name)
        prepared.append(array)
    return [bytes(specs.types(*names)), *prepared]
