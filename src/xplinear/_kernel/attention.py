"""The kernel's routes for attention, forward and backward."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from .._core import dtypes
from .._core.calls import (
    AttentionCall,
    AttentionGradientCall,
    AttentionOperands,
    SavingAttentionCall,
)
from .._core.library import Library
from .._core.routes import Route, Shortcut
from .._core.runs import AttentionGradientRoute, SavingAttentionRoute
from .._core.typing import Array, OptionalArray
from . import ISA, native, specs
from .access import Access
from .routes import why_not

# Keeps the kernel's buffers within a few MiB.
_MOST_DEPTH = 2048
KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_DIFFERENTIABLE = ("Q", "K", "V", "bias", "sinks")
_MASK = AttentionOperands._fields.index("mask")
_REASON = f"the {ISA} kernel reads these operands in place, a block of keys at a time"


def forward(access: Access, library: Library, call: AttentionCall) -> Route | str:
    if declined := why_declined(call):
        return declined
    attend, empty = access.adapt(native.attend), access.allocator(call.shape, call.dtype)
    numbers = _numbers(call)

    def run(operands: AttentionOperands, saved: OptionalArray = None) -> Array:
        Y = empty()
        attend(*_arguments(library, call, *operands, saved, Y), *numbers)
        return Y

    guard = access.guard
    blocked = guard and (lambda operands: guard(*operands))
    shortcut = Shortcut(bind=partial(_bound, library, call, empty))
    return Route("kernel", run, _REASON, blocked, shortcut=shortcut)


def _bound(
    library: Library,
    call: AttentionCall,
    empty: Callable[[], Array],
    operands: AttentionOperands,
    lower: int | None,
    upper: int | None,
    ends_at_last_key: bool,
) -> tuple[Any, ...] | None:
    """As `AttentionField` in `csrc/python/shortcuts.hpp`, for any number of keys."""
    types = _floating_types(*_dtypes(library, operands), None, call.dtype)
    numbers = call.scale, call.softcap or 0.0, lower, upper, call.group
    return None if types is None else (types, empty, *numbers, ends_at_last_key)


def saving(
    access: Access, library: Library, saving_call: SavingAttentionCall
) -> SavingAttentionRoute | str:
    call = saving_call.forward
    plain = forward(access, library, call)
    if isinstance(plain, str):
        return plain

    def run(operands: AttentionOperands) -> tuple[Array, OptionalArray]:
        # For few queries, saving would cost the forward pass its faster path.
        saved = _room_to_save(access, call) if call.queries > native.FEW_QUERIES else None
        return plain.run(operands, saved), saved

    return plain._replace(run=run, shortcut=None)


def backward(
    access: Access, library: Library, gradient_call: AttentionGradientCall
) -> AttentionGradientRoute | str:
    call, wanted = gradient_call
    plain = forward(access, library, call)
    if isinstance(plain, str):
        return plain
    if 0 in (*call.shape, call.keys):
        return "there is nothing to compute"
    attend_backward, wide = access.adapt(native.attend_backward), dtypes.accumulator(call.dtype)

    def run(
        operands: AttentionOperands, dY: Array, saved: OptionalArray = None
    ) -> dict[str, Array]:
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
            sums["sinks"] = library.sum_to(sums["sinks"], tuple(given["sinks"].shape))
        return {name: library.astype(sums[name], library.dtype_name(given[name])) for name in sums}

    return Route("kernel", run, _REASON)


def why_declined(call: AttentionCall) -> str:
    if max(call.depth, call.value_depth) > _MOST_DEPTH:
        return "the heads are too deep for the kernel's buffers"
    return why_not(call.dtype) or call.beyond(KEYWORDS)


def _room_to_save(access: Access, call: AttentionCall) -> Array:
    """For each query: its result before rounding, and its log-sum-exp in two parts."""
    shape = (*call.shape[:-1], call.value_depth + 2)
    return access.allocator(shape, dtypes.accumulator(call.dtype))()


def _numbers(call: AttentionCall) -> tuple[float, float, int, int, int]:
    return call.scale, call.softcap or 0.0, *call.window, call.group


def _dtypes(library: Library, arrays: Sequence[OptionalArray]) -> list[str | None]:
    return [None if array is None else library.dtype_name(array) for array in arrays]


@cache
def _floating_types(*names: str | None) -> bytes | None:
    """None if an array must be cast first."""
    needs_cast = any(name in dtypes.INTEGERS for i, name in enumerate(names) if i != _MASK)
    return None if needs_cast else bytes(specs.types(*names))


def _arguments(library: Library, call: AttentionCall, *arrays: Any) -> list[Any]:
    """The types, and then the arrays, which are floating but for the mask."""
    names = _dtypes(library, arrays)
    if (types := _floating_types(*names)) is not None:
        return [types, *arrays]
    wide = dtypes.accumulator(call.dtype)
    floating = [
        library.astype(array, wide) if name in dtypes.INTEGERS and position != _MASK else array
        for position, (array, name) in enumerate(zip(arrays, names, strict=True))
    ]
    return _arguments(library, call, *floating)
