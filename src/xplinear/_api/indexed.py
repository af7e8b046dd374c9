"""`indexed_linear` and its gradients."""

from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

from numpy import ndarray

from .._core.typing import ArrayT, Layout, Pullback
from .._dispatch import is_dynamo_tracing
from .._plan.experts import chosen
from .._plan.experts.gradients import indexed_vjp
from .._plan.experts.plan import INDEXED, IndexedPlan, plan_frozen_experts, plan_indexed, terms
from .._plan.pullbacks import minding_labels, refuse_complex
from .._standard.activations import Activation
from .layers import FrozenLinear, Linear


class _Options(TypedDict, total=False):
    activation: Activation | None
    layout: Layout


@overload
def indexed_linear(
    X: ArrayT, W: Any, index: Any, b: Any = None, **options: Unpack[_Options]
) -> ArrayT: ...
@overload
def indexed_linear(
    X: Any, W: Any, index: Any, b: Any = None, **options: Unpack[_Options]
) -> Any: ...
def indexed_linear(
    X: Any,
    W: Any,
    index: Any,
    b: Any = None,
    *,
    activation: Activation | None = None,
    layout: Layout = "out_in",
) -> Any:
    """``activation(X W[index]ᵀ + b[index])``: each row takes the expert that `index` names.

    Parameters
    ----------
    X : array, shape (..., n)
    W : array, shape (E, m, n), or (E, n, m) with ``layout="in_out"``
        Or a tuple of E frozen layers of one shape and activation, with their own biases.
    index : integer array
        From 0 to E - 1. It broadcasts against the leading axes of `X`: for top-k routing, pass
        ``X[:, None, :]`` and an index of shape (tokens, k).
    b : None or array, shape (E, m)
    activation, layout
        As in `linear`.

    Returns
    -------
    array, shape (..., m)

    Raises
    ------
    IndexError
        For an index out of range. Where it is lazy, traced or on a GPU, its row is NaN instead.
    """
    is_eager = type(X) is ndarray or not is_dynamo_tracing()
    if is_eager:
        if isinstance(W, (tuple, list)):
            Y = chosen.on_chosen(X, W, index, activation, layout) if b is None else None
        else:
            Y = INDEXED.repeat(X, W, index, b, activation, layout)
        if Y is not None:
            return Y
    plan, operands = _planned(X, W, index, b, activation, layout)
    if is_eager and plan.call.frozen is not None:
        chosen.remember(X, W, index, activation, layout, plan)
    return plan.route.run(*operands)


@overload
def indexed_linear_vjp(
    X: ArrayT, W: Any, index: Any, b: Any = None, **options: Unpack[_Options]
) -> tuple[ArrayT, Pullback]: ...
@overload
def indexed_linear_vjp(
    X: Any, W: Any, index: Any, b: Any = None, **options: Unpack[_Options]
) -> tuple[Any, Pullback]: ...
def indexed_linear_vjp(
    X: Any,
    W: Any,
    index: Any,
    b: Any = None,
    *,
    activation: Activation | None = None,
    layout: Layout = "out_in",
) -> tuple[Any, Pullback]:
    """``(Y, pullback)`` for `indexed_linear`.

    ``pullback(dY, wrt=None)`` returns ``(dX, dW, db)``, as in `linear_vjp`. An expert that no row
    chose gets zeros, and frozen layers get None. Operands are held by reference: pull back before
    updating them.
    """
    plan, operands = _planned(X, W, index, b, activation, layout)
    refuse_complex("indexed_linear_vjp", plan.call.product.dtype)
    Y, pullback = indexed_vjp(plan, *operands)
    given = X, W[0]._state.labels if plan.call.frozen else W, index, b
    return Y, minding_labels(pullback, given, lambda: terms(plan.call, *given))


def _planned(
    X: Any, W: Any, index: Any, b: Any, activation: Any, layout: Any
) -> tuple[IndexedPlan, Sequence[Any]]:
    if not isinstance(W, (tuple, list)):
        if isinstance(W, (Linear, FrozenLinear)):
            raise TypeError("W is one layer. Pass a tuple with a frozen layer for each expert.")
        return plan_indexed(X, W, index, b, activation, layout)
    layers = [layer._state for layer in W if isinstance(layer, FrozenLinear)]
    if layers and len(layers) == len(W):
        return plan_frozen_experts(X, layers, index, b, activation, layout)
    if layers or any(isinstance(layer, Linear) for layer in W):
        number = next(i for i, layer in enumerate(W) if not isinstance(layer, FrozenLinear))
        raise TypeError(
            f"W[{number}] is a {type(W[number]).__name__}, but layers in W must all be frozen. "
            "Call freeze() on each, or stack their weights into one (E, m, n) array."
        )
    return plan_indexed(X, W, index, b, activation, layout)
