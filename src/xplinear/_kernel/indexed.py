"""The kernel's routes for rows that choose their weights."""

from typing import Any, NoReturn

from .._core import dtypes
from .._core.indexed import ExpertGradientCall, FrozenExpert, IndexedCall, check_index
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import ExpertGradientRoute, IndexedRoute
from .._core.typing import Array, OptionalArray
from . import native, packed, routes, specs
from .access import Access

_REASON = "the kernel groups the rows, and reads each chosen expert once"


def product(access: Access, library: Library, call: IndexedCall) -> IndexedRoute | str:
    plain = call.product
    if declined := why_not(call):
        return declined
    spec: bytes | tuple[bytes, ...]
    if call.frozen is None:
        types = plain.x_dtype, plain.w_dtype, plain.b_dtype, plain.dtype
        spec = specs.spec(*types, plain.activation, layout=plain.layout, may_pair=access.may_pair)
        multiply = access.adapt(native.multiply_stacked)
    else:
        spec = tuple(_packed_spec(call, expert) for expert in call.frozen)
        multiply = access.adapt(native.multiply_listed)
    empty, is_frozen = access.allocator(plain.shape, plain.dtype), call.frozen is not None

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
        if is_frozen:
            W, b = tuple([weights.memory for weights in W]), access.each(b)
        Y = empty()
        if not multiply(spec, X, W, access.buffer(library.astype(index, "int64")), b, Y):
            _refuse(library, index, call.experts)
        return Y

    return Route("kernel", run, _REASON, access.guard)


def gradients(
    access: Access, library: Library, call: ExpertGradientCall
) -> ExpertGradientRoute | str:
    plain, experts = call.forward.product, call.forward.experts
    if declined := why_not(call.forward):
        return declined
    # A result's dtype sets the precision of its sums, which must be the call's.
    is_double = plain.dtype == "float64"
    dw_dtype, db_dtype = (
        "float64" if is_double and dtype else dtype for dtype in (call.dw_dtype, call.db_dtype)
    )
    spec = specs.spec(plain.x_dtype, dw_dtype, db_dtype, call.dz_dtype, None, layout=plain.layout)
    add_up = access.adapt(native.sum_by_expert)

    def run(X: Array, dZ: Array, index: Array) -> tuple[OptionalArray, OptionalArray]:
        dW: Any = dw_dtype and access.allocator((experts, *plain.w_shape), dw_dtype)()
        db: Any = db_dtype and access.allocator((experts, plain.m), db_dtype)()
        if not add_up(spec, X, dZ, access.buffer(library.astype(index, "int64")), dW, db):
            _refuse(library, index, experts)
        return (
            None if call.dw_dtype is None else library.astype(dW, call.dw_dtype),
            None if call.db_dtype is None else library.astype(db, call.db_dtype),
        )

    return Route("kernel", run, _REASON, access.guard)


def _refuse(library: Library, index: Array, experts: int) -> NoReturn:
    check_index(library, index, experts)
    raise IndexError("index was out of range, and another thread changed it during the call.")


def why_not(call: IndexedCall) -> str:
    plain = call.product
    if declined := routes.why_not(plain.dtype, plain.activation):
        return declined
    if 0 in (call.rows, plain.n, plain.m):
        return "an operand is empty"
    read = [plain.x_dtype, plain.w_dtype, plain.b_dtype]
    for weights, b_dtype in call.frozen or ():
        if declined := packed.why_unreadable(weights):
            return declined
        read.append(b_dtype)
    return "an operand holds integers" if any(dtype in dtypes.INTEGERS for dtype in read) else ""


def _packed_spec(call: IndexedCall, expert: FrozenExpert) -> bytes:
    plain, weights = call.product, expert.weights
    types, code = (plain.x_dtype, expert.b_dtype, plain.dtype), packed.format_code(weights)
    options = plain.activation, code, weights.quantize_inputs
    return specs.packed(*types, *options, is_transposed=plain.layout == "in_out")
