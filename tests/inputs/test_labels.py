"""Labels in another order are refused for every container, function and layer."""

import pickle
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from xplinear import (
    Linear,
    attention,
    attention_vjp,
    einlinear,
    einlinear_vjp,
    explain,
    linear,
    linear_vjp,
)

NAMES, REORDERED, UNRELATED = ["age", "pay"], ["pay", "age"], ["first", "second"]
X, W = np.array([[1.0, 100], [2, 3]]), np.array([[2, 0.5], [1, 1]])


class Interchange:
    """A table that gives its names only through the dataframe interchange protocol."""

    def __init__(self, values, names):
        self.values, self.names = values, names

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __dataframe__(self):
        return namedtuple("Frame", "column_names")(lambda: iter(self.names))


CONTAINERS = {
    "pandas": lambda a, names: pd.DataFrame(a, columns=names),
    "list of Series": lambda a, names: [pd.Series(row, names) for row in a],
    "named tuples": lambda a, names: [namedtuple("Row", names)(*row) for row in a.tolist()],
    "polars": lambda a, names: pl.DataFrame(a, names, orient="row"),
    "polars structs": lambda a, names: pl.DataFrame(a, names, orient="row").to_struct(),
    "Table": lambda a, names: pa.table(list(a.T), names),
    "RecordBatch": lambda a, names: pa.record_batch(list(a.T), names),
    "xarray": lambda a, names: xr.DataArray(a, {"column": names}, ("row", "column")),
    "interchange": Interchange,
}
containers = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


def reloaded(layer):
    return pickle.loads(pickle.dumps(layer))


def assigned(X, W):
    layer = Linear(np.zeros((2, 2)))
    layer.weight = W
    return layer(X)


PRODUCTS = [
    linear,
    lambda X, W: explain(X, W) and linear(X, W),
    lambda X, W: linear_vjp(X, W)[0],
    lambda X, W: einlinear("bn,mn->bm", X, W),
    lambda X, W: einlinear_vjp("bn,mn->bm", X, W)[0],
    lambda X, W: Linear(W)(X),
    lambda X, W: Linear(W).vjp(X)[0],
    lambda X, W: Linear.from_state_dict({"weight": W})(X),
    lambda X, W: reloaded(Linear(W))(X),
    lambda X, W: reloaded(Linear(W).freeze())(X),
    lambda X, W: Linear(W).freeze().thaw()(X),
    assigned,
]


@containers
@pytest.mark.parametrize("other", ["pandas", "polars", "xarray"])
def test_features(make, other):
    for first, second in ((make, CONTAINERS[other]), (CONTAINERS[other], make)):
        for product in PRODUCTS:
            weights = second(W, NAMES)
            np.testing.assert_array_equal(product(first(X, NAMES), weights), X @ W.T)
            with pytest.raises(ValueError, match=r"feature labels differ.*order"):
                product(first(X, REORDERED), weights)
            if not first is second is CONTAINERS["pandas"]:
                np.testing.assert_array_equal(product(first(X, UNRELATED), weights), X @ W.T)


def assigned_bias(W, b):
    layer = reloaded(Linear(W, layout="in_out"))
    layer.bias = b
    return layer(X)


@containers
@pytest.mark.parametrize(
    "call",
    [
        lambda W, b: linear(X, W, b, layout="in_out"),
        lambda W, b: einlinear("bn,nm->bm", X, W, b),
        lambda W, b: Linear(W, b, layout="in_out")(X),
        assigned_bias,
    ],
)
def test_the_bias_against_the_outputs(make, call):
    for names in (NAMES, UNRELATED):
        Y = call(make(W, NAMES), pd.Series([1, 2], names))
        np.testing.assert_array_equal(Y, X @ W + [1, 2])
    with pytest.raises(ValueError, match="output labels differ"):
        call(make(W, NAMES), pd.Series([1, 2], REORDERED))


@containers
@pytest.mark.parametrize(
    "vjp",
    [
        lambda W: linear_vjp(X, W, layout="in_out"),
        lambda W: einlinear_vjp("bn,nm->bm", X, W),
        lambda W: Linear(W, layout="in_out").vjp(X),
        lambda W: attention_vjp(X, X, W),
    ],
)
def test_the_cotangent_against_the_outputs(make, vjp):
    _, pullback = vjp(make(W, NAMES))
    np.testing.assert_array_equal(pullback(make(X, NAMES))[0], pullback(X)[0])
    with pytest.raises(ValueError, match=r"output labels differ.*dY"):
        pullback(make(X, REORDERED))


def test_new_weights_must_keep_the_order_of_the_bias():
    layer = Linear(W, pd.Series([1, 2], NAMES))
    with pytest.raises(ValueError, match="output labels differ"):
        layer.weight = pd.DataFrame(X, REORDERED)
    assert layer.weight is W


@containers
def test_attention(make):
    keys = pd.DataFrame(W, NAMES)
    for call in (
        lambda names: attention(make(X, names), make(W, NAMES), W),
        lambda names: attention(X, keys, pd.DataFrame(W, names)),
        lambda names: attention(X, keys, W, bias=make(0 * X, names)),
        lambda names: attention(X, keys, W, mask=make(X > 0, names)),
    ):
        np.testing.assert_array_equal(call(NAMES), attention(X, W, W))
        with pytest.raises(ValueError, match="labels differ"):
            call(REORDERED)


def test_samples_and_batches():
    with pytest.raises(ValueError, match="row labels differ"):
        linear(pd.DataFrame(X, NAMES), W, pd.DataFrame(X, REORDERED))
    with pytest.warns(UserWarning, match="row labels differ"):
        linear(pd.DataFrame(X, [1, 0]), W, pd.DataFrame(X))
    A, B = (xr.DataArray(X[:, None], {"h": n}, ("h", "l", "n")) for n in (NAMES, REORDERED))
    with pytest.raises(ValueError, match="labels differ"):
        einlinear("hln,hmn->hlm", A, B)
    with pytest.raises(ValueError, match="labels differ"):
        attention(A, B, B)


def test_the_rows_of_a_list_must_agree():
    with pytest.raises(ValueError, match=r"X\[0\] has .* X\[1\] has"):
        linear([pd.Series(X[0], NAMES), pd.Series(X[1], REORDERED)], W)


def test_what_may_be_meant_is_kept_with_a_warning():
    make = CONTAINERS["polars"]
    with pytest.warns(UserWarning, match="at different places") as caught:
        Y = linear(make(X, NAMES), make(W, ["pay", "rent"]))
    np.testing.assert_array_equal(Y, X @ W.T)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="'feature' of X is matched by position with 'out'"):
        linear(xr.DataArray(X, dims=("i", "feature")), xr.DataArray(W, dims=("feature", "out")))


def test_a_structured_array_is_refused_with_its_fields():
    with pytest.raises(TypeError, match=r"\['pay', 'age'\].*structured_to_unstructured"):
        linear(np.zeros(2, [(name, float) for name in REORDERED]), W)


@pytest.mark.parametrize(
    "kind", [pa.date32(), pa.time32("s"), pa.timestamp("s"), pa.duration("s"), pa.string()], ids=str
)
def test_columns_that_are_not_numbers(kind):
    column = pa.array([1, 2], f"int{32 if kind == pa.string() else kind.bit_width}").cast(kind)
    table = pa.table({"age": [1.0, 2.0], "when": column})
    for samples in (table, table.to_batches()[0], pl.from_arrow(table)):
        with pytest.raises(TypeError, match=r"not numeric: 'when'"):
            linear(samples, W)
    for sample in (column, pl.from_arrow(column)):
        with pytest.raises(TypeError, match="not numeric"):
            linear(sample, W)


def test_categories_are_not_numbers():
    for sample in (
        pa.array([7, 9]).dictionary_encode(),
        pl.Series(["7", "9"], dtype=pl.Categorical),
        pd.CategoricalIndex([7, 9]),
        [pd.Series([7, 9], dtype="category")],
    ):
        with pytest.raises(TypeError, match="not numeric"):
            linear(sample, W)


@pytest.mark.parametrize("value", [1, 1.0, True])
@pytest.mark.parametrize("other", [2, 2.0])
def test_nulls_become_nan(value, other):
    table = pa.table({"a": [value, None], "b": [other, other]})
    for samples in (table, pl.from_arrow(table)):
        np.testing.assert_array_equal(linear(samples, [1.0, 1.0]), [3, np.nan])
        np.testing.assert_array_equal(linear([1.0], [[0], [0]], samples["a"]), [1, np.nan])
