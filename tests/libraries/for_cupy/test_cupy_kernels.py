"""The arithmetic and indexing of the package's CUDA kernels.

A product with the identity hands them exact values. The simulator also faults on any access
outside an array, and fills new memory with NaN.
"""

import ml_dtypes
import numpy as np
import pytest
import reference
from reference import ACTIVATIONS, HALVES, random, rounding, widen

from xplinear import Linear, linear, linear_vjp

REALS = (*HALVES, "float32", "float64")
INT8_GROUP = 32  # inputs that share a scale


def preactivations(dtype, activation):
    """A fine sweep, then both signs of every power of two up to half the largest value."""
    info = ml_dtypes.finfo(dtype)
    powers = 2.0 ** np.arange(info.minexp, info.maxexp - 1)
    Z = np.concatenate([np.linspace(-12, 12, 2401), [-3e4, 3e4], powers, -powers]).astype(dtype)
    # A square overflows sooner.
    return Z[widen(Z) < np.sqrt(float(info.max)) / 2] if activation == "relu2" else Z


def activated(xp, Z, activation, b=None):
    X, W = xp.asarray(Z[:, None]), xp.asarray([[1]], Z.dtype)
    return widen(xp.to_numpy(linear(X, W, xp.asarray(b), activation=activation)))[:, 0]


def pulled_back(xp, Z, dY, activation):
    X, W = xp.asarray(Z[:, None]), xp.asarray([[1]], Z.dtype)
    dX, _, _ = linear_vjp(X, W, activation=activation)[1](xp.asarray(dY[:, None]))
    return widen(xp.to_numpy(dX))[:, 0]


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", REALS)
def test_activation_is_accurate_and_keeps_nan(xp, dtype, activation):
    Z = np.append(preactivations(dtype, activation), np.array(np.nan, dtype))
    Y, expected = activated(xp, Z, activation), reference.activate(Z, activation)
    assert np.isnan(Y[-1])
    size = np.maximum(1, np.abs(expected if activation == "relu2" else widen(Z)))
    assert (np.abs(Y - expected) <= 4 * rounding(dtype) * size)[:-1].all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", REALS)
def test_slope_matches_finite_differences(xp, dtype, activation):
    Z = preactivations(dtype, activation)
    Z = Z[np.abs(widen(Z)) > 1e-3]  # away from ReLU's corner
    dY, z = random(Z.shape, dtype), np.clip(widen(Z), -50, 50)  # slopes are constant beyond
    above, below = (reference.activate(z + step, activation) for step in (1e-5, -1e-5))
    slope = (above - below) / 2e-5
    size = np.maximum(1, np.abs(widen(dY)))
    if activation == "relu2":  # except this one
        slope = 2 * np.maximum(widen(Z), 0)
        size = size * np.maximum(1, slope)
    error = np.abs(pulled_back(xp, Z, dY, activation) - widen(dY) * slope)
    assert (error <= (4 * rounding(dtype) + 1e-9) * size).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_slope_at_zero_and_nan(xp, activation):
    at_zero, at_nan = pulled_back(xp, np.float32([0, np.nan]), np.float32([1, 1]), activation)
    slopes = {"relu": 0, "relu2": 0, "leaky_relu": np.float32(0.01), "sigmoid": 0.25, "tanh": 1}
    assert at_zero == slopes.get(activation, 0.5)
    assert at_nan == 1 if activation in ("relu", "leaky_relu") else np.isnan(at_nan)


@pytest.mark.parametrize(
    ("shape", "b_shape"),
    [
        ((1,), ()),
        ((0, 5), (5,)),
        ((5, 0), (0,)),
        ((1, 7), (7,)),
        ((9, 3), (3,)),
        ((9, 3), (1,)),
        ((3, 8), (8,)),
        ((8, 256), (256,)),  # whole blocks of threads
        ((7, 587), (587,)),
        ((4, 5, 13), (5, 13)),
        ((4, 5, 13), (4, 5, 13)),
    ],
)
@pytest.mark.parametrize("dtype", REALS)
def test_bias_reaches_every_element_once(xp, dtype, shape, b_shape):
    Z, b = random(shape, dtype), random(b_shape, dtype, seed=1)
    X, identity = xp.asarray(Z), xp.asarray(np.eye(shape[-1]), dtype)
    wide = "float64" if dtype == "float64" else "float32"
    Y = xp.to_numpy(linear(X, identity, xp.asarray(b)))
    np.testing.assert_array_equal(Y, (Z.astype(wide) + b.astype(wide)).astype(dtype), strict=True)
    Y = xp.to_numpy(linear(X, identity, 0.1))
    np.testing.assert_array_equal(Y, (Z.astype(wide) + 0.1).astype(dtype), strict=True)


def test_bias_and_activation_share_one_rounding(xp):
    # The first sum overflows float16, and the SiLU of -inf would be NaN.
    Z = np.array([-60000, 60000], "float16")
    assert activated(xp, Z, "silu", b=Z[:1]).tolist() == [0, 0]


def test_bfloat16_storage_rounds_as_ml_dtypes_does(xp):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    W = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    with np.errstate(all="ignore"):
        W = W[np.isfinite(W.astype("bfloat16")).all(axis=1)]  # `freeze` refuses the rest
    kept = xp.to_numpy(Linear(xp.asarray(W)).freeze("bfloat16").thaw().weight)
    np.testing.assert_array_equal(kept.astype("float32"), W.astype("bfloat16").astype("float32"))


@pytest.mark.parametrize("n", [1, INT8_GROUP - 1, INT8_GROUP, INT8_GROUP + 1, 10 * INT8_GROUP + 5])
def test_int8_expansion_finds_each_scale(xp, n):
    # Each group holds its extreme, and its scale is a power of two, so that nothing is rounded.
    rng = np.random.default_rng(0)
    values = rng.integers(-127, 128, (5, n))
    values[:, ::INT8_GROUP] = 127
    scales = 2.0 ** rng.integers(-8, 8, (5, -(-n // INT8_GROUP)))
    W = (values * scales.repeat(INT8_GROUP, axis=1)[:, :n]).astype("float32")
    kept = Linear(xp.asarray(W)).freeze("int8").thaw().weight
    np.testing.assert_array_equal(xp.to_numpy(kept), W, strict=True)
