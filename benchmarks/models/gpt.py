"""A training step of examples/train_gpt.py, beside the same model in eager torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library
from .examples import example

# Small enough that a long timing does not learn its one batch, and so change its routing.
_RATE = 1e-5


@dataclass(frozen=True)
class GptStep(Case):
    """Forward, backward and Adam. The first step's loss is checked."""

    vocabulary: int = 96
    patience = 4

    @property
    def label(self) -> str:
        sizes = self.start()[0]
        return f"{example('train_gpt').BATCH}x{sizes.context} tokens, width {sizes.width}"

    def start(self) -> tuple[Any, dict[str, Array], Array]:
        gpt, rng = example("train_gpt"), np.random.default_rng(0)
        sizes, text = gpt.Sizes(self.vocabulary), rng.integers(self.vocabulary, size=1 << 16)
        return sizes, gpt.initial_weights(sizes, rng), gpt.random_passages(text, sizes, rng)

    def answers(self) -> list[Array]:
        sizes, weights, passages = self.start()
        wide = {name: W.astype("float64") for name, W in weights.items()}
        return [np.array([example("train_gpt").loss_and_gradients(wide, passages, sizes)[0]])]


def torch_loss(weights: dict[str, Any], passages: Any, sizes: Any) -> Any:
    """The example's loss, with nothing of xplinear."""
    import torch
    import torch.nn.functional as F

    gpt, (batch, length) = example("train_gpt"), passages[:, :-1].shape
    is_seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - sizes.window)

    def norm(X: Any) -> Any:
        return F.rms_norm(X, (sizes.width,), eps=gpt.EPSILON)

    X = F.embedding(passages[:, :-1], weights["tokens"]) + weights["positions"]
    X, imbalance = X.flatten(0, 1), 0
    for layer in range(sizes.layers):
        QKV = F.linear(norm(X), weights[f"{layer}.qkv"]).view(batch, length, 3, sizes.heads, -1)
        A = F.scaled_dot_product_attention(*QKV.permute(2, 0, 3, 1, 4), attn_mask=is_seen)
        X = F.linear(A.transpose(1, 2).reshape(X.shape), weights[f"{layer}.out"], X)

        normed = norm(X)
        chances = F.linear(normed, weights[f"{layer}.router"]).softmax(dim=1)
        gates, chosen = chances.topk(sizes.chosen)
        order, counts = chosen.ravel().argsort(), chosen.ravel().bincount(minlength=sizes.experts)
        tokens = order // sizes.chosen
        groups = normed.index_select(0, tokens).split(counts.tolist())
        experts = zip(groups, weights[f"{layer}.up"], weights[f"{layer}.down"], strict=True)
        results = [F.linear(F.gelu(F.linear(rows, up)), down) for rows, up, down in experts]
        X = X.index_add(0, tokens, torch.cat(results) * gates.ravel()[order, None])
        demand = counts.to(X.dtype) / chosen.numel()
        imbalance += gpt.BALANCE * sizes.experts * chances.mean(dim=0) @ demand
    logits = F.linear(norm(X), weights["head"])
    return F.cross_entropy(logits, passages[:, 1:].ravel()) + imbalance


def _example_step(case: GptStep, library: Library) -> Call:
    gpt, (sizes, weights, passages) = example("train_gpt"), case.start()
    optimizer = gpt.Adam(weights)

    def call() -> Array:
        loss, gradients = gpt.loss_and_gradients(weights, passages, sizes)
        optimizer.step(gradients, _RATE)
        return np.array([loss])

    return call


def _torch_step(case: GptStep, library: Library) -> Call:
    import torch

    gpt, (sizes, arrays, passages) = example("train_gpt"), case.start()
    weights = {name: torch.tensor(W, requires_grad=True) for name, W in arrays.items()}
    optimizer = torch.optim.Adam(weights.values(), _RATE, gpt.BETAS, gpt.EPSILON, fused=True)
    tokens = torch.from_numpy(passages)

    @torch.enable_grad()
    def call() -> Array:
        optimizer.zero_grad()
        loss = torch_loss(weights, tokens, sizes)
        loss.backward()
        optimizer.step()
        return loss.detach()[None]

    return call


COMPARISONS = [
    Comparison(
        "gpt-step",
        "A training step of `train_gpt.py`",
        Contender("train_gpt.py", _example_step),
        [Contender("torch", _torch_step, "torch")],
        [GptStep()],
    )
]
