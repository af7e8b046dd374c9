"""examples/train_gpt.py, beside the same model under torch's autograd."""

import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import train_gpt
from matplotlib.image import imread

SIZES = train_gpt.Sizes(11, context=12, window=5, width=16, heads=2, experts=4, hidden=24)


def torch_loss(weights, passages, sizes):
    """The example's loss, with nothing of xplinear."""
    batch, length = passages[:, :-1].shape
    is_seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - sizes.window)

    def norm(X):
        return F.rms_norm(X, (sizes.width,), eps=train_gpt.EPSILON)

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
        imbalance += train_gpt.BALANCE * sizes.experts * chances.mean(dim=0) @ demand
    logits = F.linear(norm(X), weights["head"])
    return F.cross_entropy(logits, passages[:, 1:].ravel()) + imbalance


def test_gradients_and_steps_equal_torchs():
    rng = np.random.default_rng(0)
    start = train_gpt.initial_weights(SIZES, rng)
    weights = {name: 5 * W.astype("float64") for name, W in start.items()}
    tensors = {name: torch.tensor(W, requires_grad=True) for name, W in weights.items()}
    ours = train_gpt.Adam(weights)
    theirs = torch.optim.Adam(tensors.values(), 0.01, train_gpt.BETAS, train_gpt.EPSILON)
    for _ in range(3):
        passages = rng.integers(11, size=(3, 13))
        loss, gradients = train_gpt.loss_and_gradients(weights, passages, SIZES)
        theirs.zero_grad()
        expected = torch_loss(tensors, torch.from_numpy(passages), SIZES)
        expected.backward()
        assert loss == pytest.approx(expected.item(), rel=1e-10)
        for name, tensor in tensors.items():
            assert tensor.grad.any()
            np.testing.assert_allclose(gradients[name], tensor.grad.numpy(), atol=1e-10)
        ours.step(gradients, 0.01)
        theirs.step()


def test_it_learns_a_text_in_any_encoding(run_example, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Zwölf Boxkämpfer jagen Viktor quer über den Deich. " * 9, "latin-1")
    done = run_example("train_gpt.py", text, "--steps", 30, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"held-out loss: (\S+)", done.stdout)[1]) < 1
    assert "30/30" in done.stderr
    assert imread(tmp_path / "gpt_loss.png").std() > 0


@pytest.mark.parametrize(("content", "message"), [(b"", "longer text"), (None, "cannot be read")])
def test_a_file_that_will_not_do(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        train_gpt.read_bytes(tmp_path / "text")
