"""What `einlinear`, `attention` and the pullbacks should return, in float64."""

import numpy as np
import pytest
from reference import activate, assert_close, widen

# The backends that pay neither a compilation nor a task graph for each new shape.
EAGER = ("numpy", "torch", "torch-cuda", "cupy", "strict")
WITH_HALVES = ("numpy", "torch", "torch-cuda", "cupy", "jax", "dask")
EAGER_WITH_HALVES = pytest.mark.only("numpy", "torch", "torch-cuda", "cupy")
# A result that passes through an exponential, or through several sums, in its own precision.
CHAINED_ROUNDINGS = 32
HALVES = [
    pytest.param("float16", marks=pytest.mark.only(*WITH_HALVES)),
    pytest.param("bfloat16", marks=EAGER_WITH_HALVES),
]


def einlinear(spec, X, W, b=None, *, activation=None):
    """For a spec whose `...`, if there is one, is not W's."""
    Z = np.einsum(spec, widen(X), widen(W))
    if np.size(b) > 1 or np.ndim(b) > 1:
        inputs, output = spec.replace(" ", "").split("->")
        labels = output.replace("...", "." * (Z.ndim - len(output.replace("...", ""))))
        in_w = set(inputs.split(",")[1])
        Z = Z + widen(b)[tuple(slice(None) if label in in_w else None for label in labels)]
    elif b is not None:
        Z = Z + widen(b).reshape(())
    return activate(Z, activation)


def attention(
    Q,
    K,
    V,
    *,
    mask=None,
    bias=None,
    causal=False,
    scale=None,
    grouped=False,
    window=None,
    softcap=None,
    sinks=None,
):
    Q, K, V = widen(Q), widen(K), widen(V)
    if grouped:
        K, V = (np.repeat(array, Q.shape[-3] // array.shape[-3], axis=-3) for array in (K, V))
    (L, D), S = Q.shape[-2:], K.shape[-2]
    seen = np.tri(L, S, S - L if causal == "lower_right" else 0 if causal else S, dtype=bool)
    left, right = (np.inf if side is None else float(side) for side in window or (None, None))
    ahead = np.arange(S) - np.arange(L)[:, None] - (S - L if causal == "lower_right" else 0)
    seen &= (-left <= ahead) & (ahead <= right)
    with np.errstate(all="ignore"):
        scores = Q @ K.mT * (max(D, 1) ** -0.5 if scale is None else scale)
        scores = scores if softcap is None else softcap * np.tanh(scores / softcap)
        scores = scores if bias is None else scores + widen(bias)
        scores = np.where(seen if mask is None else seen & mask, scores, -np.inf)
        if sinks is not None:
            column = widen(sinks)[..., None, None] + np.zeros((*scores.shape[:-1], 1))
            scores = np.concatenate([scores, column], axis=-1)
        peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - peak)
        weights = np.where(peak == -np.inf, 0, weights / weights.sum(axis=-1, keepdims=True))
        return weights[..., :S] @ V


def finite_differences(function, operands, dY):
    """The gradient of ``sum(function(*operands) * dY)`` for each operand, one entry at a time."""
    step, dY = 1e-6, widen(dY)
    operands = [None if operand is None else widen(operand) for operand in operands]
    gradients = [None if operand is None else np.zeros(operand.shape) for operand in operands]
    for operand, gradient in zip(operands, gradients, strict=True):
        for index in () if operand is None else np.ndindex(operand.shape):
            value = operand[index]
            operand[index] = value + step
            above = function(*operands)
            operand[index] = value - step
            gradient[index] = np.sum((above - function(*operands)) * dY) / (2 * step)
            operand[index] = value
    return gradients


def slope(function, operands, position, direction, dY):
    """The derivative of ``sum(function(*operands) * dY)`` as one operand moves in `direction`."""
    step = 1e-5

    def moved(distance):
        arguments = list(operands)
        arguments[position] = widen(operands[position]) + distance * direction
        return function(*arguments)

    return np.sum((moved(step) - moved(-step)) * widen(dY)) / (2 * step)


def assert_gradients(xp, gradients, expected, dtype="float32"):
    """`expected` comes from `finite_differences`, whose own error is far below float32's."""
    for gradient, wanted in zip(gradients, expected, strict=True):
        if wanted is None:
            assert gradient is None
        else:
            bound = CHAINED_ROUNDINGS * 2.0**-24 * max(np.linalg.norm(wanted), 1)
            assert_close(xp, gradient, wanted, dtype, bound=bound)


def sent(xp, options):
    """Keyword arguments with their NumPy arrays moved to the backend."""
    return {
        name: xp.asarray(value) if isinstance(value, np.ndarray) else value
        for name, value in options.items()
    }
