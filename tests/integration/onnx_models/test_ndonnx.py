"""ndonnx arrays: with values, and as the inputs of a model whose lengths are not yet known."""

import ndonnx
import numpy as np
import onnxruntime
import pytest
from reference import random

from xplinear import Linear, attention, attention_vjp, einlinear, einlinear_vjp, explain, linear
from xplinear import linear_vjp as vjp

W, b, HEADS = random((5, 8)), random(5), random((4, 2, 8))


def block(send, X, keep):
    """Projections, grouped attention and an output layer, each fed by the one before."""
    Q, K = (einlinear("bld,hkd->bhlk", X, send(heads)) for heads in (HEADS, HEADS[:2]))
    Y = attention(Q, K, K, mask=keep[:, None, None, :], causal=True, grouped=True)
    merged = einlinear("bhlk,hkd->bld", Y, send(HEADS))
    return [linear(merged, send(W), send(b), activation="gelu")]


def cached(send, X, keep):
    return [attention(X[:, 1:, :], X, X, causal="lower_right")]


def windowed_attention(send, X, keep):
    heads, options = X[:, None, :, :], {"window": (2, 0), "softcap": 0.8, "sinks": send(b[:1])}
    Y, pull = attention_vjp(heads[:, :, 1:, :], heads, heads, causal="lower_right", **options)
    dQ, *_, dsinks = pull(Y, wrt=("Q", "sinks"))
    return [Y, dQ, dsinks]


def layers(send, X, keep):
    hidden = Linear(send(W), send(b), activation="silu").freeze("int8")(X)
    return [linear(Linear(send(W[:1, :5])).freeze("float16")(hidden), send(b[:1]))]


def gradients(send, X, keep):
    Y, pull = vjp(X, send(W), send(b), activation="tanh")
    Z, pull_batched = einlinear_vjp("bld,bsd->bls", X, X)
    A, pull_attention = attention_vjp(X, X, X, causal=True)
    return [*pull(Y), *pull_batched(Z)[:2], *pull_attention(A)[:3]]


def inputs(batch, length):
    return {"X": random((batch, length, 8)) / 2, "keep": random((batch, length)) > -1}


def assert_as_numpy(found, model, given):
    for result, expected in zip(found, model(np.asarray, **given), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("model", [block, cached, windowed_attention, layers, gradients])
def test_a_model_follows_its_batch_and_its_length(model):
    arguments = {
        "X": ndonnx.argument(shape=("B", "L", 8), dtype=ndonnx.float32),
        "keep": ndonnx.argument(shape=("B", "L"), dtype=ndonnx.bool),
    }
    results = {f"Y{i}": Y for i, Y in enumerate(model(ndonnx.asarray, **arguments))}
    session = onnxruntime.InferenceSession(ndonnx.build(arguments, results).SerializeToString())
    for given in (inputs(2, 6), inputs(1, 3)):
        assert_as_numpy(session.run(None, given), model, given)


def test_arrays_with_values():
    given = inputs(2, 3)
    found = block(ndonnx.asarray, **{name: ndonnx.asarray(a) for name, a in given.items()})
    assert_as_numpy([Y.unwrap_numpy() for Y in found], block, given)


def test_unknown_lengths_are_explained_or_refused():
    Q, K, deep = (
        ndonnx.argument(shape=shape, dtype=ndonnx.float32)
        for shape in (("L", 8), ("S", 8), (3, "D"))
    )
    plan = explain(Q, ndonnx.asarray(W))
    assert plan.shape[0] is None
    assert (plan.shape[1], plan.flops, plan.route) == (5, None, "portable")
    with pytest.raises(ValueError, match="as many queries as keys"):
        attention(Q, K, K, causal=True)
    with pytest.raises(ValueError, match="unknown length"):
        attention(deep, deep, deep)
