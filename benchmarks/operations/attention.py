"""Attention's options, its backward pass, and a grouped decode step."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..harness import contenders as ways
from ..harness import formulas
from ..harness.cases import Attention, AttentionGradients
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library
from . import masks


@dataclass(frozen=True)
class Variant(Attention):
    """Causal attention with a window of so many keys, a cap, sinks, or fewer heads of K and V."""

    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    group: int = 1

    @property
    def label(self) -> str:
        extras = [
            self.window and f"window {self.window}",
            self.softcap and f"cap {self.softcap:g}",
            self.has_sinks and "sinks",
            self.group > 1 and f"on {self.heads // self.group} heads",
        ]
        return ", ".join([super().label, *filter(None, extras)])

    @property
    def flops(self) -> int:
        visible = np.minimum(self.positions + 1, self.window or self.keys).sum()
        return 4 * self.heads * self.depth * int(visible)

    @property
    def sinks(self) -> Array:
        return np.linspace(-2, 6, self.heads, dtype="float32")

    def operands(self) -> list[Array]:
        Q, *shared = super().operands()
        return [Q, *(array[:, :: self.group].copy() for array in shared)]

    def answers(self) -> list[Array]:
        Q, K, V = self.operands()
        Q, positions = self.checked_part(Q), self.checked_part(self.positions[:, None])
        behind = positions - np.arange(self.keys)
        is_seen = (behind >= 0) & (behind < (self.window or self.keys))
        heads = []
        for head in range(self.heads):
            keys, values = (array[0, head // self.group].astype("float64") for array in (K, V))
            scores = Q[0, head] @ keys.T / self.depth**0.5
            scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
            sink = np.full(positions.shape, self.sinks[head] if self.has_sinks else -np.inf)
            weights = formulas.softmax(np, np.hstack([np.where(is_seen, scores, -np.inf), sink]))
            heads.append(weights[:, :-1] @ values)
        return [np.stack(heads)[None]]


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


def with_options(case: Variant, library: Library, Q: Array, K: Array, V: Array) -> Call:
    from xplinear import attention

    options: dict[str, Any] = {"causal": "lower_right", "grouped": True, "softcap": case.softcap}
    options["window"] = (case.window - 1, 0) if case.window else None
    options["sinks"] = library.send(case.sinks) if case.has_sinks else None
    return lambda: attention(Q, K, V, **options)


def torch_grouped(case: Variant, library: Library, Q: Array, K: Array, V: Array) -> Call:
    """One query, which sees every key."""
    attend = library.xp.nn.functional.scaled_dot_product_attention
    return lambda: attend(Q, K, V, enable_gqa=True)


def torch_stacked(case: Variant, library: Library, Q: Array, K: Array, V: Array) -> Call:
    """A group's heads as the queries of one head, so that torch too reads its keys once."""
    attend = library.xp.nn.functional.scaled_dot_product_attention
    stacked = Q.reshape(1, -1, case.group, case.depth)
    return lambda: attend(stacked, K, V).reshape(Q.shape)


def torch_autograd(case: AttentionGradients, library: Library, *operands: Array) -> Call:
    torch, dY = library.xp, operands[3]
    learned = [array.detach().requires_grad_() for array in operands[:3]]

    def call() -> list[Array]:
        with torch.enable_grad():
            Y = torch.nn.functional.scaled_dot_product_attention(*learned, is_causal=True)
        return [Y.detach(), *torch.autograd.grad(Y, learned, dY)]

    return call


def plain(case: Variant) -> Variant:
    return replace(case, window=None, softcap=None, has_sinks=False)


def ten_times_as_long(case: Variant) -> Variant:
    return replace(case, queries=10 * case.queries, keys=10 * case.keys)


_OURS = Contender("`attention`", with_options)
_PLAIN = Contender("the causal call without", with_options, variant=plain)
_WINDOWED = [Variant(4096, 4096, 4, window=128)]
_SHAPES = [Variant(1024, 1024), Variant(1, 4096, 32, 128, group=4)]

COMPARISONS = [
    Comparison("attention-window", "NumPy: `attention` with a window", _OURS, [_PLAIN], _WINDOWED),
    Comparison(
        "attention-window-growth",
        "NumPy: `attention` with a window, ten times as long",
        replace(_OURS, variant=ten_times_as_long),
        [_OURS],
        _WINDOWED,
        "x the time",
    ),
    *(
        Comparison(
            f"attention-{name}",
            f"NumPy: `attention` with `{name}`",
            _OURS,
            [_PLAIN],
            [replace(case, **option) for case in _SHAPES],
            "x the time",
        )
        for name, option in [("softcap", {"softcap": 50.0}), ("sinks", {"has_sinks": True})]
    ),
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
    Comparison(
        "attention-grouped",
        "NumPy: `attention`, one query on grouped heads",
        _OURS,
        [
            Contender("torch with `enable_gqa`", torch_grouped, "torch"),
            Contender("torch with a group as queries", torch_stacked, "torch"),
        ],
        [Variant(1, 4096, 32, depth, group=4) for depth in (64, 128)],
    ),
]
