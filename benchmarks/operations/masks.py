"""Attention under masks that hide whole blocks."""

from dataclasses import dataclass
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

    @property
    def label(self) -> str:
        texts = f"{len(self.lengths)} {'documents' if self.is_packed else 'padded texts'}"
        return f"{super().label}, {texts}"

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
        """Of the last head."""
        Q, K, V = (array[:, -1:] for array in self._operands_in_float64())
        Y = np.zeros_like(Q)
        for queries, keys in self.texts:
            length = K[keys].shape[-2]
            causal = formulas.causal_bias(np.arange(length), length, "float64")
            bias = causal if self.is_packed else None
            Y[queries] = formulas.attention_weights(np, Q[queries], K[keys], bias) @ V[keys]
        return [self.checked_part(Y)]


def with_mask(case: Masked, library: Library, Q: Array, K: Array, V: Array) -> Call:
    from xplinear import attention

    mask = case.mask
    return lambda: attention(Q, K, V, mask=mask)


def torch_with_mask(case: Masked, library: Library, Q: Array, K: Array, V: Array) -> Call:
    attend = library.xp.nn.functional.scaled_dot_product_attention
    added = library.send(np.where(case.mask, np.float32(0), -np.inf))  # or each call would make it
    return lambda: attend(Q, K, V, added)


MASKED = Contender("`attention` with `mask`", with_mask)
_PADDED = Masked(512, 512, lengths=(512, 61, 130, 97, 250, 33, 180, 75))
_PACKED = Masked(4096, 4096, lengths=(300, 150, 411, 163) * 4, is_packed=True)

COMPARISONS = [
    Comparison(
        "attention-masks",
        "NumPy: `attention` under a padding or document mask",
        MASKED,
        [Contender("torch's fused attention", torch_with_mask, "torch")],
        [_PADDED, _PACKED],
    )
]
