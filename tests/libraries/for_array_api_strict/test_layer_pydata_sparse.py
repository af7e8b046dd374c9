"""pydata `sparse`, with all operands sparse, takes the portable route."""

import layer_reference
import numpy as np
import pytest
import sparse
from reference import random

from xplinear import Linear, attention_vjp, einlinear

X, W, b = np.maximum(random((4, 3)), 0), np.maximum(random((5, 3)), 0), random(5)


def assert_sparse(result, expected):
    assert isinstance(result, sparse.SparseArray)
    assert result.dtype == "float32"
    np.testing.assert_allclose(result.todense(), expected, rtol=1e-5, atol=1e-6)


def test_layers_and_gradients():
    rows, layer = sparse.asarray(X), Linear(sparse.asarray(W), sparse.asarray(b))
    expected = X @ W.T + b
    assert_sparse(layer.freeze()(rows), expected)
    assert_sparse(einlinear("bn,mn->mb", rows, layer.weight, layer.bias), expected.T)
    Y, pullback = layer.vjp(rows)
    assert_sparse(Y, expected)
    dX, dW, db = pullback(Y)
    assert_sparse(dX, expected @ W)
    assert_sparse(dW, expected.T @ X)
    assert_sparse(db, expected.sum(axis=0))


@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8"])
def test_storage(storage):
    frozen = Linear(sparse.asarray(W)).freeze(storage)
    assert_sparse(frozen(sparse.asarray(X)), Linear(W).freeze(storage)(X))


@pytest.mark.parametrize("causal", [False, "lower_right"])
@pytest.mark.parametrize("mask", [None, random((4, 5)) > 0], ids=["no mask", "mask"])
def test_attention(mask, causal):
    given = None if mask is None else sparse.asarray(mask)
    Y, pullback = attention_vjp(*map(sparse.asarray, (X, W, W)), mask=given, causal=causal)
    assert_sparse(Y, layer_reference.attention(X, W, W, mask=mask, causal=causal))
    expected = attention_vjp(X, W, W, mask=mask, causal=causal)[1](X)
    for gradient, wanted in zip(pullback(sparse.asarray(X))[:3], expected, strict=False):
        assert_sparse(gradient, wanted)
