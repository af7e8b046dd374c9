"""The kernel's routes, for any library that gives `Access`. It reads any strides in place."""

from collections.abc import Callable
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
from .._core.routes import ANY_ROWS, Route, Shortcut, Unsuited
from .._core.runs import (
    ActivationGradientRoute,
    ActivationRoute,
    ArrangeRoute,
    FrozenRoute,
    LinearRoute,
)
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


def linear(access: Access, library: Library, call: LinearCall) -> LinearRoute | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    form: dict[str, Any] = {"layout": call.layout, "batch_ndim": call.batch_ndim}
    spec = specs.spec(
        *_as_read(call), call.dtype, call.activation, may_pair=access.may_pair, **form
    )
    multiply, empty = access.adapt(native.multiply), access.for_any_rows(call)

    def run(X: Array, W: Array, b: Any) -> Array:
        Y = empty(X)
        multiply(spec, X, W, b, Y)
        return Y

    return _product(access, library, call, run, spec)._replace(unsuited=_left_to_blas(call))


def frozen(access: Access, library: Library, frozen_call: FrozenCall) -> FrozenRoute | str:
    call, arrangement = frozen_call
    if declined := why_not(call.dtype, call.activation) or packed.why_unreadable(arrangement):
        return declined
    (x, _, b), code = _as_read(call), packed.format_code(arrangement)
    spec = specs.packed(x, b, call.dtype, call.activation, code, arrangement.quantize_inputs)
    multiply, empty = access.adapt(native.multiply_packed), access.for_any_rows(call)

    def run(X: Array, weights: packed.PackedWeights, b: Any) -> Array:
        Y = empty(X)
        multiply(spec, X, weights.memory, b, Y)
        return Y

    return _product(access, library, call, run, spec, "memory")


def arrange(access: Access, library: Library, call: ArrangeCall) -> ArrangeRoute | str:
    return packed.why_not_packed(call.weights) or Route(
        "kernel", lambda blocks: packed.PackedWeights(access, call, blocks)
    )


def activation(access: Access, library: Library, call: ActivationCall) -> ActivationRoute | str:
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
) -> ActivationGradientRoute | str:
    if declined := why_not(call.dtype, call.activation):
        return declined
    spec = specs.spec(call.dtype, None, call.dtype, call.dtype, call.activation)

    def run(Z: Array, dY: Array) -> Array:
        dZ = access.allocator(Z.shape, call.dtype)()
        native.pull_back(spec, Z, dY, dZ)
        return dZ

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


def _as_read(call: LinearCall) -> tuple[str, str | None, str | None]:
    """The dtypes of X, W and b, once integers are cast."""
    wide = dtypes.accumulator(call.dtype)
    given = call.x_dtype, call.w_dtype, call.b_dtype
    x, w, b = (wide if dtype in dtypes.INTEGERS else dtype for dtype in given)
    return x or wide, w, b


def _product(
    access: Access,
    library: Library,
    call: LinearCall,
    run: Callable[[Array, Any, Any], Array],
    spec: bytes,
    memory_attribute: str | None = None,
) -> LinearRoute:
    """The kernel reads floating arrays only, so integer operands are cast first."""
    casts = [dtype in dtypes.INTEGERS for dtype in (call.x_dtype, call.w_dtype, call.b_dtype)]
    if not any(casts):
        outputs = call.m if len(call.w_shape) > 1 else None

        def bind(with_gradient: Any = None, below_rows: int = 0) -> tuple[Any, ...]:
            """As `ProductField` in `csrc/python/shortcuts.hpp`."""
            result = *access.maker(call.dtype), outputs
            return spec, *result, memory_attribute, with_gradient, below_rows

        return Route("kernel", run, _REASON, access.guard, shortcut=Shortcut(run, bind))
    wide = dtypes.accumulator(call.dtype)

    def casting(*operands: Any) -> Array:
        pairs = zip(operands, casts, strict=True)
        return run(*(library.astype(a, wide) if cast else a for a, cast in pairs))

    return Route("kernel", casting, _REASON, access.guard, shortcut=Shortcut(casting))
