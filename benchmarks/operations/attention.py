"""Attention with rounded inputs, and its backward pass."""

from dataclasses import dataclass

import numpy as np

from ..harness import contenders as ways
from ..harness.cases import Attention, AttentionGradients
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library
from . import masks


@dataclass(frozen=True)
class Rounded(Attention):
    """For `quantize_inputs`. Unless it is causal, every query sees every key, as in an encoder."""

    is_causal: bool = False
    precision = "int16"

    @property
    def label(self) -> str:
        return super().label + ", causal" * self.is_causal

    @property
    def flops(self) -> int:
        every = 4 * self.heads * self.depth * self.queries * self.keys
        return super().flops if self.is_causal else every

    @property
    def positions(self) -> Array:
        return super().positions if self.is_causal else np.full(self.queries, self.keys - 1)


def rounding(case: Rounded, library: Library, *operands: Array, rounds: bool = True) -> Call:
    from xplinear import attention

    return lambda: attention(*operands, causal=case.is_causal, quantize_inputs=rounds)


def not_rounding(case: Rounded, library: Library, *operands: Array) -> Call:
    return rounding(case, library, *operands, rounds=False)


def torch_autograd(case: AttentionGradients, library: Library, *operands: Array) -> Call:
    torch, dY = library.xp, operands[3]
    learned = [array.detach().requires_grad_() for array in operands[:3]]

    def call() -> list[Array]:
        with torch.enable_grad():
            Y = torch.nn.functional.scaled_dot_product_attention(*learned, is_causal=True)
        return [Y.detach(), *torch.autograd.grad(Y, learned, dY)]

    return call


COMPARISONS = [
    Comparison(
        "attention-quantized",
        "NumPy: `attention` with `quantize_inputs`",
        Contender("`quantize_inputs=True`", rounding),
        [Contender("`attention` without", not_rounding)],
        [
            Rounded(128, 128),
            Rounded(197, 197),
            Rounded(384, 384, depth=32),
            Rounded(1500, 1500, 6),
            Rounded(512, 512, 8, 128, is_causal=True),
        ],
    ),
    *masks.COMPARISONS,
    Comparison(
        "attention-backward",
        "NumPy: `attention_vjp` and its pullback",
        Contender("`attention_vjp`", ways.attention_vjp),
        [Contender("torch's fused attention with autograd", torch_autograd, "torch")],
        [
            AttentionGradients(64, 64, 64, 32),
            AttentionGradients(64, 64, 96, 64),
            AttentionGradients(1024, 1024),
        ],
    ),
]
