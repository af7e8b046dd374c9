"""`linear` under torch's autograd, and `attention` on tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..harness import contenders as ways
from ..harness.cases import Attention, Linear
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library


@dataclass(frozen=True)
class WithGradients(Linear):
    """Y, and the gradients of X, W and b for a cotangent equal to Y."""

    @property
    def flops(self) -> int:
        return 3 * super().flops

    def checked_part(self, result: Array) -> Array:
        return result[:16]

    def answers(self) -> list[Array]:
        X, W, b = self._operands_in_float64()
        Z = X @ W.T + b
        Y = np.maximum(Z, 0) if self.activation else Z  # which ReLU's slope leaves as it is
        return [Y[:16], Y[:16] @ W, Y[:, :16].T @ X, Y.sum(axis=0)[:16]]


def _layer(is_ours: bool, case: Linear, library: Library) -> Callable[..., Array]:
    import xplinear

    if is_ours:
        return partial(xplinear.linear, activation=case.activation)
    linear = library.xp.nn.functional.linear
    return (lambda X, W, b: linear(X, W, b).relu_()) if case.activation else linear


def training_step(is_ours: bool, case: WithGradients, library: Library, *operands: Array) -> Call:
    layer, learned = _layer(is_ours, case, library), [each.requires_grad_() for each in operands]

    def call() -> list[Array]:
        Y = layer(*learned)
        return [Y.detach(), *library.xp.autograd.grad(Y, learned, Y.detach())]

    return call


def _on_torch(name: str, way: Callable[..., Call], *options: Any) -> Contender:
    return Contender(name, partial(way, *options), "torch")


def _shapes(kind: Any, text: str, **fields: Any) -> list[Any]:
    lengths = ([int(length) for length in word.split(",")] for word in text.split())
    return [kind((rows,), n, m, **fields) for rows, n, m in lengths]


_TRAINED = _shapes(WithGradients, "1,768,3072 4,768,3072 16,768,3072 128,768,3072 1024,384,1536")
_TRAINED += _shapes(WithGradients, "64,784,512 512,768,768 2048,768,16", activation="relu")
_LENGTHS = [Attention(1, keys) for keys in (128, 1024, 4096)]
_LENGTHS += [Attention(length, length) for length in (32, 128, 512, 1024)]
_LENGTHS += [Attention(4096, 4096, 4)]

COMPARISONS = [
    Comparison(
        "torch-training",
        "`linear` and its three gradients by autograd",
        _on_torch("`linear`", training_step, True),
        [_on_torch("`F.linear`", training_step, False)],
        _TRAINED,
    ),
    Comparison(
        "torch-attention-lengths",
        "`attention`, one query to L = 4096",
        Contender("`attention`", ways.attention, "torch"),
        [Contender("torch's fused attention", ways.torch_attention, "torch")],
        _LENGTHS,
    ),
]
