"""The kernel's routes for attention, forward and backward."""

from functools import lru_cache
from typing import Any

from .._core import dtypes
from .._core.calls import AttentionCall, AttentionGradientCall, AttentionOperands
from .._core.library import Library
from .._core.routes import Route, Shortcut
from .._core.runs import AttentionGradientRoute
from .._core.typing import Array, OptionalArray
from . import ISA, native
from .access import Access
from .routes import why_not

# Keeps the kernel's buffers within a few MiB.
MOST_DEPTH = 2048
KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_DIFFERENTIABLE = ("Q", "K", "V", "bias", "sinks")
_operation = native and lru_cache(256)(native.Operation)
_REASON = f"the {ISA} kernel reads these operands in place, a block of keys at a time"


def forward(access: Access, library: Library, call: AttentionCall) -> Route | str:
    if declined := why_declined(call):
        return declined
    empty = access.allocator(call.shape, call.dtype)

    def run(operands: AttentionOperands, saved: OptionalArray = None) -> Array:
        (operation, operands), Y = _prepared(library, call, operands), empty()
        access.adapt(operation.attend)(*operands, saved, Y)
        return Y

    def bind(given: AttentionOperands, lower: Any, upper: Any, ends_at_last_key: bool) -> Any:
        """For any number of keys. None if an operand must be cast first."""
        any_keys = call._replace(lower_diagonal=lower, diagonal=upper)
        operation, operands = _prepared(library, any_keys, given)
        operation = operation.replace(ends_at_last_key=ends_at_last_key, empty=empty)
        return operation if operands is given else None

    def saving(operands: AttentionOperands) -> tuple[Array, Array] | None:
        # For few queries, saving would cost the forward pass its faster path.
        if call.queries <= native.FEW_QUERIES or (guard and guard(*operands) is not None):
            return None
        saved = _room_to_save(access, call)
        return run(operands, saved), saved

    guard = access.guard
    blocked = guard and (lambda operands: guard(*operands))
    return Route("kernel", run, _REASON, blocked, shortcut=Shortcut(bind=bind), saving=saving)


def backward(
    access: Access, library: Library, gradient_call: AttentionGradientCall
) -> AttentionGradientRoute | str:
    call, wanted = gradient_call
    plain = forward(access, library, call)
    if isinstance(plain, str):
        return plain
    if 0 in (*call.shape, call.keys):
        return "there is nothing to compute"
    wide = dtypes.accumulator(call.dtype)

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
        dY = library.astype(dY, wide) if library.dtype_name(dY) in dtypes.INTEGERS else dY
        operation, floating = _prepared(library, call, operands, library.dtype_name(dY))
        gradients = map(sums.get, _DIFFERENTIABLE)
        access.adapt(operation.attend_backward)(*floating, saved, *gradients, dY)
        if "sinks" in sums:
            sums["sinks"] = library.sum_to(sums["sinks"], tuple(given["sinks"].shape))
        return {name: library.astype(sums[name], library.dtype_name(given[name])) for name in sums}

    return Route("kernel", run, _REASON)


def why_declined(call: AttentionCall) -> str:
    if max(call.depth, call.value_depth) > MOST_DEPTH:
        return "the heads are too deep for the kernel's buffers"
    return why_not(call.dtype) or call.beyond(KEYWORDS)


def _room_to_save(access: Access, call: AttentionCall) -> Array:
    """For each query: its result before rounding, and its log-sum-exp in two parts."""
    shape = (*call.shape[:-1], call.value_depth + 2)
    return access.allocator(shape, dtypes.accumulator(call.dtype))()


def _prepared(
    library: Library, call: AttentionCall, operands: AttentionOperands, y: str | None = None
) -> tuple[Any, AttentionOperands]:
    """The operation, and the operands, which are floating but for the mask."""
    q, k, v, _, b, sinks = [None if a is None else library.dtype_name(a) for a in operands]
    wide = dtypes.accumulator(call.dtype)
    for name, dtype in zip(_DIFFERENTIABLE, (q, k, v, b, sinks), strict=True):
        if dtype in dtypes.INTEGERS:
            cast = {name: library.astype(getattr(operands, name), wide)}
            return _prepared(library, call, operands._replace(**cast), y)
    operation = _operation(
        q=q,
        k=k,
        v=v,
        b=b,
        sinks=sinks,
        sums=wide,
        y=y or call.dtype,
        scale=call.scale,
        softcap=call.softcap,
        group=call.group,
        lowest=call.lower_diagonal,
        highest=call.diagonal,
        quantize_inputs=bool(call.quantize_inputs),
    )
    return operation, operands
