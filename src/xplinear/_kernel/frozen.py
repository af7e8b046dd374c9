"""The kernel's routes on packed weights, other than the layer's own product."""

from .._core.calls import FrozenGradientCall, RowsCall
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import FrozenGradientRoute, RowsRoute
from .._core.typing import Array
from . import native, packed, routes, specs
from .access import Access


def gradient(
    access: Access, library: Library, gradient_call: FrozenGradientCall
) -> FrozenGradientRoute | str:
    call, arrangement = gradient_call
    declined = routes.why_not(call.dtype) or routes.why_not(call.x_dtype)
    if declined := declined or packed.why_unreadable(arrangement):
        return declined
    code = packed.format_code(arrangement)
    spec = specs.packed(call.x_dtype, None, call.dtype, None, code, False, is_transposed=True)
    multiply, empty = access.adapt(native.multiply_packed), access.allocator(call.shape, call.dtype)

    def run(dZ: Array, weights: packed.PackedWeights) -> Array:
        dX = empty()
        multiply(spec, dZ, weights.memory, None, dX)
        return dX

    return Route("kernel", run, "the kernel decodes a small block at a time", access.guard)


def rows(access: Access, library: Library, call: RowsCall) -> RowsRoute | str:
    if declined := routes.why_not(call.dtype) or packed.why_unreadable(call.weights):
        return declined
    look_up, types = access.adapt(native.look_up), bytes(specs.types(call.dtype))
    code, (m, n) = packed.format_code(call.weights), call.weights.shape

    def run(weights: packed.PackedWeights, indices: Array) -> Array:
        Y = access.allocator((indices.shape[0], n), call.dtype)()
        look_up(code, weights.memory, m, n, access.buffer(indices), types, Y)
        return Y

    return Route("kernel", run, "the kernel decodes only these rows", access.guard)
