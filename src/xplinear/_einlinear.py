"""`einlinear` and its gradients."""

from collections.abc import Hashable, Iterable
from typing import Any, overload

from ._backends import signature
from ._gradients import planned_vjp
from ._lowering import Lowering, lower
from ._operands import gather
from ._plan import check_activation, is_reusable, remember
from ._pullbacks import checked_cotangent, refuse_complex
from ._typing import Activation, ArrayT, Pullback

_LOWERINGS: dict[Hashable, Lowering] = {}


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
    lowering, (X, W, b) = _plan(spec, X, W, b, activation)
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
    lowering, operands = _plan(spec, X, W, b, activation)
    backend = lowering.plan.backend
    refuse_complex("einlinear_vjp", lowering.plan.call.dtype)
    product, pull = planned_vjp(lowering.plan, *lowering.operands(*operands))
    Y = lowering.y.undo(backend, product)

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        dY = checked_cotangent(backend, dY, Y, lowering.shape)
        gradients = pull(lowering.y.apply(backend, dY), wrt=wrt)
        return tuple(
            gradient if gradient is None or step is None else step.undo(backend, gradient)
            for gradient, step in zip(gradients, (lowering.x, lowering.w, lowering.b), strict=True)
        )

    return Y, pullback


def _plan(spec: str, X: Any, W: Any, b: Any, activation: Any) -> tuple[Lowering, list[Any]]:
    check_activation(activation)
    if not isinstance(spec, str):
        raise TypeError(
            f'spec must be a string such as "bn,mn->bm", not {type(spec).__name__}. The order is '
            "einlinear(spec, X, W, b)."
        )
    key = signature(X, W, b)
    try:
        lowering = None if key is None else _LOWERINGS.get((key, spec, activation))
    except TypeError:  # symbolic lengths have no hash
        key = lowering = None
    if lowering is not None:
        return lowering, [X, W, b]
    operands = gather({"X": X, "W": W, "b": b})
    lowering = lower(spec, operands, activation)
    if operands.arrays[0] is not X and operands.arrays[1] is not W:
        lowering.check_labels(X, W)
    if key is not None and is_reusable(operands, [X, W, b]):
        remember(_LOWERINGS, (key, spec, activation), lowering)
    return lowering, operands.arrays
