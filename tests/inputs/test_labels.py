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
    FrozenLinear,
    Linear,
    attention,
    attention_vjp,
    einlinear,
    einlinear_vjp,
    explain,
    indexed_linear_vjp,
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


def test_the_cotangent_against_the_samples():
    samples = pd.DataFrame(X)
    for layer in (Linear(W), Linear(W).freeze()):
        with pytest.raises(ValueError, match="row labels differ"):
            layer.vjp(samples)[1](samples[::-1])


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
    with pytest.raises(ValueError, match="row labels differ"):
        linear(pd.DataFrame(X), W, pd.DataFrame(X)[::-1])
    A, B = (xr.DataArray(X[:, None], {"h": n}, ("h", "l", "n")) for n in (NAMES, REORDERED))
    with pytest.raises(ValueError, match="labels differ"):
        einlinear("hln,hmn->hlm", A, B)
    with pytest.raises(ValueError, match="labels differ"):
        attention(A, B, B)


def test_the_rows_of_a_list_must_agree():
    with pytest.raises(ValueError, match=r"X\[0\] has .* X\[1\] has"):
        linear([pd.Series(X[0], NAMES), pd.Series(X[1], REORDERED)], W)


@containers
@pytest.mark.parametrize("names", [["pay", "tax"], ["age", "tax"], ["id", "age"]])
def test_features_that_are_only_partly_shared(make, names):
    for product in PRODUCTS:
        with pytest.raises(ValueError, match=r"feature labels differ.*same features"):
            product(make(X, names), make(W, NAMES))


def test_default_names_are_only_positions():
    shifted = pl.DataFrame(X, ["column_1", "column_2"], orient="row")
    np.testing.assert_array_equal(linear(shifted, pl.DataFrame(W, orient="row")), X @ W.T)


def named(values, *axes):
    return xr.DataArray(values, dims=axes)


@pytest.mark.parametrize("product", PRODUCTS)
def test_crossed_axes(product):
    samples = named(X, "i", "feature")
    for axes in (("out", "feature"), ("out", "in"), ("i", "feature")):
        np.testing.assert_array_equal(product(samples, named(W, *axes)), X @ W.T)
    with pytest.raises(ValueError, match="'feature' of X would be matched by position with 'out'"):
        product(samples, named(W, "feature", "out"))


def test_crossed_axes_of_other_operands():
    samples, weights = named(X, "i", "feature"), named(W, "out", "feature")
    Q, K = named(X, "query", "d"), named(W, "key", "d")
    for call in (
        lambda: linear(samples, named(W, "out", "i")),
        lambda: linear(samples, weights, named(X, "out", "i")),
        lambda: linear(samples, weights, named(X[0], "i")),
        lambda: linear(named([X, X], "batch", "time", "feature"), W, named(X, "batch", "out")),
        lambda: linear_vjp(samples, weights)[1](named(X, "out", "i")),
        lambda: attention(Q, K, K, mask=named(X > 1, "key", "query")),
    ):
        with pytest.raises(ValueError, match="would be matched by position"):
            call()
    tokens = named(X, "time", "d")
    Y = attention(tokens, tokens, tokens, mask=named(X > 1, "time", "key"))
    np.testing.assert_array_equal(Y, attention(X, X, X, mask=X > 1))


def arrow_lists(rows, kind=pa.list_):
    return pa.array([row if row is None else list(row) for row in rows], kind(pa.float32()))


VECTOR_COLUMNS = {
    "Series of arrays": pd.Series,
    "its values": lambda rows: pd.Series(rows).to_numpy(),
    "its frame": lambda rows: pd.DataFrame({"embedding": rows}),
    "pandas on Arrow": lambda rows: arrow_lists(rows).to_pandas(types_mapper=pd.ArrowDtype),
    "polars List": lambda rows: pl.from_arrow(arrow_lists(rows)),
    "polars Array": lambda rows: pl.from_arrow(arrow_lists(rows)).list.to_array(2),
    "polars frame": lambda rows: pl.from_arrow(arrow_lists(rows)).to_frame("embedding"),
    "Arrow list": arrow_lists,
    "Arrow fixed list": lambda rows: arrow_lists(rows, lambda kind: pa.list_(kind, 2)),
    "Arrow tensors": lambda rows: pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [2]), VECTOR_COLUMNS["Arrow fixed list"](rows)
    ),
    "Arrow table": lambda rows: pa.table({"embedding": arrow_lists(rows, pa.large_list)}),
}


@pytest.mark.parametrize("make", VECTOR_COLUMNS.values(), ids=VECTOR_COLUMNS)
def test_a_column_of_vectors_is_a_matrix(make):
    rows, weights = list(np.float32(X)), np.float32(W)
    for product in PRODUCTS:
        np.testing.assert_array_equal(product(make(rows), pd.DataFrame(W, columns=NAMES)), X @ W.T)
        np.testing.assert_array_equal(product(X, make(list(weights))), X @ W.T)
    Y = linear(make([None, *rows]), weights)
    np.testing.assert_array_equal(Y, np.float32([[np.nan] * 2, *X @ W.T]), strict=True)


@pytest.mark.parametrize("make", [pd.Series, pl.Series, pa.array])
def test_a_missing_number_in_a_vector_is_nan(make):
    np.testing.assert_array_equal(linear(make([[1.0, None], [2.0, 3.0]]), W[0]), [np.nan, 5.5])


def test_mistakes_in_a_column_of_vectors():
    for column in (pd.Series([[1.0, 2], [3.0]]), pl.Series([[1.0, 2], [3.0]])):
        with pytest.raises(ValueError, match="ragged"):
            linear(column, W)
    with pytest.raises(TypeError, match="text"):
        linear(pd.Series([["a", "b"]]), W)
    with pytest.raises(ValueError, match="row labels differ"):
        linear(pd.Series(list(X), NAMES), W, pd.DataFrame(X, REORDERED))
    for table in (pd.DataFrame, pl.DataFrame, pa.table):
        with pytest.raises(TypeError, match="column of vectors by itself"):
            linear(table({"id": [1, 2], "embedding": X.tolist()}), W)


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


@pytest.mark.parametrize(
    "columns",
    [
        ["age", "pay", "größe"],
        [7, 8, 9],
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
        pd.date_range("2020", periods=3),
    ],
    ids=["text", "numbers", "levels", "dates"],
)
def test_a_frozen_layers_state_dict_keeps_its_labels(columns):
    table = pd.DataFrame(np.eye(3), columns=columns)
    layer = FrozenLinear.from_state_dict(Linear(table).freeze().state_dict())
    np.testing.assert_array_equal(layer(table), np.eye(3))
    with pytest.raises(ValueError, match="labels differ"):
        layer(table.iloc[:, ::-1])


def test_scales_and_offsets_are_matched_with_the_outputs():
    levels, factors = pd.DataFrame([[1, 2], [3, 4]], NAMES), pd.Series([1.0, 10], REORDERED)
    in_order = factors[NAMES]
    for given in (
        (levels, factors),
        (levels, 1.0, factors.to_frame()),
        (levels.to_numpy(), factors, None, in_order),
    ):
        with pytest.raises(ValueError, match="output labels differ"):
            FrozenLinear.from_quantized(*given)
    assert FrozenLinear.from_quantized(levels, in_order)([1, 1]).tolist() == [30, 7]


def test_frozen_experts_compare_their_outputs_with_the_cotangent():
    _, pullback = indexed_linear_vjp(X, (Linear(pd.DataFrame(W, NAMES)).freeze(),), [0, 0])
    with pytest.raises(ValueError, match="output labels differ"):
        pullback(pd.DataFrame(X, columns=REORDERED))
    np.testing.assert_array_equal(pullback(pd.DataFrame(X, columns=NAMES))[0], X @ W)


def test_a_state_dict_keeps_the_rule_of_pandas_for_labels_that_json_lacks():
    days = pd.date_range("2020", periods=2)
    layer = FrozenLinear.from_state_dict(Linear(pd.DataFrame(W, None, days)).freeze().state_dict())
    np.testing.assert_array_equal(layer(pd.DataFrame(X, None, days)), X @ W.T)
    for others in (days[::-1], UNRELATED):
        with pytest.raises(ValueError, match="feature labels differ"):
            layer(pd.DataFrame(X, None, others))
