"""examples/train_gpt.py, beside the same model under torch's autograd."""

import re

import numpy as np
import pytest
import torch
import train_gpt
from matplotlib.image import imread

from benchmarks.models.gpt import torch_loss

SIZES = train_gpt.Sizes(11, context=12, window=5, width=16, heads=2, experts=4, hidden=24)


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
