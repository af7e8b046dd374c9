"""The table of result dtypes, and what each row promises about values."""

import ml_dtypes
import numpy as np
import pytest
from reference import HALVES, assert_close, assert_linear, random

from xplinear import Linear, einlinear, indexed_linear, linear

INTEGER, FLOATING = "default integer", "default floating"
TABLE = [
    ("float16", "float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    ("float32", "float32", "float32", "float32"),
    ("float64", "float64", "float64", "float64"),
    ("complex64", "complex64", "complex64", "complex64"),
    ("complex128", "complex128", "complex128", "complex128"),
    ("float16", "bfloat16", None, "float32"),
    ("float16", "float16", "bfloat16", "float32"),
    ("float32", "float16", "float16", "float32"),
    ("bfloat16", "float32", None, "float32"),
    ("float16", "float64", None, "float64"),
    ("float64", "bfloat16", "float32", "float64"),
    ("float32", "float32", "float64", "float64"),
    ("float32", "complex64", None, "complex64"),
    ("bfloat16", "float16", "complex64", "complex64"),
    ("float64", "complex64", None, "complex128"),
    ("complex64", "int32", "float32", "complex64"),
    ("int32", "float32", None, "float32"),
    ("float32", "int64", "int64", "float32"),
    ("uint8", "float16", "bool", "float16"),
    ("bfloat16", "int16", "int32", "bfloat16"),
    ("bool", "float64", "uint16", "float64"),
    ("int8", "uint32", "float32", "float32"),
    ("int8", "int8", "float16", "float16"),
    ("bool", "bool", "bool", INTEGER),
    ("int8", "int8", "int8", INTEGER),
    ("uint8", "int16", None, INTEGER),
    ("uint32", "uint16", "int32", INTEGER),
    ("int64", "int64", "int64", INTEGER),
]


def pytest_generate_tests(metafunc):
    """Each backend gets the cases whose dtypes it has."""
    offered = {*metafunc.config.backend.dtypes, None, INTEGER}
    if not metafunc.config.backend.multiplies_integers:
        offered.remove(INTEGER)
    if "row" in metafunc.fixturenames:
        rows = [row for row in TABLE if offered.issuperset(row)]
        metafunc.parametrize("row", rows, ids=lambda row: "-".join(map(str, row)))
    if "real" in metafunc.fixturenames:
        metafunc.parametrize("real", [name for name in (*HALVES, "float32") if name in offered])


INTEGER_BACKENDS = ("numpy", "torch", "cupy", "jax", "dask", "mlx", "strict")
HALF_BACKENDS = ("numpy", "torch", "torch-cuda", "cupy", "jax", "dask", "mlx")


@pytest.mark.parametrize(("n", "m"), [(3, 5), (150, 130)])
def test_the_table(xp, row, n, m):
    x, w, b, dtype = row
    X, W, b = random((4, n), x), random((m, n), w), b and random(m, b)
    result = linear(xp.asarray(X), xp.asarray(W), xp.asarray(b))
    dtype = xp.default_integer if dtype == INTEGER else dtype
    assert_linear(xp, result, X, W, b, dtype=xp.result_dtype(dtype, (X, W, b)))


@pytest.mark.parametrize(
    "b", [2, 0.5, True, np.float64(0.5), np.int64(2), np.bool_(1), ml_dtypes.bfloat16(2)], ids=repr
)
def test_a_scalar_does_not_widen(xp, real, b):
    X, W = random((4, 3), real), random((5, 3), real)
    assert_linear(xp, linear(xp.asarray(X), xp.asarray(W), b), X, W, b)


@pytest.mark.parametrize("b", [2j, np.complex128(2j)], ids=repr)
def test_a_complex_scalar_makes_the_result_complex_but_no_wider(xp, real, b):
    X, W = random((4, 3), real), random((5, 3), real)
    assert_linear(xp, linear(xp.asarray(X), xp.asarray(W), b), X, W, b, dtype="complex64")


@pytest.mark.only("numpy", "torch", "torch-cuda", "cupy", "dask", "mlx", "strict")
def test_a_0d_array_widens_like_any_array(xp):
    X, W, b = random((4, 3)), random((5, 3)), random((), "float64")
    assert_linear(xp, linear(*map(xp.asarray, (X, W, b))), X, W, b, dtype="float64")


@pytest.mark.parametrize(
    ("b", "activation"), [(0.5, None), (np.float32(0.5), None), (None, "relu"), (3, "sigmoid")]
)
@pytest.mark.parametrize("dtype", ["bool", "int8"])
def test_integers_with_an_activation_or_a_float_give_the_default_float(xp, dtype, b, activation):
    X, W = random((4, 3), dtype), random((5, 3), dtype)
    result = linear(xp.asarray(X), xp.asarray(W), b, activation=activation)
    assert_linear(xp, result, X, W, b, dtype=xp.default_floating, activation=activation)


@pytest.mark.only(*INTEGER_BACKENDS)
@pytest.mark.parametrize(("dtype", "value"), [("bool", 1), ("int8", -128), ("uint8", 255)])
def test_small_integers_do_not_wrap(xp, dtype, value):
    X = xp.asarray(np.full((2, 1001), value, dtype))
    expected = np.full((2, 2), 1001 * value**2 + 1000)
    assert_close(xp, linear(X, X, 1000), expected, xp.default_integer)


@pytest.mark.only(*INTEGER_BACKENDS)
def test_integers_are_exact_up_to_the_default_integers_limit(xp):
    # Odd sums on both sides of where float32 and float64 stop being exact.
    for bits in (23, 24, 25, 30, 52, 53, 54, 62):
        if bits < np.iinfo(xp.default_integer).bits - 1:
            X = np.array([[2 ** (bits - 1), 2 ** (bits - 1) + 1], [1, -(2**bits)]])
            W, b = np.array([[1, 1], [-1, -1], [1, 0]]), np.array([0, 2, 1])
            result = linear(*(xp.asarray(a, xp.default_integer) for a in (X, W, b)))
            assert_close(xp, result, X @ W.T + b, xp.default_integer)


@pytest.mark.only(*INTEGER_BACKENDS)
@pytest.mark.parametrize("apply", [linear, lambda *operands: einlinear("di,oi->do", *operands)])
def test_an_integer_bias_must_fit_the_result(xp, apply):
    X = W = xp.asarray([[0, 0]], "int8")
    limits = np.iinfo(xp.default_integer)
    for b in (1, limits.min, limits.max):  # the first leaves a plan in the cache
        assert_close(xp, apply(X, W, b), [[b]], xp.default_integer)
    for b in (limits.min - 1, limits.max + 1, 2**70):
        with pytest.raises(ValueError, match=f"range of {xp.default_integer}.*as a float"):
            apply(X, W, b)


def test_a_floating_result_takes_any_integer_bias_that_a_float_holds(xp):
    X = W = xp.asarray([[0, 0]], "float32")
    for b in (1, 2**70):
        assert_close(xp, linear(X, W, b), [[float(b)]], "float32", bound=0)
    with pytest.raises(ValueError, match="range of any float"):
        linear(X, W, -(10**400))


@pytest.mark.only(*INTEGER_BACKENDS)
def test_integer_products_with_empty_axes_and_vectors(xp):
    for x_shape, w_shape in [((4, 0), (5, 0)), ((0, 3), (5, 3)), ((3,), (3,)), ((2, 4, 3), (3,))]:
        X, W = random(x_shape, "int8"), random(w_shape, "int16")
        result = linear(xp.asarray(X), xp.asarray(W), True)
        assert_linear(xp, result, X, W, 1, dtype=xp.default_integer)


@pytest.mark.only(*HALF_BACKENDS)
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_sums_in_float32(xp, dtype):
    ones = xp.asarray(np.ones((3, 8192), dtype))
    assert_close(xp, linear(ones, ones), np.full((3, 3), 8192), dtype, bound=0)


@pytest.mark.only("numpy", "jax")
@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_half_precision_rounds_once(xp, dtype, large, activation):
    X, W, b = (xp.asarray(values, dtype) for values in ([[large, 1]], [[1, 1]] * 2, [-large] * 2))
    assert_close(xp, linear(X, W, b, activation=activation), [[1, 1]], dtype, bound=0)


@pytest.mark.only(*HALF_BACKENDS)
def test_integers_beyond_float16_are_fine_where_the_result_fits(xp):
    X, W = xp.asarray([[131072, 0]], "int32"), xp.asarray([[2**-10, 1]], "float16")
    assert_close(xp, linear(X, W), [[128]], "float16", bound=0)


def test_float32_keeps_all_its_bits(xp):
    X = np.full((64, 256), 1 + 2**-20, "float32")
    W = np.eye(256, dtype="float32")
    assert_close(xp, linear(xp.asarray(X), xp.asarray(W)), X, "float32", bound=0)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("code", list("iIlqgG" if np.dtype("g").itemsize == 8 else "iIlq"))
def test_c_types_count_by_their_size(code):
    """Windows has two distinct types for each of int32 and float64, and Linux two for int64."""
    X, W = (np.arange(600) % 7).reshape(2, 3, 100).astype(code)
    same = [operand.astype(operand.dtype.name) for operand in (X, W)]
    for _ in range(2):  # the second call finds its plan cached
        np.testing.assert_array_equal(
            linear(X, W, X[0, :3]), linear(*same, same[0][0, :3]), strict=True
        )
        if X.dtype.kind in "iu":
            floats, index = W.astype("float32"), X[0, :3]
            np.testing.assert_array_equal(Linear(floats).freeze().rows(index), floats)
            Y = indexed_linear(floats, floats[:, None], index)
            np.testing.assert_array_equal(Y[:, 0], (W * W).sum(axis=1))
        else:
            np.testing.assert_array_equal(Linear(W).freeze()(X), X @ W.T)
