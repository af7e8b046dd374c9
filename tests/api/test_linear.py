"""The values that `linear` returns, for every shape and form of bias."""

import numpy as np
import pytest
import reference
from reference import ACTIVATIONS, assert_close, assert_linear, random

from xplinear import linear


def check(xp, X, W, b=None, **options):
    result = linear(xp.asarray(X), xp.asarray(W), xp.asarray(b), **options)
    return assert_linear(xp, result, X, W, b, **options)


def test_a_worked_example(xp):
    X = xp.asarray([[1, 2, 3], [4, 5, 6]], "float32")
    W = xp.asarray([[1, 0, -1], [2, 1, 0]], "float32")
    b = xp.asarray([10, 20], "float32")
    assert_close(xp, linear(X, W, b), [[8, 24], [8, 33]], "float32", bound=0)


def test_each_row_is_the_papers_column_formula(xp):
    X, W, b = (random(shape, "int8").astype("float32") for shape in ((4, 3), (5, 3), (5,)))
    for x, y in zip(X, check(xp, X, W, b), strict=True):
        np.testing.assert_array_equal(y, W @ x + b)
        np.testing.assert_array_equal(y, check(xp, x, W, b))


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("leading", [(), (1,), (4,), (2, 4), (2, 1, 4)], ids=str)
@pytest.mark.parametrize("b_shape", [None, (), (1,), (5,), (1, 5)], ids=str)
def test_leading_axes_layouts_and_biases(xp, leading, layout, b_shape):
    W = random((5, 3) if layout == "out_in" else (3, 5))
    check(xp, random((*leading, 3)), W, None if b_shape is None else random(b_shape), layout=layout)


@pytest.mark.parametrize("b_shape", [(2, 4, 5), (4, 5), (1, 4, 5), (2, 1, 5), (1, 1, 5)], ids=str)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_residual_broadcasts_and_comes_before_the_activation(xp, b_shape, activation):
    check(xp, random((2, 4, 3)), random((5, 3)), random(b_shape), activation=activation)


@pytest.mark.parametrize("b", [2, -0.5, True, 0, 10**20])
def test_a_python_number_is_a_bias(xp, b):
    X, W = random((4, 3)), random((5, 3))
    assert_linear(xp, linear(xp.asarray(X), xp.asarray(W), b), X, W, float(b))


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_square_operands_are_never_guessed_at(xp, layout):
    check(xp, random((3, 3)), random((3, 3), seed=1), random(3), layout=layout)


@pytest.mark.parametrize("b_shape", [(1,), (1, 1), (4, 1)], ids=str)
def test_one_output_keeps_its_axis(xp, b_shape):
    assert check(xp, random((4, 3)), random((1, 3)), random(b_shape)).shape == (4, 1)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("leading", [(), (4,), (2, 4)], ids=str)
@pytest.mark.parametrize(
    "b", [None, 1.5, random(()), random(1)], ids=["none", "number", "0-D", "1"]
)
def test_a_vector_of_coefficients_drops_the_last_axis(xp, leading, b, layout):
    X, w = random((*leading, 3)), random(3, seed=1)
    assert check(xp, X, w, b, layout=layout).shape == leading
    check(xp, X, w, b, layout=layout, activation="sigmoid")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "b_shape"),
    [
        ((0, 3), (5, 3), (5,)),
        ((0, 3), (5, 3), (0, 5)),
        ((2, 0, 3), (5, 3), (2, 1, 5)),
        ((4, 3), (0, 3), (0,)),
        ((4, 3), (0, 3), (1,)),
        ((4, 0), (5, 0), (5,)),
        ((2, 4, 0), (5, 0), (4, 5)),
        ((0,), (5, 0), (5,)),
        ((4, 0), (0,), ()),
        ((0,), (0,), ()),
        ((0, 0), (0, 0), (0,)),
        ((0, 300), (500, 300), (500,)),
    ],
    ids=str,
)
def test_any_axis_may_be_empty(xp, x_shape, w_shape, b_shape):
    X, W, b = random(x_shape), random(w_shape), random(b_shape)
    check(xp, X, W)
    check(xp, X, W, b, activation="tanh")
    check(xp, X, W.T, b, layout="in_out")


def test_complex_weights_are_transposed_and_not_conjugated(xp):
    result = linear(xp.asarray([[1j, 2]], "complex64"), xp.asarray([[1j, 1j]], "complex64"), 1j)
    assert_close(xp, result, [[-1 + 3j]], "complex64", bound=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(("rows", "n", "m"), [(1, 4099, 130), (7, 1025, 67), (131, 515, 65)])
def test_long_sums_are_as_accurate_as_the_backends_own(xp, rows, n, m, layout, dtype):
    if dtype not in xp.dtypes:
        dtype = "float32"
    # Terms of one sign are the hard case: their rounding errors grow with the sum.
    X, W, b = abs(random((rows, n), dtype)), abs(random((m, n), dtype)), random(m, dtype)
    X, W = X.astype(dtype), W.astype(dtype)
    stored = W if layout == "out_in" else np.ascontiguousarray(W.T)
    columns = xp.asarray(stored).T if layout == "out_in" else xp.asarray(stored)
    own = None if dtype in reference.HALVES else xp.to_numpy(xp.asarray(X) @ columns)
    result = linear(xp.asarray(X), xp.asarray(stored), xp.asarray(b), layout=layout)
    bound = reference.error_bound(X, W, b, dtype=dtype, own=own)
    assert_close(xp, result, reference.linear(X, W, b), dtype, bound=bound)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_a_nan_spoils_only_its_own_row_or_column(xp, activation):
    X, W, b = random((4, 3)), random((5, 3)), random(5)
    X[1, 2] = W[3, 0] = b[0] = np.nan
    assert np.isnan(check(xp, X, W, b, activation=activation)).sum() == 11


def test_infinities_follow_ieee_rules(xp):
    X = np.array([[np.inf, 1], [1, 1]], "float32")
    W = np.array([[1, 0], [-1, 0], [0, 1]], "float32")
    with np.errstate(all="raise"):
        result = xp.to_numpy(linear(xp.asarray(X), xp.asarray(W)))
    np.testing.assert_array_equal(result, [[np.inf, -np.inf, np.nan], [1, -1, 1]])
