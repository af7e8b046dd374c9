"""What a frozen layer asks of CUDA, checked by planning for it and running on other tensors."""

import pytest
import torch
from reference import HALVES, assert_close, assert_linear, random, widen
from storages import layer_of, weights_of
from torch.utils._python_dispatch import TorchDispatchMode

from xplinear import Linear
from xplinear._backends.torch import BACKEND, decoding, library
from xplinear._core.calls import FrozenCall, LinearCall
from xplinear._core.weights import Weights
from xplinear._dispatch import route

pytestmark = pytest.mark.only("torch")


class Operations(TorchDispatchMode):
    """Views count too, though they launch nothing."""

    def __init__(self):
        super().__init__()
        self.names, self.products = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(name := function.overloadpacket.__name__)
        self.products += [args[-1].dtype] if name in ("mm", "addmm") else []
        return function(*args, **(kwargs or {}))


def unpacked(layer):
    weights = layer._state.weights
    return Weights(weights.arrangement._replace(is_packed=False), weights.parts())


def as_on_cuda(X, weights, b, activation=None):
    (m, n), dtype = weights.arrangement.shape, str(X.dtype).removeprefix("torch.")
    operands = tuple(X.shape), (m, n), (m,), dtype, "float32", dtype, "vector"
    result = (*X.shape[:-1], m), dtype, torch.device("cuda", 0)
    call = LinearCall(*operands, activation, "out_in", n, m, *result)
    return route(BACKEND, FrozenCall(call, weights.arrangement)).run(X, weights, b)


@pytest.mark.parametrize("storage", ["int8", "int4"])
@pytest.mark.parametrize(("m", "n"), [(14336, 4096), (8192, 8192)])
def test_a_large_layer_takes_at_most_twenty_operations(storage, m, n):
    held = unpacked(Linear(torch.ones(1, n)).freeze(storage)).arrangement._replace(shape=(m, n))
    parts = {
        name: torch.empty(m, part.columns, dtype=getattr(torch, part.dtype), device="meta")
        for name, part in held.parts
    }
    X, b = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in [(1, 1, n), m])
    with Operations() as seen:
        as_on_cuda(X, Weights(held, parts), b, "relu")
    assert len(seen.names) <= 20, seen.names
    assert seen.products == [torch.float16]


@pytest.mark.parametrize("storage", ["int8", "int4", "int8_rotated"])
@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
@pytest.mark.parametrize(("n", "runs"), [(64, 1), (75, 3)])
def test_weights_are_decoded_to_the_products_dtype(xp, monkeypatch, n, runs, dtype, storage):
    X, W, b, dY = (random(shape, dtype) for shape in [(2, 5, n), (21, n), 21, (2, 5, 21)])
    if runs > 1:
        monkeypatch.setattr(decoding, "_MOST_BYTES", 8 * n * X.itemsize)
        monkeypatch.setattr(decoding, "_MOST_WEIGHTS_BY_DEFINITION", 8 * n)
    layer, sent = Linear(xp.asarray(W)).freeze(storage), xp.asarray(X)
    weights, W = unpacked(layer), weights_of(xp, layer)
    with Operations() as seen:
        Y = as_on_cuda(sent, weights, xp.asarray(b), "relu")
    assert seen.products == [sent.dtype] * runs
    assert_linear(xp, Y, X, W, b, activation="relu")

    Y = as_on_cuda(sent.requires_grad_(), weights, xp.asarray(b))
    with Operations() as seen:
        Y.backward(xp.asarray(dY))
    assert seen.products == [sent.dtype] * runs
    assert_close(xp, sent.grad, widen(dY) @ W, dtype)


def test_vmap_follows_the_decoding(xp):
    layer, X, b = layer_of(xp.asarray, "int4"), random((3, 2, 256)), random(19)
    weights = unpacked(layer)
    Y = torch.vmap(lambda X: as_on_cuda(X, weights, xp.asarray(b)))(xp.asarray(X))
    assert_linear(xp, Y, X, weights_of(xp, layer), b)


@pytest.mark.parametrize("storage", ["iq4_nl", "iq4_xs", "mxfp4"])
def test_tables_are_uploaded_once(xp, monkeypatch, storage):
    layer, X, b = layer_of(xp.asarray, storage), random((2, 256)), random(19)
    operands = xp.asarray(X), unpacked(layer), xp.asarray(b)
    library._uploaded.cache_clear()
    with torch.inference_mode():
        as_on_cuda(*operands)
    with monkeypatch.context() as patched:
        patched.setattr(torch, "tensor", lambda *_, **__: pytest.fail("a table was uploaded"))
        Y = as_on_cuda(*operands)
    assert_linear(xp, Y, X, weights_of(xp, layer), b)
