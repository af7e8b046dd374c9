"""The formulas in plain array code. In float64 they are also the references."""

import math
from typing import Any

import numpy as np

Array = Any

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715


def activate(xp: Any, Z: Array, activation: str | None) -> Array:
    if activation is None:
        return Z
    if activation == "relu":
        return xp.maximum(Z, 0)
    if activation == "gelu":  # for answers, on NumPy
        return 0.5 * Z * (1 + np.vectorize(math.erf)(Z / math.sqrt(2)))
    if activation == "gelu_tanh":
        return 0.5 * Z * (1 + xp.tanh(GELU_SCALE * (Z + GELU_CUBIC * Z * Z * Z)))
    raise ValueError(f"The benchmarks have no formula for {activation!r}; add it to formulas.py.")


def activate_in_place(Z: Array, activation: str | None) -> Array:
    """NumPy at its best: no power, and one temporary at most."""
    if activation != "gelu_tanh":
        return np.maximum(Z, 0, out=Z) if activation == "relu" else activate(np, Z, activation)
    Y = Z * Z
    Y *= GELU_SCALE * GELU_CUBIC
    Y += GELU_SCALE
    Y *= Z
    np.tanh(Y, out=Y)
    Y += 1
    Y *= Z
    Y *= 0.5
    return Y


def layer(X: Array, W: Array, b: Array, activation: str | None) -> Array:
    return activate(np, X @ W.T + b, activation)


def layer_in_place(X: Array, W: Array, b: Array, activation: str | None) -> Array:
    Z = X @ W.T
    Z += b
    return activate_in_place(Z, activation)


def causal_bias(positions: Array, keys: int, dtype: str) -> Array:
    """0 where a query at one of these positions may see a key, and -inf elsewhere."""
    return np.where(np.arange(keys) <= positions[:, None], 0, -np.inf).astype(dtype)


def softmax(xp: Any, scores: Array) -> Array:
    weights = xp.exp(scores - xp.max(scores, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def attention_weights(xp: Any, Q: Array, K: Array, bias: Array | None) -> Array:
    scores = Q @ xp.matrix_transpose(K) / math.sqrt(Q.shape[-1])
    return softmax(xp, scores if bias is None else scores + bias)
