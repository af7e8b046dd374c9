"""`linear`."""

from typing import Any, overload

from ._backends import signature
from ._plan import PLANS, plan_linear
from ._typing import Activation, ArrayT, Layout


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
    activation : None, "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh"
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
    # The cache is read here, not behind another call: a tiny product takes about a microsecond.
    key = signature(X, W, b)
    if key is not None:
        try:
            plan = PLANS[key, activation, layout]
        except (KeyError, TypeError):  # a new call, or an unhashable option that is refused below
            pass
        else:
            return plan.route.run(X, W, b)
    plan, (X, W, b) = plan_linear(X, W, b, activation, layout)
    return plan.route.run(X, W, b)
