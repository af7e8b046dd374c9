"""pydata `sparse`, with all operands sparse, takes the portable route."""

import layer_reference
import numpy as np
import sparse
from reference import random

from xplinear import Linear, attention, einlinear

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


def test_attention():
    Y = attention(*map(sparse.asarray, (X, W, W)))
    assert_sparse(Y, layer_reference.attention(X, W, W))
