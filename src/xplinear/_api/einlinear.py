"""`einlinear` and its gradients."""

from collections.abc import Iterable
from typing import Any, overload

from .._core.typing import ArrayT, Pullback
from .._plan.einsum.plan import plan_einlinear
from .._plan.linear.gradients import planned_vjp
from .._plan.pullbacks import checked_cotangent, minding_labels, refuse_complex
from .._standard.activations import Activation


@overload
def einlinear(
    spec: str, X: ArrayT, W: Any, b: Any = None, *, activation: Activation | None = None
) -> ArrayT: ...
@overload
def einlinear(
    spec: str, X: Any, W: Any, b: Any = None, *, activation: Activation | None = None
) -> Any: ...
def einlinear(
    spec: str, X: Any, W: Any, b: Any = None, *, activation: Activation | None = None
) -> Any:
    """``activation(einsum(spec, X, W) + b)``: the linear map with a paper's indices.

    Parameters
    ----------
    spec : str
        Einsum notation with an explicit output, such as ``"bld,hkd->bhlk"``; ``...`` is allowed.
        Indices in both operands and the output are batch axes.
    X, W : array
    b : None, scalar or array
        Has the output indices that `W` has, in the output's order: (h, k) above.
    activation : None or str
        As in `linear`.
    """
    lowering, (X, W, b) = plan_einlinear(spec, X, W, b, activation)
    return lowering(X, W, b)


@overload
def einlinear_vjp(
    spec: str, X: ArrayT, W: Any, b: Any = None, *, activation: Activation | None = None
) -> tuple[ArrayT, Pullback]: ...
@overload
def einlinear_vjp(
    spec: str, X: Any, W: Any, b: Any = None, *, activation: Activation | None = None
) -> tuple[Any, Pullback]: ...
def einlinear_vjp(
    spec: str, X: Any, W: Any, b: Any = None, *, activation: Activation | None = None
) -> tuple[Any, Pullback]:
    """``(Y, pullback)`` for `einlinear`; ``pullback(dY, wrt=None)`` is as in `linear_vjp`."""
    lowering, operands = plan_einlinear(spec, X, W, b, activation)
    library = lowering.plan.backend.library
    refuse_complex("einlinear_vjp", lowering.plan.call.dtype)
    product, pull = planned_vjp(lowering.plan, *lowering.operands(*operands))
    Y = lowering.y.undo(library, product)

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        dY = checked_cotangent(library, dY, Y, lowering.shape)
        gradients = pull(lowering.y.apply(library, dY), wrt=wrt)
        return tuple(
            gradient if gradient is None or step is None else step.undo(library, gradient)
            for gradient, step in zip(gradients, (lowering.x, lowering.w, lowering.b), strict=True)
        )

    return Y, minding_labels(pullback, (X, W, b), lambda: lowering.terms(X, W, b))
