"""`linear_vjp`: for ``Z = X Wᵀ + b``, ``dX = dZ W``, ``dW = dZᵀ X`` and ``db = Σ dZ``."""

from collections.abc import Iterable
from typing import Any, overload

from . import _dtypes
from ._backends import Backend
from ._calls import LinearCall
from ._linear import linear
from ._plan import Plan, plan_linear
from ._pullbacks import checked_cotangent, refuse_complex, wanted_gradients
from ._typing import Activation, Array, ArrayT, Layout, Pullback


@overload
def linear_vjp(
    X: ArrayT, W: Any, b: Any = None, *, activation: Activation | None = None, layout: Layout = ...
) -> tuple[ArrayT, Pullback]: ...
@overload
def linear_vjp(
    X: Any, W: Any, b: Any = None, *, activation: Activation | None = None, layout: Layout = ...
) -> tuple[Any, Pullback]: ...
def linear_vjp(
    X: Any,
    W: Any,
    b: Any = None,
    *,
    activation: Activation | None = None,
    layout: Layout = "out_in",
) -> tuple[Any, Pullback]:
    """``(Y, pullback)`` for ``Y = linear(X, W, b, ...)``.

    ``pullback(dY, wrt=None)`` returns ``(dX, dW, db)``, each in its operand's shape, layout and
    dtype. `wrt` names the gradients wanted, as in ``wrt=("W", "b")``; the others are None, as are
    those of absent, integer and `scipy.sparse` operands. Operands are held by reference: pull
    back before updating them.
    """
    plan, (X, W, b) = plan_linear(X, W, b, activation, layout)
    refuse_complex("linear_vjp", plan.call.dtype)
    return planned_vjp(plan, X, W, b)


def planned_vjp(plan: Plan, X: Array, W: Array, b: Any) -> tuple[Array, Pullback]:
    """`linear_vjp` for a call that is already planned, a batched one included."""
    backend, call, route = plan
    Z = None
    if call.activation is None:
        Y = route.run(X, W, b)
    else:
        # The pullback keeps Z for itself, so the caller is free to change Y.
        wide = backend.preactivation_dtype(call.dtype)
        Z = backend.route(call._replace(activation=None, dtype=wide)).run(X, W, b)
        Y = backend.activated(Z, call.activation, call.dtype)

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        wanted = wanted_gradients(backend, {"X": X, "W": W, "b": b}, wrt)
        dZ = checked_cotangent(backend, dY, Y, call.shape)
        if not any(wanted):
            return None, None, None
        if Z is not None and call.activation is not None:
            dZ = backend.astype(dZ, backend.dtype_name(Z))
            dZ = backend.activation_gradient(Z, dZ, call.activation)
        elif backend.dtype_name(dZ) != call.dtype:
            dZ = backend.astype(dZ, _dtypes.accumulator(call.dtype))
        dZ_rows = dZ[..., None] if len(call.w_shape) == 1 else dZ
        return (
            _input_gradient(backend, call, dZ_rows, W) if wanted[0] else None,
            _weight_gradient(backend, call, dZ_rows, X) if wanted[1] else None,
            _bias_gradient(backend, call, dZ) if wanted[2] else None,
        )

    return Y, pullback


def _input_gradient(backend: Backend, call: LinearCall, dZ: Array, W: Array) -> Array:
    if call.batch_ndim:
        dX = backend.matmul(dZ, W)
    else:
        matrix = backend.reshape(W, (1, call.n)) if len(call.w_shape) == 1 else W
        dX = linear(dZ, matrix, layout="in_out" if call.layout == "out_in" else "out_in")
    return backend.astype(dX, call.x_dtype)


def _weight_gradient(backend: Backend, call: LinearCall, dZ: Array, X: Array) -> Array:
    if call.batch_ndim:
        return backend.astype(backend.matmul(backend.transposed(dZ), X), call.w_dtype)
    rows = call.rows
    dZ, X = backend.reshape(dZ, (rows, call.m)), backend.reshape(X, (rows, call.n))
    left, right = (dZ, X) if call.layout == "out_in" else (X, dZ)
    left = backend.transposed(left)
    # `linear` refuses to sum over an unknown length, which only a lazy array has.
    dW = backend.matmul(left, right) if rows is None else linear(left, right, layout="in_out")
    return backend.astype(backend.reshape(dW, call.w_shape), call.w_dtype)


def _bias_gradient(backend: Backend, call: LinearCall, dZ: Array) -> Array:
    db = backend.sum_to(dZ, call.flat_bias_shape)
    return backend.astype(backend.reshape(db, call.b_shape or ()), call.b_dtype or call.dtype)
