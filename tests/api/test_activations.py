"""The activations: accuracy, NaN, extremes, and silence."""

import ml_dtypes
import numpy as np
import pytest
import reference
from reference import ACTIVATIONS

from xplinear import linear, linear_vjp

REALS = ("float16", "bfloat16", "float32", "float64")


def activated(xp, z, activation):
    """The activation of exactly these pre-activations, as a NumPy array."""
    X, W = xp.asarray(z[:, None]), xp.asarray([[1]], z.dtype)
    with np.errstate(all="raise"):
        values = xp.to_numpy(linear(X, W, activation=activation))
    assert values.dtype == z.dtype
    return reference.widen(values[:, 0])


def preactivations(dtype, power):
    """A dense sweep, and magnitudes whose `power` goes up to just under half the maximum."""
    limits = ml_dtypes.finfo(dtype)
    largest = (0.49 * float(limits.max)) ** (1 / power)
    sizes = np.geomspace(float(limits.smallest_subnormal), largest, 500)
    return np.concatenate([np.linspace(-20, 20, 2001), sizes, -sizes, [0, np.nan]]).astype(dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_accurate_finite_and_silent_over_the_whole_range(xp, activation):
    for dtype in (name for name in REALS if name in xp.dtypes):
        z = preactivations(dtype, power=2 if activation == "relu2" else 1)
        values = activated(xp, z, activation)
        assert np.isnan(values[-1]), dtype
        z, values = reference.widen(z[:-1]), values[:-1]
        expected = reference.activate(z, activation)
        size = np.maximum(1, expected if activation == "relu2" else np.abs(z))
        roundings = np.abs(values - expected) / size / reference.rounding(dtype)
        assert roundings.max() <= 4, f"{dtype}: {roundings.max()} at {z[roundings.argmax()]}"


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [0, 0, 2]),
        ("gelu", [-0.15865525, 0, 1.95449974]),
        ("gelu_tanh", [-0.15880801, 0, 1.95459769]),
        ("silu", [-0.26894142, 0, 1.76159416]),
        ("sigmoid", [0.26894142, 0.5, 0.88079708]),
        ("tanh", [-0.76159416, 0, 0.96402758]),
        ("relu2", [0, 0, 4]),
        ("quick_gelu", [-0.15420423, 0, 1.93565862]),
        ("leaky_relu", [-0.01, 0, 2]),
        ("softplus", [0.31326169, 0.69314718, 2.12692801]),
    ],
)
def test_known_values(xp, activation, expected):
    z = np.array([-1, 0, 2], "float32")
    np.testing.assert_allclose(reference.activate(z, activation), expected, rtol=0, atol=1e-8)
    np.testing.assert_allclose(activated(xp, z, activation), expected, rtol=0, atol=5e-7)


# The values at -inf and +inf, then the slopes. The others have ReLU's.
LIMITS = {
    "sigmoid": [0, 1, 0, 0],
    "tanh": [-1, 1, 0, 0],
    "relu2": [0, np.inf, 0, np.inf],
    "leaky_relu": [-np.inf, np.inf, 0.01, 1],
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_limits_at_infinity(xp, activation):
    z, limits = (
        np.float32([-np.inf, np.inf] * 20),
        np.float32(LIMITS.get(activation, [0, np.inf, 0, 1])),
    )
    np.testing.assert_array_equal(activated(xp, z, activation), np.tile(limits[:2], 20))
    Y, pullback = linear_vjp(xp.asarray(z[:, None]), xp.asarray([[1]], "f4"), activation=activation)
    np.testing.assert_array_equal(xp.to_numpy(Y)[:2, 0], limits[:2])
    dX = pullback(xp.asarray(np.ones((40, 1), "f4")), wrt="X")[0]
    np.testing.assert_array_equal(xp.to_numpy(dX)[:2, 0], limits[2:])


@pytest.mark.only("torch")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_limits_under_autograd(xp, activation):
    X = xp.asarray(np.float32([[-np.inf], [np.inf]] * 20)).requires_grad_()
    Y = linear(X, [1.0], activation=activation)
    Y.sum().backward()
    found = [*xp.to_numpy(Y)[:2], *xp.to_numpy(X.grad)[:2, 0]]
    np.testing.assert_array_equal(found, np.float32(LIMITS.get(activation, [0, np.inf, 0, 1])))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_layer_sized_call(xp, activation):
    X, W, b = reference.random((9, 200)), reference.random((130, 200)) / 8, reference.random(130)
    result = linear(xp.asarray(X), xp.asarray(W), xp.asarray(b), activation=activation)
    reference.assert_linear(xp, result, X, W, b, activation=activation)


def test_the_callers_floating_point_settings_are_kept():
    with np.errstate(over="raise", under="warn", invalid="ignore"):
        before = np.geterr()
        linear(np.ones((2, 2)), np.ones((2, 2)), activation="silu")
        assert np.geterr() == before
