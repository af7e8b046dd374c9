"""The gradients of ``Z = X Wᵀ + b``: ``dX = dZ W``, ``dW = dZᵀ X`` and ``db = Σ dZ``."""

from typing import Any

from ..._core import dtypes, lengths
from ..._core.calls import TURNED, FrozenCall, LinearCall
from ..._core.library import Library
from ..._core.routes import Backend
from ..._core.typing import Array, OptionalArray, Pullback, Shape
from ..._core.weights import Weights
from ..._dispatch import route
from ..cache import routed
from ..inputs.operands import Operands
from ..pullbacks import Kept, product_vjp
from .plan import Plan, assemble, plan_linear


def planned_vjp(plan: Plan, X: Array, W: Array | Weights, b: Any) -> tuple[Array, Pullback]:
    """`linear_vjp` for a call that is already planned, a batched or a frozen one included."""
    backend, call, library = plan.backend, plan.call, plan.backend.library
    kept = Kept(X=X, W=None if isinstance(W, Weights) else W)
    X, W = kept.arrays[0], W if isinstance(W, Weights) else kept.arrays[1]
    product = plan.route
    if call.activation is not None:
        bare = call._replace(activation=None, dtype=library.preactivation_dtype(call.dtype))
        product = routed(
            backend, FrozenCall(bare, W.arrangement) if isinstance(W, Weights) else bare, X
        )

    def gradients(dZ: Array, wanted: tuple[str, ...]) -> tuple[Any, ...]:
        dZ_rows, factor = dZ[..., None] if len(call.w_shape) == 1 else dZ, None
        is_plain = not (call.batch_ndim or isinstance(W, Weights))
        if call.activation and is_plain and call.x_dtype == call.w_dtype == call.dtype:
            dZ_rows, factor = library.narrowed(dZ_rows, call.dtype)
        return (
            _input_gradient(backend, call, dZ_rows, W, factor) if "X" in wanted else None,
            _weight_gradient(backend, call, dZ_rows, X, factor) if "W" in wanted else None,
            _bias_gradient(library, call, dZ) if "b" in wanted else None,
        )

    operands = {"X": X, "W": kept.arrays[1], "b": b}
    return product_vjp(backend, call, product.run(X, W, b), operands, kept, gradients)


def _input_gradient(
    backend: Backend, call: LinearCall, dZ: Array, W: Array | Weights, factor: OptionalArray
) -> Array:
    library = backend.library
    if isinstance(W, Weights):
        gradient = FrozenCall(call, W.arrangement).gradient(library.dtype_name(dZ))
        return library.astype(routed(backend, gradient, dZ).run(dZ, W, None), call.x_dtype)
    W = library.dequantized(W)
    if call.batch_ndim:
        dX = _matmul(backend, call.device, dZ, W)
        return library.astype(_unbroadcast(library, call, dX, call.x_shape), call.x_dtype)
    matrix = library.reshape(W, (1, call.n)) if len(call.w_shape) == 1 else W
    dX = _linear(dZ, matrix, TURNED[call.layout], factor)
    return library.astype(dX, call.x_dtype)


def _weight_gradient(
    backend: Backend, call: LinearCall, dZ: Array, X: Array, factor: OptionalArray
) -> Array:
    library = backend.library
    if call.batch_ndim:
        dW = _matmul(backend, call.device, library.transposed(dZ), X)
        return library.astype(_unbroadcast(library, call, dW, call.w_shape), call.w_dtype)
    rows = call.rows
    dZ, X = library.reshape(dZ, (rows, call.m)), library.reshape(X, (rows, call.n))
    left, right = (dZ, X) if call.layout == "out_in" else (X, dZ)
    left = library.transposed(left)
    # `linear` refuses to sum over an unknown length, which only a lazy array has.
    is_lazy = rows is None
    dW = (
        _matmul(backend, call.device, left, right)
        if is_lazy
        else _linear(left, right, "in_out", factor)
    )
    return library.astype(library.reshape(dW, call.w_shape), call.w_dtype)


def _unbroadcast(library: Library, call: LinearCall, gradient: Array, shape: Shape) -> Array:
    """Batch axes are equal, except when a trace is replayed whose example had a length of 1."""
    pairs = zip(call.x_shape[:-2], call.w_shape[:-2], strict=True)
    is_unclear = any(lengths.may_broadcast_later(x, w) for x, w in pairs)
    return library.sum_to(gradient, shape) if is_unclear else gradient


def _bias_gradient(library: Library, call: LinearCall, dZ: Array) -> Array:
    db = library.sum_to(dZ, call.flat_bias_shape)
    return library.astype(library.reshape(db, call.b_shape or ()), call.b_dtype or call.dtype)


def _linear(X: Array, W: Array, layout: str, factor: OptionalArray) -> Array:
    plan, operands = plan_linear(X, W, None, None, layout)
    if factor is None:
        Y: Array = plan.route.run(*operands)
        return Y
    call = plan.call._replace(dtype=dtypes.accumulator(plan.call.dtype))
    with plan.backend.library.computing(call.device):
        return route(plan.backend, call).run(*operands) * factor


def _matmul(backend: Backend, device: Any, A: Array, B: Array) -> Array:
    """``A @ B``, for equal batch axes."""
    a, b = backend.library.shape(A), backend.library.shape(B)
    operands = Operands(backend, device, [A, B, None])
    call = assemble(operands, (a, b, None), (*a[:-1], b[-1]), "none", None, "in_out")
    return route(backend, call).run(A, B, None)
