"""The kernel's routes on packed weights, other than the layer's own product."""

from .._core.calls import FrozenGradientCall, RowsCall
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import FrozenGradientRoute, RowsRoute
from .._core.typing import Array
from . import native, packed, routes
from .access import Access


def gradient(
    access: Access, library: Library, gradient_call: FrozenGradientCall
) -> FrozenGradientRoute | str:
    call, arrangement = gradient_call
    declined = routes.why_not(call.dtype) or routes.why_not(call.x_dtype)
    if declined := declined or packed.why_unreadable(arrangement):
        return declined
    options = packed.options(arrangement)
    operation = native.Operation(x=call.x_dtype, y=call.dtype, in_out=True, **options)
    multiply, empty = access.adapt(operation.multiply), access.allocator(call.shape, call.dtype)

    def run(dZ: Array, weights: packed.PackedWeights) -> Array:
        dX = empty()
        multiply(dZ, weights.memory, None, dX)
        return dX

    return Route("kernel", run, "the kernel decodes a small block at a time", access.guard)


def rows(access: Access, library: Library, call: RowsCall) -> RowsRoute | str:
    if declined := routes.why_not(call.dtype) or packed.why_unreadable(call.weights):
        return declined
    operation = native.Operation(y=call.dtype, **packed.options(call.weights))
    look_up, (m, n) = access.adapt(operation.look_up), call.weights.shape

    def run(weights: packed.PackedWeights, indices: Array) -> Array:
        Y = access.allocator((indices.shape[0], n), call.dtype)()
        look_up(weights.memory, m, n, access.buffer(indices), Y)
        return Y

    return Route("kernel", run, "the kernel decodes only these rows", access.guard)
