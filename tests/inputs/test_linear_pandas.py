"""DataFrames and Series as operands."""

import numpy as np
import pandas as pd
import pytest
from reference import assert_close, assert_linear, random

from xplinear import linear

only_numpy = pytest.mark.only("numpy")


def test_get_dummies_output_joins_any_library(xp):
    table = pd.get_dummies(pd.DataFrame({"rooms": [2, 3, 5], "town": ["a", "b", "a"]}))
    W = random((4, 3))
    assert_linear(xp, linear(table, xp.asarray(W)), table.astype(float), W, dtype="float32")


def test_integers_beyond_32_bits_do_not_wrap(xp):
    table = pd.DataFrame({"milliseconds": [1_700_000_000_000]})
    assert_close(xp, linear(table, xp.asarray([1.0], "float32")), [1.7e12], "float32")


@only_numpy
@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (("float64", "int64", "bool"), "float64"),
        (("float32", "int64", "bool"), "float32"),
        (("float32", "float64", "uint8"), "float64"),
        (("float16", "float16", "float16"), "float16"),
        (("int8", "uint8", "bool"), "int64"),
        (("Int8", "UInt16", "boolean"), "int64"),
        (("Float32", "Int64", "boolean"), "float32"),
        (("float64", "uint64", "UInt64"), "float64"),
        (("complex64", "float32", "Int8"), "complex64"),
        (("Sparse[float64]", "Sparse[int64]", "Sparse[bool]"), "float64"),
    ],
)
def test_columns_combine_as_operands_do(xp, dtypes, expected):
    values = np.array([[100, 200, 1], [3, 4, 0]])
    table = pd.DataFrame(values).astype(dict(enumerate(dtypes)))
    W = random((4, 3), "int8")
    result = linear(table, W)
    assert type(result) is np.ndarray
    assert_linear(xp, result, values, W, dtype=expected)


@only_numpy
@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "boolean", "Float64", "float64"])
@pytest.mark.parametrize("other", [None, "int64", "float64", "bool"])
def test_missing_values_become_nan_and_the_table_is_kept(xp, dtype, other):
    table = pd.DataFrame({"a": pd.Series([1, None], dtype=dtype)})
    if other:
        table["b"] = np.zeros(2, other)
    before = table.copy(deep=True)
    assert_close(xp, linear(table, np.ones(table.shape[1]), 1), [2, np.nan], "float64")
    pd.testing.assert_frame_equal(table, before)


@only_numpy
def test_series_and_extension_arrays_in_every_role(xp):
    x, b = pd.Series([1, 2], dtype="Int64"), pd.array([10, None], dtype="Int64")
    assert_close(xp, linear(x, [[1.0, 1.0], [2.0, 2.0]], b), [13, np.nan], "float64")
    assert_close(xp, linear(np.eye(2), x), [1, 2], "float64")
    assert_close(
        xp, linear(pd.DataFrame(index=range(2)), np.ones((1, 0)), 3), [[3], [3]], "float64"
    )


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(["a", "b"]),
        pd.Series(["1", "2"], dtype=object),
        pd.Series([1, 2], dtype="category"),
        pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02"])),
        pd.Series(pd.to_timedelta([1, 2])),
        pd.Series(pd.period_range("2020", periods=2, freq="Y")),
        pd.Series(pd.interval_range(0, 2)),
    ],
    ids=lambda column: str(column.dtype),
)
def test_other_columns_are_refused_by_name(column):
    with pytest.raises(TypeError, match=r"^X has columns .*'town'.*get_dummies") as caught:
        linear(pd.DataFrame({"rooms": [1, 2], "town": column}), np.ones(2))
    assert "rooms" not in str(caught.value)


def weights(labels):
    """W in each form that can carry feature labels, with its layout."""
    values = np.array([[1.0, 10.0]])
    yield pd.Series(values[0], index=labels), "out_in"
    yield pd.DataFrame(values, columns=labels, index=["price"]), "out_in"
    yield pd.DataFrame(values.T, index=labels, columns=["price"]), "in_out"


@pytest.mark.parametrize(
    ("x_labels", "w_labels"),
    [
        (["a", "b"], ["a", "b"]),
        (["a", "b"], None),
        (None, ["a", "b"]),
        ([1.5, np.nan], [1.5, np.nan]),
        (pd.Index(["a", None], dtype="string"), ["a", None]),
        (pd.MultiIndex.from_product([["a"], [1, 2]]), pd.MultiIndex.from_product([["a"], [1, 2]])),
    ],
)
def test_equal_or_absent_labels_match_by_position(x_labels, w_labels):
    X = pd.DataFrame([[1.0, 2.0]], columns=x_labels)
    for W, layout in weights(w_labels):
        assert linear(X, W, layout=layout).item() == 21


@pytest.mark.parametrize(
    ("x_labels", "w_labels", "mend"),
    [
        (["a", "b"], ["b", "a"], "order"),
        (["a", "b"], ["a", "c"], "same features"),
        (None, [1, 0], "order"),
    ],
)
def test_labels_that_differ_are_refused(x_labels, w_labels, mend):
    X = pd.DataFrame([[1.0, 2.0]], columns=x_labels)
    for W, layout in weights(w_labels):
        for samples in (X, X.iloc[0]):
            with pytest.raises(ValueError, match=f"labels differ.*{mend}"):
                linear(samples, W, layout=layout)
