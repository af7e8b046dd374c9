"""`linear` and its gradients."""

from typing import Any, overload

from numpy import ndarray

from .._core.typing import ArrayT, Layout, Pullback
from .._dispatch import is_dynamo_tracing
from .._plan.inputs.labels import linear_terms
from .._plan.linear.gradients import planned_vjp
from .._plan.linear.plan import LINEAR, plan_linear
from .._plan.pullbacks import minding_labels, refuse_complex
from .._standard.activations import Activation

_repeat = LINEAR.repeat


@overload
def linear(
    X: ArrayT, W: Any, b: Any = None, *, activation: Activation | None = None, layout: Layout = ...
) -> ArrayT: ...
@overload
def linear(
    X: Any, W: Any, b: Any = None, *, activation: Activation | None = None, layout: Layout = ...
) -> Any: ...
def linear(
    X: Any,
    W: Any,
    b: Any = None,
    *,
    activation: Activation | None = None,
    layout: Layout = "out_in",
) -> Any:
    """``activation(X Wᵀ + b)``: a paper's ``y = W x + b`` for every row of `X`.

    Parameters
    ----------
    X : array, shape (..., n)
        Samples in rows. A 1-D `X` is the paper's single sample.
    W : array, shape (m, n), or (n, m) with ``layout="in_out"``
        A 1-D `W` of shape (n,) drops the result's last axis.
    b : None, scalar, or array of shape (m,), (1, m) or (..., m)
        With leading axes it is a residual, and must broadcast into the result.
    activation : None or str
        One of `Activation`, such as "relu", "gelu" or "silu".
    layout : "out_in" or "in_out"
        How `W` is stored. It is never guessed.

    Returns
    -------
    array, shape (..., m)
        A new array of the operands' library, on their device.

    Raises
    ------
    ValueError
        For shapes, devices and option values that do not fit.
    TypeError
        For types and dtypes that do not fit.
    """
    if type(X) is ndarray or not is_dynamo_tracing():
        Y = _repeat(X, W, b, activation, layout)
        if Y is not None:
            return Y
    plan, (X, W, b) = plan_linear(X, W, b, activation, layout)
    return plan.route.run(X, W, b)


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
    plan, operands = plan_linear(X, W, b, activation, layout)
    refuse_complex("linear_vjp", plan.call.dtype)
    Y, pullback = planned_vjp(plan, *operands)
    if operands[0] is X and operands[1] is W and operands[2] is b:
        return Y, pullback
    return Y, minding_labels(pullback, (X, W, b), lambda: linear_terms(plan.call, X, W, b))
