"""Balanced and reordered layers under torch's autograd, transforms and tracers, and in a model."""

import pytest
import torch
from storages import in_unlike_units, with_vectors
from torch import nn

import xplinear.torch

X = torch.randn(3, 80, generator=torch.Generator().manual_seed(0))


class Calling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, X):
        return self.layer(X)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*:DeprecationWarning")
@pytest.mark.one_graph
@with_vectors
def test_gradients_transforms_and_tracers(make):
    with torch.inference_mode():
        layer = make(torch.from_numpy)
    W = layer.thaw().weight
    calls = [
        layer,
        torch.vmap(layer),
        torch.compile(layer, backend="aot_eager", fullgraph=True),
        torch.export.export(Calling(layer), (X,)).module(),
    ]
    for call in calls:
        leaf = X.clone().requires_grad_()
        Y = call(leaf)
        torch.testing.assert_close(Y, X @ W.T)
        torch.testing.assert_close(torch.autograd.grad(Y.sum(), leaf)[0], W.sum(0).expand(3, -1))
    torch.testing.assert_close(torch.func.jacfwd(layer)(X[0]), W)
    torch.testing.assert_close(layer(X.to_sparse()), X @ W.T)


@pytest.mark.parametrize("storage", ["int8_rotated", "int4"])
def test_a_model_with_a_tied_table(storage):
    def tied():
        model = nn.ModuleDict({"table": nn.Embedding(40, 80), "head": nn.Linear(80, 40, False)})
        model.head.weight = model.table.weight
        return model

    inputs, W = map(torch.from_numpy, in_unlike_units(40, 80))
    model, loaded = tied(), tied()
    model.head.weight.data = W.clone()
    xplinear.torch.freeze(model, storage, quantize_inputs=True)
    Y, rows = model.head(inputs), model.table(torch.arange(40))
    assert (Y - inputs @ W.T).norm() < 0.13 * Y.norm()
    assert ((rows - W).norm(dim=0) < 0.5 * W.norm(dim=0)).all()
    model.load_state_dict(model.state_dict())
    xplinear.torch.load_state_dict(loaded, xplinear.torch.state_dict(model))
    assert torch.equal(model.head(inputs), Y)
    assert torch.equal(loaded.head(inputs), Y)
