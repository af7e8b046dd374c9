"""DataFrames and Series in the layers, `einlinear`, `attention` and the pullbacks."""

import pickle

import numpy as np
import pandas as pd
import pytest
from reference import assert_close, assert_linear, random

from xplinear import FrozenLinear, Linear, attention, einlinear, einlinear_vjp, linear_vjp

NAMES = ["age", "height", "weight"]
X, W, b = random((4, 3)), random((2, 3)), random(2)
table, weights = pd.DataFrame(X, columns=NAMES), pd.DataFrame(W, columns=NAMES)


def _reassigned(X):
    layer = Linear(weights.T, layout="in_out")
    layer.weight = layer.weight * 1
    layer.bias = np.zeros(2, "float32")
    return layer(X)


CALLS = {
    "Linear": Linear(weights),
    "in_out": Linear(weights.T, layout="in_out"),
    "reassigned": _reassigned,
    "Linear.vjp": lambda X: Linear(weights).vjp(X)[0],
    "frozen": Linear(weights).freeze(),
    "thawed": Linear(weights).freeze().thaw(),
    "pickled": pickle.loads(pickle.dumps(Linear(weights))),
    "frozen and pickled": pickle.loads(pickle.dumps(Linear(weights).freeze())),
    "linear_vjp": lambda X: linear_vjp(X, weights)[0],
    "einlinear": lambda X: einlinear("bn,nm->bm", X, weights.T),
    "einlinear_vjp": lambda X: einlinear_vjp("bn,mn->bm", X, weights)[0],
}


@pytest.mark.only("numpy")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_feature_labels_must_agree(xp, call):
    for rows in (X, table, pd.DataFrame(X)):
        assert_linear(xp, call(rows), X, W)
    with pytest.raises(ValueError, match="labels differ"):
        call(table[NAMES[::-1]])


@pytest.mark.only("numpy")
def test_attention_compares_the_labels_of_q_and_k(xp):
    assert_close(xp, attention(table, weights, W), attention(X, W, W), "float32")
    with pytest.raises(ValueError, match=r"labels differ: Q has .* K has"):
        attention(table[NAMES[::-1]], weights, W)


def test_a_table_joins_the_layers_library(xp):
    layer = Linear(xp.asarray(W), pd.Series(b))
    for call in (layer, layer.freeze()):
        assert_linear(xp, call(table), X, W, b)


@pytest.mark.only("numpy")
def test_a_layer_over_a_table_trains_on_dummies_and_nullable_columns(xp):
    rows = pd.get_dummies(pd.DataFrame({"n": pd.array([1, 2, 3], "Int64"), "kind": list("aba")}))
    values, dY = rows.to_numpy("float32"), random((3, 2))
    layer = Linear(pd.DataFrame(W), pd.Series(b))
    _, dW, db = layer.vjp(rows)[1](pd.DataFrame(dY))
    layer.weight -= dW
    layer.bias -= db
    assert_linear(xp, layer(rows), values, W - dY.T @ values, b - dY.sum(axis=0))
    rows.loc[0, "n"] = pd.NA
    assert np.isnan(layer.freeze()(rows)).tolist() == [[True] * 2, [False] * 2, [False] * 2]


def test_a_floating_gguf_tensor_keeps_its_labels():
    W = pd.DataFrame(np.eye(2, dtype="float32"), columns=["a", "b"])
    layer = FrozenLinear.from_gguf(W, "F32")
    np.testing.assert_array_equal(layer(W), np.eye(2))
    with pytest.raises(ValueError, match="feature labels differ"):
        layer(W[["b", "a"]])
