"""Attention under masks that hide whole blocks, beside calls on the visible keys alone."""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..harness import formulas
from ..harness.cases import Attention
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library


@dataclass(frozen=True)
class Masked(Attention):
    """Texts of some lengths: a padded batch, or causal documents that are packed into one row."""

    lengths: tuple[int, ...] = ()
    is_packed: bool = False
    has_gradients: bool = False
    is_apart: bool = False  # whether each text has results of its own

    @property
    def label(self) -> str:
        texts = f"{len(self.lengths)} {'documents' if self.is_packed else 'padded texts'}"
        return f"{super().label}, {texts}" + ", forward and backward" * self.has_gradients

    @property
    def flops(self) -> int:
        return 0

    @property
    def texts(self) -> list[tuple[Any, Any]]:
        """For each, the index of its queries and that of its keys."""
        if not self.is_packed:
            return [(np.s_[i], np.s_[i, :, :n]) for i, n in enumerate(self.lengths)]
        bounds = pairwise(accumulate(self.lengths, initial=0))
        return [2 * (np.s_[0, :, first:end],) for first, end in bounds]

    @property
    def mask(self) -> Array:
        """With a row for each query, as transformers makes it."""
        if not self.is_packed:
            is_token = np.arange(self.keys) < np.reshape(self.lengths, (-1, 1, 1, 1))
            return np.repeat(is_token, self.queries, axis=2)
        document = np.repeat(np.arange(len(self.lengths)), self.lengths)
        return np.tril(document[:, None] == document)

    def operands(self) -> list[Array]:
        batch = 1 if self.is_packed else len(self.lengths)
        merged = Attention(self.queries, self.keys, batch * self.heads, self.depth)
        return [array.reshape(batch, self.heads, -1, self.depth) for array in merged.operands()]

    def checked_part(self, result: Array) -> Array:
        return result[..., -1, :, :]

    def answers(self) -> list[Array]:
        """Of the last head, with Q as the gradient of Y."""
        operands = [array[:, -1:] for array in self._operands_in_float64()]
        count = 4 if self.has_gradients else 1
        whole, apart = [np.zeros_like(array) for array in (operands[0], *operands)], []
        for queries, keys in self.texts:
            Q, K, V = operands[0][queries], operands[1][keys], operands[2][keys]
            length = K.shape[-2]
            causal = formulas.causal_bias(np.arange(length), length, "float64")
            P = formulas.attention_weights(np, Q, K, causal if self.is_packed else None)
            dP = Q @ V.mT
            dS = P * (dP - np.sum(P * dP, axis=-1, keepdims=True)) / self.depth**0.5
            parts = [P @ V, dS @ K, dS.mT @ Q, P.mT @ Q]
            apart += parts[:count]
            for array, index, part in zip(whole, 2 * [queries] + 2 * [keys], parts, strict=True):
                array[index] = part
        return list(map(self.checked_part, apart if self.is_apart else whole[:count]))


def _attend(case: Masked, Q: Array, K: Array, V: Array, **options: Any) -> list[Array]:
    from xplinear import attention, attention_vjp

    if not case.has_gradients:
        return [attention(Q, K, V, **options)]
    Y, pullback = attention_vjp(Q, K, V, **options)
    return [Y, *pullback(Q)[:3]]


def with_mask(case: Masked, library: Library, Q: Array, K: Array, V: Array) -> Call:
    mask = case.mask
    return lambda: _attend(case, Q, K, V, mask=mask)


def text_by_text(case: Masked, library: Library, Q: Array, K: Array, V: Array) -> Call:
    texts = [(Q[queries].copy(), K[keys].copy(), V[keys].copy()) for queries, keys in case.texts]
    return lambda: [Y for text in texts for Y in _attend(case, *text, causal=case.is_packed)]


def torch_with_mask(case: Masked, library: Library, Q: Array, K: Array, V: Array) -> Call:
    attend = library.xp.nn.functional.scaled_dot_product_attention
    added = library.send(np.where(case.mask, np.float32(0), -np.inf))  # or each call would make it
    return lambda: attend(Q, K, V, added)


def apart(case: Masked) -> Masked:
    return replace(case, is_apart=True)


MASKED = Contender("`attention` with `mask`", with_mask)
APART = Contender("calls on the visible keys alone", text_by_text, variant=apart)
_PADDED = Masked(512, 512, lengths=(512, 61, 130, 97, 250, 33, 180, 75))
_PACKED = Masked(4096, 4096, lengths=(300, 150, 411, 163) * 4, is_packed=True)
_CASES = {
    "padding": [
        _PADDED,
        replace(_PADDED, has_gradients=True),
        Masked(1, 2048, lengths=(2048, 200, 530, 310)),
    ],
    "document": [_PACKED, replace(_PACKED, has_gradients=True)],
}

COMPARISONS = [
    Comparison(
        f"attention-{name}-mask",
        f"NumPy: `attention` under a {name} mask",
        MASKED,
        [APART],
        cases,
        "x the time",
    )
    for name, cases in _CASES.items()
]
COMPARISONS.append(
    Comparison(
        "attention-masks",
        "NumPy: `attention` under a padding or document mask",
        MASKED,
        [Contender("torch's fused attention", torch_with_mask, "torch")],
        [_PADDED, _PACKED],
    )
)
