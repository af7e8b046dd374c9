"""`scipy.sparse` operands in the layers, `einlinear`, `attention` and the pullbacks."""

import tracemalloc

import numpy as np
import pytest
from layer_reference import assert_gradients
from reference import assert_close, assert_linear, random
from scipy import sparse

from xplinear import Linear, attention, einlinear, einlinear_vjp, linear_vjp

pytestmark = pytest.mark.only("numpy")
X, W, b, dY = (
    np.maximum(random((4, 3)), 0),
    np.maximum(random((5, 3)), 0),
    random(5),
    random((4, 5)),
)
formats = pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])


@formats
def test_layers(xp, form):
    for layer in (Linear(W, b), Linear(form(W), b), Linear(form(W.T), b, layout="in_out")):
        for rows in (X, form(X)):
            assert_linear(xp, layer(rows), X, W, b)
            assert_linear(xp, layer.freeze()(rows), X, W, b)
        compact = layer.freeze("int8")
        assert_linear(xp, compact(form(X)), X, compact.thaw().weight, b)
        assert_close(xp, layer.state_dict()["weight"], W, "float32", bound=0)


@formats
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    "vjp",
    [
        lambda X, W: linear_vjp(X, W, b, activation="gelu"),
        lambda X, W: Linear(W.T, b, layout="in_out").vjp(X),
        lambda X, W: einlinear_vjp("nb,nm->bm", X.T, W.T, b, activation="tanh"),
    ],
)
def test_a_sparse_operand_gets_no_gradient(xp, form, position, vjp):
    expected_Y, dense_pullback = vjp(X, W)
    Y, pullback = vjp(form(X), W) if position == 0 else vjp(X, form(W))
    assert_close(xp, Y, expected_Y, "float32", roundings=8)
    expected = [None if index == position else g for index, g in enumerate(dense_pullback(dY))]
    assert_gradients(xp, pullback(dY), expected)


def test_einlinear_with_stacked_weights_or_a_vector(xp):
    stacked = random((2, 5, 3))
    for spec, weight in [("bn,hkn->hbk", stacked), ("bn,n->b", W[0]), ("bn,k->bkn", b)]:
        Y = einlinear(spec, sparse.csr_array(X), weight)
        assert_close(xp, Y, np.einsum(spec, X, weight), "float32")


def test_a_large_operand_is_never_densified():
    rows, weight = sparse.eye_array(4000, dtype="float32", format="csr"), random((2, 4000))
    tracemalloc.start()
    Y, pullback = Linear(weight).vjp(rows)
    results = Linear(weight).freeze()(rows), einlinear("nb,mn->bm", rows, weight), pullback(Y)[1].T
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    for result in results:
        np.testing.assert_array_equal(result, weight.T)


def test_refusals_offer_toarray():
    with pytest.raises(TypeError, match=r"Q\.toarray"):
        attention(sparse.csr_array(X), W, W)
    with pytest.raises(TypeError, match="toarray"):
        einlinear("bn,bn->b", sparse.csr_array(X), X)
    with pytest.raises(TypeError, match=r"dY\.toarray"):
        linear_vjp(X, W)[1](sparse.csr_array(dY))


@pytest.mark.filterwarnings("ignore:Changing the sparsity")
@pytest.mark.parametrize("kind", ["csr", "lil", "dok"])
def test_updates_of_sparse_weights(kind):
    W = sparse.coo_array(np.eye(2, 3)).asformat(kind)
    layer = Linear(W, layout="in_out")
    Y, pullback = layer.vjp(np.ones(2))
    layer.weight[0, 1] = 5
    assert (W[1, 0], W.format, W.nnz) == (5, kind, 3)
    assert layer(np.ones(2)).tolist() == [6, 1, 0]
    with pytest.raises(RuntimeError, match="W was updated"):
        pullback(Y)
