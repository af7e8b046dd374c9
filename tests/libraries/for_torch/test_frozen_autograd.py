"""Quantized layers under autograd, transforms and tracers."""

import pytest
import torch
from reference import random
from storages import TYPICAL, layer_of
from torch.testing import assert_close

from xplinear._backends.torch.library import TorchLibrary

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
# torch's own forward-mode rules load through its deprecated jit.script.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("storage", TYPICAL[1:])
def test_backward_keeps_no_decoded_weights(xp, storage, activation):
    layer = layer_of(xp.asarray, storage, b=random(19), activation=activation)
    X, saved = xp.asarray(random((2, 3, 256))).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        Y = layer(X)
    assert all(tensor.shape == Y.shape for tensor in saved)
    expected = layer.thaw()(X)
    assert_close(Y, expected, **CLOSE)
    Y += 1  # a residual, in place
    assert_close(*(torch.autograd.grad(each.sum(), X) for each in (Y, expected)), **CLOSE)


def test_double_backward_forward_mode_and_transforms(xp):
    layer = layer_of(xp.asarray, "q4_0", n=32, b=random(19), activation="tanh")
    X = xp.asarray(random((2, 32), "float64") / 8).requires_grad_()
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(layer, X, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(layer, X, check_fwd_over_rev=True, **checks)
    found, expected = (
        torch.func.vmap(torch.func.hessian(lambda x, f=f: f(x).sum()))(X)
        for f in (layer, layer.thaw())
    )
    assert_close(found, expected)


def test_nested_vmap(xp):
    layer, X = layer_of(xp.asarray, "int8"), xp.asarray(random((2, 3, 256)))
    assert_close(torch.vmap(torch.vmap(layer))(X), layer.thaw()(X), **CLOSE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(xp, dtype):
    layer = layer_of(xp.asarray, "q8_0", activation="relu")
    X = xp.asarray(random((3, 256))).to(dtype).requires_grad_()
    with torch.autocast(X.device.type, torch.bfloat16):
        results = layer(X), layer.thaw()(X)
    assert_close(*results, atol=0.3, rtol=0.02)
    assert_close(*(torch.autograd.grad(Y.sum(), X) for Y in results), atol=0.1, rtol=0.02)


@pytest.mark.one_graph
def test_a_compiled_backward_keeps_none_either(xp):
    layer, saved = layer_of(xp.asarray, "int8", activation="silu"), []
    compiled = torch.compile(layer.__call__, fullgraph=True, backend="aot_eager", dynamic=True)
    X = xp.asarray(random((3, 256))).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        results = [compiled(X)]
    assert all(t.numel() < 19 * 256 for t in saved if t.is_floating_point())
    results.append(layer.thaw()(X))
    assert_close(*(torch.autograd.grad(Y.sum(), X) for Y in results), **CLOSE)


class Tied(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, tokens):
        return self.layer(self.layer.rows(tokens))


@pytest.mark.one_graph
def test_a_tied_table_compiles_and_exports_in_runs_of_rows(xp, monkeypatch):
    monkeypatch.setattr(TorchLibrary, "expanded_at_once", lambda *_: 16 * 32)
    model, tokens = Tied(layer_of(xp.asarray, "mxfp4", n=32)), xp.asarray([18, 0, 7])
    batch = {"tokens": {0: torch.export.Dim("batch", max=1000)}}
    for traced in (
        torch.compile(model, fullgraph=True, backend="eager"),
        torch.export.export(model, (tokens,), dynamic_shapes=batch).module(),
    ):
        assert_close(traced(tokens.repeat(2)), model(tokens.repeat(2)), **CLOSE)
        # A traced index has no value to refuse.
        assert traced(xp.asarray([19, -1, 3, 3, 3, 3])).isnan().all(dim=1).tolist()[:3] == [1, 1, 0]
    assert_close(torch.func.vmap(model)(tokens), model(tokens), **CLOSE)


@pytest.mark.one_graph
def test_rotated_weights_export_strictly(xp):
    model, tokens = Tied(layer_of(xp.asarray, "int8_rotated", n=70)), xp.asarray([18, 0, 7])
    program = torch.export.export(model, (tokens,), strict=True)
    assert_close(program.module()(tokens), model(tokens), **CLOSE)
