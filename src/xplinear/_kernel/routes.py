"""The kernel's routes, for any library that gives `Access`. It reads any strides in place."""

from functools import partial
from typing import Any

from .._core import dtypes, thresholds
from .._core.calls import (
    ActivationCall,
    ActivationGradientCall,
    ArrangeCall,
    FrozenCall,
    LinearCall,
)
from .._core.library import Library
from .._core.routes import Route
from .._core.typing import Array
from . import ABSENCE, ISA, native, packed, specs
from .access import Access

_REASON = f"the {ISA} kernel reads these operands in place, with bias and activation fused"


def why_not(dtype: str, activation: str | None = None) -> str:
    """Why the kernel cannot give a result of `dtype` at all; empty where it can."""
    if ISA is None:
        return ABSENCE
    if dtype not in dtypes.REALS:
        return f"the kernel has no {dtypes.dtype_kind(dtype)} arithmetic"
    return "" if specs.knows_activation(activation) else f"the kernel has no {activation}"


def linear(access: Access, library: Library, call: LinearCall) -> Route | str:
    declined = why_not(call.dtype, call.activation) or _why_blas_wins(call)
    if declined:
        return declined
    spec = _product_spec(call, may_pair=access.may_pair)
    multiply, empty = access.adapt(native.multiply), access.allocator(call.shape, call.dtype)

    def run(X: Array, W: Array, b: Any) -> Array:
        Y = empty()
        multiply(spec, X, W, b, Y)
        return Y

    shortcut = partial(native.bind, spec, empty, None)
    route = Route("kernel", run, _REASON, access.obstacle, shortcut=shortcut)
    return _with_floating_operands(library, call, route)


def frozen(access: Access, library: Library, frozen_call: FrozenCall) -> Route | str:
    call, arrangement = frozen_call
    if declined := why_not(call.dtype, call.activation) or packed.why_unreadable(arrangement):
        return declined
    spec = _product_spec(call, packed_as=packed.format_name(arrangement))
    rounds_inputs = arrangement.quantize_inputs
    spec += specs.packed_options(packed.parameters(arrangement), rounds_inputs=rounds_inputs)
    multiply, empty = access.adapt(native.multiply_packed), access.allocator(call.shape, call.dtype)

    def run(X: Array, weights: packed.PackedWeights, b: Any) -> Array:
        Y = empty()
        multiply(spec, X, weights.memory, b, Y)
        return Y

    shortcut = partial(native.bind, spec, empty, "memory")
    route = Route("kernel", run, _REASON, access.obstacle, shortcut=shortcut)
    return _with_floating_operands(library, call, route)


def arrange(access: Access, library: Library, call: ArrangeCall) -> Route | str:
    return packed.why_not_packed(call.weights) or Route(
        "kernel", lambda blocks: packed.PackedWeights(access, call, blocks)
    )


def activation(access: Access, library: Library, call: ActivationCall) -> Route | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    spec = specs.spec(call.z_dtype, None, None, call.dtype, call.activation)

    def run(Z: Array) -> Array:
        Y = access.allocator(Z.shape, call.dtype)()
        native.finish(spec, Z, None, Y)
        return Y

    return Route("kernel", run)


def activation_gradient(
    access: Access, library: Library, call: ActivationGradientCall
) -> Route | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    spec = specs.spec(call.dtype, None, call.dtype, call.dtype, call.activation)

    def run(Z: Array, dY: Array) -> Array:
        dZ = access.allocator(Z.shape, call.dtype)()
        native.pull_back(spec, Z, dY, dZ)
        return dZ

    return Route("kernel", run)


def _why_blas_wins(call: LinearCall) -> str:
    rows = call.rows or 0
    if call.dtype == call.w_dtype == "float64" and rows > thresholds.MOST_FLOAT64_ROWS:
        return "BLAS is as fast as the kernel for float64 with many rows"
    short_rows = call.n in thresholds.AWKWARD_INPUTS and rows > thresholds.MOST_AWKWARD_ROWS
    is_single = call.dtype == call.x_dtype == "float32"
    if call.m == 1 and short_rows and is_single and not call.batch_ndim:
        return "BLAS's matrix-vector product wins on many short rows"
    return ""


def _product_spec(call: LinearCall, **options: Any) -> bytes:
    wide = dtypes.accumulator(call.dtype)
    given = call.x_dtype, call.w_dtype, call.b_dtype
    x, w, b = (wide if dtype in dtypes.INTEGERS else dtype for dtype in given)
    options.update(layout=call.layout, batch_ndim=call.batch_ndim)
    return specs.spec(x or wide, w, b, call.dtype, call.activation, **options)


def _with_floating_operands(library: Library, call: LinearCall, route: Route) -> Route:
    """The kernel reads floating arrays only: cast integer operands first."""
    casts = [dtype in dtypes.INTEGERS for dtype in (call.x_dtype, call.w_dtype, call.b_dtype)]
    if not any(casts):
        return route
    wide = dtypes.accumulator(call.dtype)

    def run(*operands: Any) -> Array:
        pairs = zip(operands, casts, strict=True)
        return route.run(*(library.astype(a, wide) if cast else a for a, cast in pairs))

    return route._replace(run=run, shortcut=None)
