"""`attention` and its gradients."""

from collections.abc import Iterable
from typing import Any, TypedDict, Unpack, overload

from numpy import ndarray

from .._core.calls import AttentionGradientCall, AttentionOperands
from .._core.typing import ArrayT, Causal, Pullback
from .._dispatch import is_dynamo_tracing
from .._plan.attention.options import AttentionOptions
from .._plan.attention.plan import ATTENTION, plan_attention
from .._plan.cache import routed
from .._plan.inputs.labels import attention_terms
from .._plan.pullbacks import Kept, checked_cotangent, minding_labels, wanted_gradients

_repeat = ATTENTION.repeat


class _Options(TypedDict, total=False):
    mask: Any
    bias: Any
    causal: Causal
    scale: float | None
    grouped: bool
    window: tuple[int | None, int | None] | None
    softcap: float | None
    sinks: Any
    quantize_inputs: bool


@overload
def attention(Q: ArrayT, K: Any, V: Any, **options: Unpack[_Options]) -> ArrayT: ...
@overload
def attention(Q: Any, K: Any, V: Any, **options: Unpack[_Options]) -> Any: ...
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
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    quantize_inputs: bool = False,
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
    window : (left, right), optional
        The query at position p sees keys p - left to p + right; None leaves a side open. With
        L != S, `causal` gives the positions. transformers' ``sliding_window=w`` is ``(w - 1, 0)``.
    softcap : float, optional
        Scores become ``softcap · tanh(scores / softcap)``, before `bias` and the masks.
    sinks : floating array of shape (H,) or (), optional
        A logit for each query head on axis -3, which joins the softmax's sum and has no value.
    quantize_inputs : bool
        Lets the CPU kernel round `Q`, `K` and `V` for speed, which adds an error of at most 0.5%
        of the result's norm. Other routes, and calls that need gradients, ignore it.

    Returns
    -------
    array, shape (..., L, E)
        A row with nothing to attend is zeros.
    """
    # The plan gets only what the fast path's key is made of, so no keyword can be overlooked.
    arguments = Q, K, V, mask, bias, sinks, causal, scale, grouped, window, softcap, quantize_inputs
    if type(Q) is ndarray or not is_dynamo_tracing():
        Y = _repeat(*arguments)
        if Y is not None:
            return Y
    given, options = AttentionOperands(*arguments[:6]), AttentionOptions(*arguments[6:])
    plan, operands = plan_attention(given, options)
    return plan.route.run(operands)


@overload
def attention_vjp(
    Q: ArrayT, K: Any, V: Any, **options: Unpack[_Options]
) -> tuple[ArrayT, Pullback]: ...
@overload
def attention_vjp(Q: Any, K: Any, V: Any, **options: Unpack[_Options]) -> tuple[Any, Pullback]: ...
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
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    quantize_inputs: bool = False,
) -> tuple[Any, Pullback]:
    """``(Y, pullback)`` for `attention`.

    ``pullback(dY, wrt=None)`` returns ``(dQ, dK, dV, dbias)``, and with `sinks` a fifth item,
    ``dsinks``. `wrt` is as in `linear_vjp`. Operands are held by reference: pull back before
    updating them.
    """
    given = AttentionOperands(Q, K, V, mask, bias, sinks)
    (backend, call, forward), operands = plan_attention(
        given, AttentionOptions(causal, scale, grouped, window, softcap, quantize_inputs)
    )
    kept = Kept(**operands.named())
    operands = AttentionOperands(*kept.arrays)
    Y, saved = (forward.saving and forward.saving(operands)) or (forward.run(operands), None)
    differentiable = {"Q": operands.Q, "K": operands.K, "V": operands.V, "bias": operands.bias}
    if sinks is not None:
        differentiable["sinks"] = operands.sinks

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        wanted = wanted_gradients(backend.library, differentiable, wrt)
        dY = checked_cotangent(backend.library, dY, Y, call.shape)
        found = {}
        if wanted:
            kept.check(operands._fields)
            backward = routed(backend, AttentionGradientCall(call, wanted), dY)
            found = backward.run(operands, dY, saved)
        if "sinks" in found:
            found["sinks"] = found["sinks"][..., 0, 0]
        return tuple(found.get(name) for name in differentiable)

    return Y, minding_labels(pullback, given, lambda: attention_terms(given.named(), Y.ndim))
