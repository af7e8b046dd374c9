"""Paths that only one dtype or layout takes, and that must have the bits of the usual ones."""

import ml_dtypes
import numpy as np
import pytest

from xplinear import Linear, linear
from xplinear._kernel import ISA, MACHINE, native

pytestmark = pytest.mark.numerical
needs_pairs = pytest.mark.skipif(
    not (MACHINE.multiplies_bfloat16 and str(ISA).startswith("avx512")),
    reason="needs the CPU's bfloat16 instructions",
)


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def halves(*shape):
    return normal(*shape, dtype=ml_dtypes.bfloat16)


def on_path(path, call):
    native.force_path(path)
    try:
        return call(), native.last_path()
    finally:
        native.force_path(None)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("m", [1, 2, 3])
@pytest.mark.parametrize(("rows", "n"), [(19, 17), (77, 800), (2500, 33), (40, 17000)])
def test_x_by_columns_has_the_bits_of_x_by_rows(rows, n, m, dtype):
    X, W, b = normal(rows, n, dtype=dtype), normal(m, n, dtype=dtype), normal(m, dtype=dtype)
    layer = Linear(W, b, activation="tanh").freeze()
    Y = layer(np.asfortranarray(X))
    assert native.last_path() == "by_columns"
    assert np.array_equal(Y, layer(X))
    np.testing.assert_allclose(Y, np.tanh(X.astype("float64") @ W.T + b), atol=1e-4)


@needs_pairs
@pytest.mark.parametrize(
    ("rows", "n", "m"), [(1, 1, 16), (7, 33, 17), (50, 300, 130), (200, 2101, 70), (9, 8301, 64)]
)
def test_bfloat16_in_pairs_has_the_bits_of_widening_it(rows, n, m):
    X, W, b = halves(rows, n + 3)[:, :n], halves(m, n), normal(rows, m)
    layer, turned = Linear(W, b[0]).freeze(), W.T.copy()
    for call in (
        lambda: layer(X),
        lambda: linear(X, W, b, activation="gelu"),
        lambda: linear(X, turned, b, layout="in_out"),
    ):
        Y, path = on_path("paired", call)
        assert path == "paired"
        assert np.array_equal(Y, on_path("staged", call)[0])


@needs_pairs
@pytest.mark.parametrize(("x", "w"), [(1e-39, 1e30), (1e30, 1e-39), (1e-20, 1e-20), (1e-25, 1e-13)])
def test_pairs_lose_no_subnormal_number(x, w):
    X, W = halves(60, 100), halves(200, 100)
    X[59], W[199] = 0, 0
    X[59, 99], W[199, 99] = x, w
    b, exact = np.zeros(200, "float32"), np.float32(float(X[59, 99]) * float(W[199, 99]))
    for call in lambda: linear(X, W, b), lambda: Linear(W, b).freeze()(X):
        assert on_path("paired", call)[0][59, 199] == exact != 0


@needs_pairs
def test_more_rows_than_are_paired_at_once():
    X, W, b = halves(2, 300, 8000), halves(16, 8000), halves(300, 16)
    Y, path = on_path("paired", lambda: linear(X, W, b))
    assert path == "paired"
    assert np.array_equal(Y, on_path("staged", lambda: linear(X, W, b))[0])
