"""Every path with every kind of weights and every activation.

If retuning moves a shape to another path, choose a new shape.
"""

import math

import numpy as np
import pytest
from binding import DTYPES, FLOATING, PANEL_FORMATS, operation, packed, random_parts

from xplinear._kernel import native

erfc = np.vectorize(math.erfc)


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


FORMULAS = {
    "identity": lambda z: z,
    "relu": lambda z: np.maximum(z, 0),
    "gelu": lambda z: z / 2 * erfc(-z / math.sqrt(2)),
    "gelu_tanh": lambda z: z * sigmoid(math.sqrt(8 / math.pi) * (z + 0.044715 * z**3)),
    "silu": lambda z: z * sigmoid(z),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "relu2": lambda z: np.maximum(z, 0) ** 2,
    "quick_gelu": lambda z: z * sigmoid(1.702 * z),
    "leaky_relu": lambda z: np.maximum(z, 0.01 * z),
    "softplus": lambda z: np.logaddexp(0, z),
}
# The values at -inf and +inf, then the slopes.
LIMITS = {
    "identity": (-np.inf, np.inf, 1, 1),
    "sigmoid": (0, 1, 0, 0),
    "tanh": (-1, 1, 0, 0),
    "relu2": (0, np.inf, 0, np.inf),
    "leaky_relu": (-np.inf, np.inf, 0.01, 1),
}
RECTIFIER_LIMITS = (0, np.inf, 0, 1)
# (rows, n, m, whether W is (n, m))
UNPACKED = {
    "dot": (3, 150, 21, False),
    "narrow": (9, 150, 2, False),
    "in_place": (3, 37, 70, True),
    "staged": (40, 37, 70, True),
}


def inputs(rows, n, m, dtype):
    """X and b whose sums are exact in float32, which leaves the activation's error alone."""
    rng = np.random.default_rng([rows, n, m])
    return (rng.integers(-4, 5, shape).astype(dtype) / 16 for shape in ((rows, n), m))


def assert_activated(Y, Z, activation):
    wanted = FORMULAS[activation](Z)
    size = np.maximum(1, np.maximum(abs(Z), abs(wanted)))
    assert (abs(Y - wanted) <= 4 * np.finfo(Y.dtype).eps / 2 * size).all()


@pytest.mark.parametrize("w_dtype", FLOATING)
@pytest.mark.parametrize("path", UNPACKED)
def test_weights_where_they_lie(path, w_dtype):
    rows, n, m, in_out = UNPACKED[path]
    dtype = "float64" if w_dtype == "float64" else "float32"
    (W,), weights = random_parts(w_dtype, m, n)
    X, b = inputs(rows, n, m, dtype)
    for activation in native.ACTIVATIONS:
        Y = np.empty((rows, m), dtype)
        prepared = operation(dtype, w_dtype, dtype, dtype, activation, in_out=bool(in_out))
        prepared.multiply(X, W.T.copy() if in_out else W, b, Y)
        assert native.last_path() == path
        assert_activated(Y, X @ weights.T + b, activation)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize("storage", PANEL_FORMATS)
def test_packed_weights(storage, rows, dtype):
    n, m = 70, 75
    parts, weights = random_parts(storage, m, n)
    X, b = inputs(rows, n, m, DTYPES[dtype])
    decodes_to = "float64" if storage == "float64" else "float32"
    streams = storage == dtype or (decodes_to == dtype and rows == 3)
    for activation in native.ACTIVATIONS:
        Y = np.empty((rows, m), dtype)
        prepared = operation(dtype, storage, dtype, dtype, activation, packed=True)
        prepared.multiply(X, packed(storage, m, n, parts), b, Y)
        assert native.last_path() == ("streamed" if streams else "staged")
        assert_activated(Y, X @ weights.T + b, activation)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", native.ACTIVATIONS)
def test_values_and_slopes_on_their_own(activation, dtype):
    far = np.geomspace(1e-6, 1e6, 2000)
    Z = np.concatenate([np.linspace(-20, 20, 20_000), far, -far]).astype(dtype)
    Y, prepared = np.empty_like(Z), operation(dtype, dtype, dtype, dtype, activation)
    prepared.finish(Z, None, Y)
    exact = Z.astype(np.float64)
    assert_activated(Y, exact, activation)

    prepared.pull_back(Z, np.full_like(Z, 2), Y)
    step = np.minimum(1e-5, abs(exact) / 2) * np.maximum(1, abs(exact))
    slopes = (FORMULAS[activation](exact + step) - FORMULAS[activation](exact - step)) / (2 * step)
    tolerance = 1e-6 if dtype == "float32" else 1e-8
    np.testing.assert_allclose(Y / 2, slopes, rtol=tolerance, atol=tolerance)

    prepared.finish(np.full_like(Z, np.nan), None, Y)
    assert np.isnan(Y).all()


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("activation", native.ACTIVATIONS)
def test_infinities_give_the_limits(activation, dtype):
    Z, got = np.array([-np.inf, np.inf], DTYPES[dtype]), np.empty(4, DTYPES[dtype])
    prepared = operation(dtype, dtype, dtype, dtype, activation)
    prepared.finish(Z, None, got[:2])
    prepared.pull_back(Z, np.ones_like(Z), got[2:])
    wanted = np.array(LIMITS.get(activation, RECTIFIER_LIMITS)).astype(got.dtype)
    assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", [name for name in native.ACTIVATIONS if name != "relu2"])
def test_the_largest_numbers_do_not_overflow(activation, dtype):
    Z, got = np.array([-1, 1], dtype) * np.finfo(dtype).max, np.empty(4, dtype)
    prepared = operation(dtype, dtype, dtype, dtype, activation)
    prepared.finish(Z, None, got[:2])
    prepared.pull_back(Z, np.ones_like(Z), got[2:])
    assert np.isfinite(got).all()


@pytest.mark.parametrize(("activation", "slope"), [("relu", 0), ("relu2", 0), ("leaky_relu", 0.01)])
def test_slopes_at_the_kink(activation, slope):
    dZ = np.empty(2)
    operation(*4 * ["float64"], activation).pull_back(np.array([0.0, -0.0]), np.ones(2), dZ)
    assert dZ.tolist() == [slope, slope]
