"""`linear_vjp`, against finite differences of the float64 reference."""

import functools
import tracemalloc

import numpy as np
import pytest
import reference
from layer_reference import EAGER, HALVES, WITH_HALVES, assert_gradients, finite_differences
from reference import ACTIVATIONS, assert_close, assert_linear, random

from xplinear import linear_vjp

X, W, b, dY = random((2, 3, 4)), random((5, 4)), random(5), random((2, 3, 5))
BIAS_SHAPES = [None, (), (1,), (5,), (1, 5), (3, 5), (2, 1, 5), (2, 3, 5)]


def check(xp, X, W, b, dtype="float32", **options):
    function = functools.partial(reference.linear, **options)
    Y, pullback = linear_vjp(*(xp.asarray(array, dtype) for array in (X, W, b)), **options)
    dY = random(assert_linear(xp, Y, X, W, b, dtype=dtype, **options).shape, seed=3)
    expected = finite_differences(function, (X, W, b), dY)
    assert_gradients(xp, pullback(xp.asarray(dY, dtype)), expected, dtype)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_every_activation_layout_and_bias_form(xp, activation, layout):
    weight = W if layout == "out_in" else W.T.copy()
    is_plain = (activation, layout) == (None, "out_in")
    for shape in BIAS_SHAPES if xp.name in EAGER or is_plain else [(5,)]:
        bias = None if shape is None else random(shape)
        check(xp, X, weight, bias, activation=activation, layout=layout)


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(
    ("x", "w", "b"),
    [
        ((4,), (5, 4), (1, 5)),
        ((3, 4), (4,), ()),
        ((4,), (4,), (1,)),
        ((3, 4), (1, 4), (1, 1)),
        ((3, 3), (3, 3), (3,)),
        ((0, 4), (5, 4), (5,)),
        ((3, 0), (5, 0), (5,)),
        ((3, 4), (0, 4), (0,)),
    ],
)
def test_vectors_and_empty_axes(xp, x, w, b, activation):
    check(xp, random(x), random(w, seed=1), random(b, seed=2), activation=activation)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float64(xp, activation):
    check(xp, X, W, b, "float64", activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_slopes_at_zero_and_far_out(xp, activation):
    Z = np.float32([[0], [-1e30], [1e30], [-200], [200]])
    _, pullback = linear_vjp(xp.asarray(Z), xp.asarray(np.float32([[1]])), activation=activation)
    slopes = {
        "relu": [0, 0, 1, 0, 1],
        "sigmoid": [0.25, 0, 0, 0, 0],
        "tanh": [1, 0, 0, 0, 0],
        "relu2": [0, 0, 2 * Z[2, 0], 0, 400],
        "leaky_relu": [0.01, 0.01, 1, 0.01, 1],
    }
    expected = np.array(slopes.get(activation, [0.5, 0, 1, 0, 1]))[:, None]
    dX = pullback(xp.asarray(np.ones_like(Z)), wrt="X")[0]
    assert_close(xp, dX, expected, "float32", bound=2e-7)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("activation", [None, "relu"])
def test_half_precision_sums_in_float32(xp, dtype, activation):
    # In half precision a running sum of ones stops at 2048 or 256.
    def ones(*shape):
        return xp.asarray(np.ones(shape), dtype)

    _, pullback = linear_vjp(ones(3072, 2), ones(2, 2), ones(2), activation=activation)
    dX, dW, db = pullback(ones(3072, 2))
    assert_close(xp, dX, np.full((3072, 2), 2), dtype, bound=0)
    assert_close(xp, dW, np.full((2, 2), 3072), dtype, bound=0)
    assert_close(xp, db, np.full(2, 3072), dtype, bound=0)
    _, pullback = linear_vjp(ones(2, 2), ones(3072, 2), activation=activation)
    assert_close(xp, pullback(ones(2, 3072), wrt="X")[0], np.full((2, 2), 3072), dtype, bound=0)


@pytest.mark.only("numpy")
def test_a_bias_gradient_over_many_rows_keeps_its_digits(xp):
    rows = np.full((200_000, 2), 0.1, "float32")
    db = linear_vjp(rows, W[:2, :2], b[:2])[1](rows, wrt="b")[2]
    assert_close(xp, db, reference.widen(rows).sum(axis=0), "float32")


@pytest.mark.only(*WITH_HALVES)
@pytest.mark.parametrize("activation", [None, "tanh"])
def test_each_gradient_has_its_operands_dtype(xp, activation):
    arrays = X.astype("float16"), W, b.astype("bfloat16")
    _, pullback = linear_vjp(*map(xp.asarray, arrays), activation=activation)
    function = functools.partial(reference.linear, activation=activation)
    expected = finite_differences(function, arrays, dY)
    for array, found, wanted in zip(arrays, pullback(xp.asarray(dY)), expected, strict=True):
        assert_close(xp, found, wanted, array.dtype, roundings=32 if array is W else 1)


def test_dy_may_have_another_dtype_or_be_a_list(xp):
    _, pullback = linear_vjp(xp.asarray(X), xp.asarray(W), xp.asarray(b), activation="relu")
    signs = np.sign(dY)
    expected = [xp.to_numpy(gradient) for gradient in pullback(xp.asarray(signs))]
    for other in (xp.asarray(signs, "int8"), signs.tolist()):
        assert_gradients(xp, pullback(other), expected)


def test_integer_and_absent_operands_get_none(xp):
    counts = random((2, 3, 4), "int16")
    dX, dW, db = linear_vjp(xp.asarray(counts), xp.asarray(W))[1](xp.asarray(dY))
    assert (dX, db) == (None, None)
    assert_linear(xp, dW, dY.reshape(6, 5).T, counts.reshape(6, 4).T)
    assert linear_vjp(xp.asarray(X), xp.asarray(W), 1)[1](xp.asarray(dY))[2] is None


def test_a_python_float_bias_gets_a_0d_gradient(xp):
    db = linear_vjp(xp.asarray(X), xp.asarray(W), 0.5)[1](xp.asarray(dY))[2]
    assert_gradients(xp, [db], [reference.widen(dY).sum()])


@pytest.mark.parametrize("wrt", [(), "W", ("b", "X"), ["W", "b"], {"X"}])
def test_wrt_chooses_the_gradients(xp, wrt):
    _, pullback = linear_vjp(xp.asarray(X), xp.asarray(W), xp.asarray(b), activation="relu")
    every = [xp.to_numpy(gradient) for gradient in pullback(xp.asarray(dY))]
    expected = [found if name in wrt else None for name, found in zip("XWb", every, strict=True)]
    assert_gradients(xp, pullback(xp.asarray(dY), wrt=wrt), expected)


def test_unwanted_gradients_are_not_computed():
    rows, weight = random((500, 500)), random((500, 500))
    _, pullback = linear_vjp(rows, weight, weight[0])
    tracemalloc.start()
    pullback(rows, wrt="b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 4


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_y_dy_and_the_gradients_belong_to_the_caller(xp, activation):
    residual, given = random((2, 3, 5), seed=1), xp.asarray(dY.copy())
    Y, pullback = linear_vjp(*map(xp.asarray, (X, W, residual)), activation=activation)
    gradients = pullback(given)
    expected = [xp.to_numpy(gradient).copy() for gradient in gradients]
    for owned in (Y, *gradients):
        owned *= 0  # noqa: PLW2901 (in place, where the library has that)
    assert_close(xp, given, dY, "float32", bound=0)
    assert_gradients(xp, pullback(given), expected)


def test_refusals(xp):
    with pytest.raises(TypeError, match="complex"):
        linear_vjp(xp.asarray(X, "complex64"), xp.asarray(W))
    with pytest.raises(ValueError, match='layout="in_out"'):
        linear_vjp(xp.asarray(X), xp.asarray(W.T))
    _, pullback = linear_vjp(xp.asarray(X), xp.asarray(W))
    for wrong in (xp.asarray(dY[0]), 1.0):
        with pytest.raises(ValueError, match=r"dY has shape .*\(2, 3, 5\)"):
            pullback(wrong)
    for wrong, words in [(None, "dY"), (xp.asarray(dY, "complex64"), "complex")]:
        with pytest.raises(TypeError, match=words):
            pullback(wrong)
    for wrt in ("Wb", ("weight",), 0, [["W"]]):
        with pytest.raises(ValueError, match=r"\('X', 'W', 'b'\)"):
            pullback(xp.asarray(dY), wrt=wrt)
