"""The kernel's routes for rows that choose their weights."""

from functools import partial
from typing import Any, NoReturn

from .._core import dtypes
from .._core.indexed import ExpertGradientCall, IndexedCall, check_index
from .._core.library import Library
from .._core.routes import ANY_ROWS, Route, Unsuited
from .._core.runs import ExpertGradientRoute, IndexedRoute
from .._core.typing import Array, OptionalArray
from . import native, packed, routes
from .access import Access

_REASON = "the kernel groups the rows, and reads each chosen expert once"


def product(access: Access, library: Library, call: IndexedCall) -> IndexedRoute | str:
    plain = call.product
    if declined := why_not(call):
        return declined
    in_out = plain.layout == "in_out"
    operation = native.Operation(
        x=plain.x_dtype, y=plain.dtype, activation=plain.activation, in_out=in_out
    )
    if call.frozen is None:
        stacked = operation.replace(w=plain.w_dtype, b=plain.b_dtype, may_pair=access.may_pair)
        multiply = access.adapt(stacked.multiply_stacked)
    else:
        each = tuple(operation.replace(b=b, **packed.options(W)) for W, b in call.frozen)
        multiply = partial(access.adapt(operation.multiply_listed), each)
    empty, is_frozen = access.allocator(plain.shape, plain.dtype), call.frozen is not None

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
        if is_frozen:
            W, b = tuple([weights.memory for weights in W]), access.each(b)
        Y = empty()
        if not multiply(X, W, access.buffer(library.astype(index, "int64")), b, Y):
            _refuse(library, index, call.experts)
        return Y

    # The library would multiply each expert's share of the rows.
    shares = () if is_frozen else access.left_to_library(plain)
    unsuited = tuple(Unsuited(ANY_ROWS[rows.start * call.experts :], why) for rows, why in shares)
    return Route("kernel", run, _REASON, access.guard, unsuited=unsuited)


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
    operation = native.Operation(
        x=plain.x_dtype, w=dw_dtype, b=db_dtype, y=call.dz_dtype, in_out=plain.layout == "in_out"
    )
    add_up = access.adapt(operation.sum_by_expert)

    def run(X: Array, dZ: Array, index: Array) -> tuple[OptionalArray, OptionalArray]:
        dW: Any = dw_dtype and access.allocator((experts, *plain.w_shape), dw_dtype)()
        db: Any = db_dtype and access.allocator((experts, plain.m), db_dtype)()
        if not add_up(X, dZ, access.buffer(library.astype(index, "int64")), dW, db):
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
