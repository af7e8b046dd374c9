"""MLX's transforms, and what its namespace lacks."""

import pickle

import indexed_reference
import mlx.core as mx
import numpy as np
import pytest
from reference import assert_close, assert_linear, random

from xplinear import Linear, attention, attention_vjp, einlinear, indexed_linear, linear, linear_vjp
from xplinear._backends import mlx as backend


def test_grad_and_vmap(xp):
    X, W, b = random((4, 3)), random((5, 3)), random(5)
    sent = [xp.asarray(operand) for operand in (X, W, b)]
    found = mx.grad(lambda *a: linear(*a, activation="silu").sum(), (0, 1, 2))(*sent)
    expected = linear_vjp(X, W, b, activation="silu")[1](np.ones((4, 5), "float32"))
    for result, values in zip(found, expected, strict=True):
        assert_close(xp, result, values, "float32", roundings=16)
    assert_linear(xp, mx.vmap(lambda x: linear(x, *sent[1:]))(sent[0]), X, W, b)


def test_grad_of_attention_over_many_keys(xp):
    Q, K = random((3, 4)), random((150, 4))
    dQ = mx.grad(lambda q: attention(q, xp.asarray(K), xp.asarray(K)).sum())(xp.asarray(Q))
    expected = attention_vjp(Q, K, K)[1](np.ones((3, 4), "float32"))[0]
    assert_close(xp, dQ, expected, "float32", roundings=32)


@pytest.mark.parametrize("most_terms", [1, 50, 1 << 22])
def test_integer_products_are_exact(xp, monkeypatch, most_terms):
    monkeypatch.setattr(backend, "_MOST_TERMS", most_terms)
    X, W = random((2, 3, 7), "int64") * 2**53 + 1, random((2, 4, 7), "int64")
    Y = einlinear("hdn,hmn->hdm", xp.asarray(X), xp.asarray(W))
    assert_close(xp, Y, X @ W.mT, "int64")


def test_a_long_sum_stays_accurate(xp):
    _, pullback = linear_vjp(mx.ones((100_000, 1)), mx.ones((2, 1)), mx.ones(2))
    db = pullback(mx.full((100_000, 2), 0.1), wrt=("b",))[2]
    assert_close(xp, db, [1e4, 1e4], "float32", roundings=32)


def test_a_frozen_layer_does_not_see_writes(xp):
    W = mx.ones((2, 3))
    frozen = Linear(W).freeze()
    W[0, 0] = 5
    frozen.thaw().weight[1, 1] = 7
    assert_close(xp, frozen(mx.ones(3)), [3, 3], "float32")


@pytest.mark.parametrize("tokens", [4, 350])
def test_indexed_linear_under_grad_and_compile(xp, tokens):
    X, W, index, b = indexed_reference.operands((tokens, 1), (tokens, 2))
    gradient = mx.grad(lambda *given: indexed_linear(*given).sum(), (0, 1, 3))
    found = mx.compile(gradient)(*map(xp.asarray, (X, W, index, b)))
    expected = indexed_reference.gradients(X, W, index, np.ones((tokens, 2, 11)))
    for result, values in zip(found, expected, strict=True):
        assert_close(xp, result, values, "float32", roundings=16)


def test_a_pickled_layer_keeps_float64(xp):
    W = np.full((2, 1), 1 + 2.0**-40)
    layer, X = Linear(xp.asarray(W), xp.asarray(W[:, 0])), xp.asarray([1], "float32")
    for each in (layer, layer.freeze()):
        Y = xp.to_numpy(pickle.loads(pickle.dumps(each))(X))
        np.testing.assert_array_equal(Y, 2 * W[:, 0], strict=True)
