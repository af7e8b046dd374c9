"""Calls of every public function whose batch and sequence lengths a tracer must follow."""

import math
from collections.abc import Callable
from typing import NamedTuple

from reference import random

from xplinear import Linear, attention, attention_vjp, einlinear, einlinear_vjp, linear, linear_vjp


class Case(NamedTuple):
    function: Callable
    # A word for each operand and a character for each axis: B, L and S vary. "?" marks a mask.
    operands: str

    def axes(self):
        return [word.removeprefix("?") for word in self.operands.split()]

    def arrays(self, B, L, S):
        lengths = {"B": B, "L": L, "S": S}
        arrays = []
        for seed, word in enumerate(self.operands.split()):
            values = random([lengths.get(a) or int(a) for a in word.removeprefix("?")], seed=seed)
            arrays.append(values > -0.5 if word.startswith("?") else values)
        return arrays


def _with_gradients(Y, pullback):
    return Y, *(gradient for gradient in pullback(Y) if gradient is not None)


def _linears(X, W, b, rows, row):
    return (
        linear(X, W, b, activation="relu"),
        linear(X, W[0], 0.5),
        linear(X, W, rows),
        Linear(W, row)(X),
        *_with_gradients(*linear_vjp(X, W, rows, activation="tanh")),
        *_with_gradients(*linear_vjp(X, W.T, row, layout="in_out")),
        *_with_gradients(*Linear(W, b).vjp(X)),
    )


def _einlinears(X, W, b, other, shared):
    return (
        einlinear("bld,hkd->bhlk", X, W, b),
        *_with_gradients(*einlinear_vjp("bld,hkd->bhlk", X, W, b, activation="relu")),
        *_with_gradients(*einlinear_vjp("bld,bsd->bls", X, other)),
        *_with_gradients(*einlinear_vjp("bld,csd->cbsl", X, other)),
        *_with_gradients(*einlinear_vjp("...ld,...kd->...kl", X, shared)),
    )


def _causal(Q, padding):
    return attention(Q, Q, Q, causal=True), attention(Q, Q, Q, causal=True, mask=padding)


def _cached(Q, K, V, padding, bias):
    return (
        attention(Q, K, V, causal="lower_right", grouped=True),
        attention(Q, K, K, causal="upper_left", grouped=True, scale=1 / math.pi),
        attention(Q, K, V, mask=padding, bias=bias, grouped=True),
    )


def _broadcast(Q, K, V, mask):
    return attention(Q, K, V, mask=mask), attention(Q[0, 0], V, V), attention(Q[:, None], K, K)


def _pulled_back(Q, K, V, padding, bias):
    options = {"mask": padding, "bias": bias, "causal": "lower_right", "grouped": True}
    return _with_gradients(*attention_vjp(Q, K, V, **options))


def _windowed(Q, K, V, sinks):
    options = {"causal": "lower_right", "grouped": True, "window": (2, 0)}
    return (
        attention(Q, K, V, **options),
        attention(Q, Q, Q, window=(None, 1)),
        attention(Q, K, V, softcap=0.8, sinks=sinks, **options),
        *_with_gradients(*attention_vjp(Q, K, V, softcap=0.8, sinks=sinks, **options)),
    )


CASES = {
    "linear": Case(_linears, "BL4 34 3 L3 13"),
    "einlinear": Case(_einlinears, "BL4 234 23 BS4 134"),
    "causal": Case(_causal, "B2L4 ?B11L"),
    "cached": Case(_cached, "B4L3 B2S3 B2S5 ?B4LS LS"),
    "broadcast": Case(_broadcast, "12L4 S4 B1S4 ?L1"),
    "windowed": Case(_windowed, "B4L3 B2S3 B2S5 4"),
    "attention_vjp": Case(_pulled_back, "B4L3 12S3 B2S5 ?B11S LS"),
}
# (B, L, S): equal to each other and to fixed axes, in either order, and 1.
LENGTHS = [(3, 4, 4), (2, 9, 3), (4, 2, 6), (1, 1, 5), (2, 3, 1)]
