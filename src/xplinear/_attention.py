"""`attention` and its gradients."""

from collections.abc import Iterable
from typing import Any, overload

from ._attention_plan import plan_attention
from ._pullbacks import checked_cotangent, wanted_gradients
from ._typing import ArrayT, Causal, Pullback


@overload
def attention(
    Q: ArrayT,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> ArrayT: ...
@overload
def attention(
    Q: Any,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Any: ...
def attention(
    Q: Any,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Any:
    """``softmax(Q Kᵀ · scale + bias) V``.

    Parameters
    ----------
    Q, K, V : arrays of shapes (..., L, D), (..., S, D) and (..., S, E)
        Leading axes broadcast.
    mask : boolean array, optional
        True attends. It has the scores' rank, or is (S,) or (L, S). Masked `V` must be finite.
    bias : floating array, optional
        Added to the scores; shaped like `mask`.
    causal : bool, "lower_right" or "upper_left"
        True needs L == S. "lower_right" takes the queries as the last L positions (a key-value
        cache), "upper_left" as the first L (torch's meaning).
    scale : float, optional
        1/√D by default.
    grouped : bool
        Axis -3 is heads, `K` and `V` have fewer, and consecutive query heads share one.

    Returns
    -------
    array, shape (..., L, E)
        A row with nothing to attend is zeros.
    """
    named = {"Q": Q, "K": K, "V": V, "mask": mask, "bias": bias}
    backend, call, arrays = plan_attention(named, causal, scale, grouped)
    return backend.attention(call, *arrays)


@overload
def attention_vjp(
    Q: ArrayT,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> tuple[ArrayT, Pullback]: ...
@overload
def attention_vjp(
    Q: Any,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> tuple[Any, Pullback]: ...
def attention_vjp(
    Q: Any,
    K: Any,
    V: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: Causal = False,
    scale: float | None = None,
    grouped: bool = False,
) -> tuple[Any, Pullback]:
    """``(Y, pullback)`` for `attention`.

    ``pullback(dY, wrt=None)`` returns ``(dQ, dK, dV, dbias)``; `wrt` is as in `linear_vjp`.
    Operands are held by reference: pull back before updating them.
    """
    named = {"Q": Q, "K": K, "V": V, "mask": mask, "bias": bias}
    backend, call, (Q, K, V, mask, bias) = plan_attention(named, causal, scale, grouped)
    Y = backend.attention(call, Q, K, V, mask, bias)

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        wanted = wanted_gradients(backend, {"Q": Q, "K": K, "V": V, "bias": bias}, wrt)
        dY = checked_cotangent(backend, dY, Y, call.shape)
        if not any(wanted):
            return None, None, None, None
        return backend.attention_gradients(call, Q, K, V, mask, bias, dY, wanted)

    return Y, pullback
