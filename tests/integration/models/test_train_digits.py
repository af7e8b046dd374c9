"""examples/train_digits.py, checked by torch on what it saves."""

import pytest
import torch
import train_digits
from array_library import namespace
from matplotlib.image import imread
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file
from torch import nn

from xplinear import Linear


def torch_network(tensors):
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    network.load_state_dict(tensors)
    return network


def test_torch_loads_the_file_and_predicts_the_same(backend, run_example, tmp_path):
    done = run_example("train_digits.py", "--backend", backend, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    _, images, _, labels = train_digits.split_digits()
    path = tmp_path / "digits.safetensors"
    predictions = torch_network(load_file(path))(torch.from_numpy(images)).argmax(1).numpy()
    accuracy = (predictions == labels).mean()
    assert accuracy >= 0.95
    assert f"held-out accuracy: {accuracy:.1%}" in done.stdout

    hidden = Linear.from_state_dict(load_arrays(path), "0.", activation="relu")
    output = Linear.from_state_dict(load_arrays(path), "2.")
    assert (output(hidden(images)).argmax(1) == predictions).all()
    assert imread(tmp_path / "digits_loss.png").std() > 0


def test_a_step_equals_torchs():
    images, _, labels, _ = train_digits.split_digits()
    X, labels = torch.from_numpy(images[:32]), torch.from_numpy(labels[:32])
    hidden = Linear.init(64, 128, activation="relu", like=X, rng=0)
    output = Linear.init(128, 10, like=X, rng=1)
    network = torch_network(hidden.state_dict("0.") | output.state_dict("2."))
    expected = nn.functional.cross_entropy(network(X), labels)
    expected.backward()
    torch.optim.SGD(network.parameters(), train_digits.LEARNING_RATE).step()

    loss = train_digits.descend(namespace("torch"), hidden, output, X, torch.eye(10)[labels])
    assert loss == pytest.approx(expected.item())
    stepped = hidden.state_dict("0.") | output.state_dict("2.")
    torch.testing.assert_close(stepped, dict(network.state_dict()))
