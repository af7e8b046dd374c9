"""The kernel's routes, for any library that gives `Access`. It reads any strides in place."""

from functools import partial
from typing import Any

from .._core import dtypes, thresholds
from .._core.calls import ActivationCall, ArrangeCall, FrozenCall, LinearCall, RowsCall
from .._core.library import Library
from .._core.routes import ANY_ROWS, Route, Shortcut, Unsuited
from .._core.runs import ActivationRoute, ArrangeRoute, FrozenRoute, LinearRoute, RowsRoute
from .._core.typing import Array
from . import ABSENCE, ISA, native, packed
from .access import Access

_REASON = f"the {ISA} kernel reads these operands in place, with bias and activation fused"


def why_not(dtype: str, activation: str | None = None) -> str:
    """Why the kernel cannot give a result of `dtype` at all; empty where it can."""
    if ISA is None:
        return ABSENCE
    if dtype not in dtypes.REALS:
        return f"the kernel has no {dtypes.dtype_kind(dtype)} arithmetic"
    is_known = activation is None or activation in native.ACTIVATIONS
    return "" if is_known else f"the kernel has no {activation}"


def linear(access: Access, library: Library, call: LinearCall) -> LinearRoute | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    operation = _operation(call, may_pair=access.may_pair, batch_ndim=call.batch_ndim)
    unsuited = (*_left_to_blas(call), *access.left_to_library(call))
    return _product(access, library, call, operation)._replace(unsuited=unsuited)


def frozen(access: Access, library: Library, frozen_call: FrozenCall) -> FrozenRoute | str:
    call, arrangement = frozen_call
    if declined := why_not(call.dtype, call.activation) or packed.why_unreadable(arrangement):
        return declined
    operation = _operation(call, **packed.options(arrangement))
    return _product(access, library, call, operation, is_packed=True)


def rows(access: Access, library: Library, call: RowsCall) -> RowsRoute | str:
    if declined := why_not(call.dtype) or packed.why_unreadable(call.weights):
        return declined
    operation = native.Operation(y=call.dtype, **packed.options(call.weights))
    look_up, (m, n) = access.adapt(operation.look_up), call.weights.shape

    def run(weights: packed.PackedWeights, indices: Array) -> Array:
        Y = access.allocator((indices.shape[0], n), call.dtype)()
        look_up(weights.memory, m, n, access.buffer(indices), Y)
        return Y

    return Route("kernel", run, "the kernel decodes only these rows", access.guard)


def arrange(access: Access, library: Library, call: ArrangeCall) -> ArrangeRoute | str:
    return packed.why_not_packed(call.weights) or Route(
        "kernel", lambda blocks: packed.PackedWeights(access, call, blocks)
    )


def activation(access: Access, library: Library, call: ActivationCall) -> ActivationRoute | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    types = {"x": call.z_dtype, "b": call.z_dtype, "y": call.dtype}
    operation = native.Operation(**types, activation=call.activation)
    compute = access.adapt(operation.pull_back if call.is_gradient else operation.finish)

    def run(Z: Array, dY: Any) -> Array:
        result = access.allocator(Z.shape, call.dtype)()
        compute(Z, dY, result)
        return result

    return Route("kernel", run)


def _left_to_blas(call: LinearCall) -> tuple[Unsuited, ...]:
    if call.dtype == call.w_dtype == "float64":
        reason = "BLAS is as fast as the kernel for float64 with many rows"
        return (Unsuited(ANY_ROWS[thresholds.most_float64_rows(call.n, call.m) + 1 :], reason),)
    is_single = call.dtype == call.x_dtype == "float32"
    if call.m == 1 and call.n in thresholds.AWKWARD_INPUTS and is_single and not call.batch_ndim:
        reason = "BLAS's matrix-vector product wins on many short rows"
        return (Unsuited(ANY_ROWS[thresholds.MOST_AWKWARD_ROWS + 1 :], reason),)
    return ()


def _operation(call: LinearCall, **options: Any) -> Any:
    """Integers will have been cast."""
    wide = dtypes.accumulator(call.dtype)
    given = call.x_dtype, call.w_dtype, call.b_dtype
    x, w, b = (wide if dtype in dtypes.INTEGERS else dtype for dtype in given)
    options |= {"activation": call.activation, "in_out": call.layout == "in_out"}
    return native.Operation(x=x, w=w, b=b, y=call.dtype, **options)


def _product(
    access: Access, library: Library, call: LinearCall, operation: Any, *, is_packed: bool = False
) -> LinearRoute:
    """The kernel reads floating arrays only, so integer operands are cast first."""
    multiply, empty = access.adapt(operation.multiply), access.for_any_rows(call)

    def run(X: Array, W: Any, b: Any) -> Array:
        Y = empty(X)
        multiply(X, W.memory if is_packed else W, b, Y)
        return Y

    casts = [dtype in dtypes.INTEGERS for dtype in (call.x_dtype, call.w_dtype, call.b_dtype)]
    if not any(casts):
        outputs = call.m if len(call.w_shape) > 1 else None
        bind = partial(operation.replace, outputs=outputs, **access.maker(call.dtype))
        return Route("kernel", run, _REASON, access.guard, shortcut=Shortcut(run, bind))
    wide = dtypes.accumulator(call.dtype)

    def casting(*operands: Any) -> Array:
        pairs = zip(operands, casts, strict=True)
        return run(*(library.astype(a, wide) if cast else a for a, cast in pairs))

    return Route("kernel", casting, _REASON, access.guard, shortcut=Shortcut(casting))
