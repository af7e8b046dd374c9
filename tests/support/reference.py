"""What `linear` should return, in float64, and how far a result may be from it."""

import math

import ml_dtypes
import numpy as np

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
ACTIVATIONS += ("relu2", "quick_gelu", "leaky_relu", "softplus")
HALVES = ("float16", "bfloat16")
# Over fewer values than this, an error norm is luck: the terms of a sum may happen to cancel.
_FEWEST_FOR_A_NORM = 64

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def random(shape, dtype="float32", seed=0):
    """Standard normal values, or small integers; the same for the same shape and seed."""
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    rng, dtype = np.random.default_rng([seed, len(shape), *shape]), np.dtype(dtype)
    if dtype.kind in "biu":
        values = rng.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape)
    else:
        values = rng.standard_normal(shape)
        if dtype.kind == "c":
            values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def widen(values):
    values = np.asarray(values)
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def rounding(dtype):
    """The largest relative error of one rounding to `dtype`; 0 for integers."""
    dtype = np.dtype(dtype)
    return 0.0 if dtype.kind in "biu" else float(ml_dtypes.finfo(dtype).eps) / 2


def activate(Z, activation):
    Z = widen(Z)
    formulas = {
        None: lambda: Z,
        "relu": lambda: np.maximum(Z, 0),
        "gelu": lambda: Z / 2 * _erfc(-Z / math.sqrt(2)),
        "gelu_tanh": lambda: Z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (Z + 0.044715 * Z**3))),
        "silu": lambda: Z / (1 + np.exp(-Z)),
        "sigmoid": lambda: 1 / (1 + np.exp(-Z)),
        "tanh": lambda: np.tanh(Z),
        "relu2": lambda: np.maximum(Z, 0) ** 2,
        "quick_gelu": lambda: Z / (1 + np.exp(-1.702 * Z)),
        "leaky_relu": lambda: np.maximum(Z, 0.01 * Z),
        "softplus": lambda: np.logaddexp(Z, 0),
    }
    with np.errstate(all="ignore"):
        return np.asarray(formulas[activation]())


def linear(X, W, b=None, *, activation=None, layout="out_in"):
    """``activation(X Wᵀ + b)`` in float64 or complex128, for NumPy operands that fit."""
    X, W = widen(X), widen(W)
    with np.errstate(all="ignore"):
        Z = np.asarray(X @ (W.T if layout == "out_in" else W))
        if b is not None:
            Z = (Z + widen(b)).reshape(Z.shape)
    return activate(Z, activation)


def error_bound(X, W, b=None, *, dtype, activation=None, layout="out_in", own=None):
    """The largest error norm that a result of `dtype` may have.

    That is 4 times the error of `own`, the backend's own ``X Wᵀ`` (NumPy's by default), or 4
    roundings if that is more; an activation adds 4 roundings of max(1, |z|).
    """
    if not rounding(dtype):
        return 0.0
    Z = linear(X, W, b, layout=layout)
    if own is None:
        work = "float32" if np.dtype(dtype).name in HALVES else dtype
        weights = np.asarray(W).astype(work)
        own = np.asarray(X).astype(work) @ (weights.T if layout == "out_in" else weights)
    own_error = _norm(widen(own) - linear(X, W, layout=layout))
    size = _norm(Z)
    is_double = rounding(dtype) == rounding("float64")
    if Z.size < _FEWEST_FOR_A_NORM or is_double:
        terms = [None if operand is None else np.abs(widen(operand)) for operand in (X, W, b)]
        size = _norm(linear(*terms, layout=layout))
    if is_double:
        # A float64 reference cannot measure a float64 product's error, so take a plain sum's.
        own_error = rounding(dtype) * size * math.sqrt(np.shape(X)[-1]) / 8
    bound = 4 * max(own_error, rounding(dtype) * size)
    if activation is None:
        return bound
    if activation == "relu2":  # its slope is 2z, and its value z²
        steepest = 2 * np.abs(Z[np.isfinite(Z)]).max(initial=0)
        return steepest * bound + 4 * rounding(dtype) * _norm(np.maximum(1, Z * Z))
    steepest = 1.13  # GELU's slope
    return steepest * bound + 4 * rounding(dtype) * _norm(np.maximum(1, np.abs(Z)))


def assert_close(xp, result, expected, dtype, *, bound=None, roundings=4):
    """`result` is an array of `xp` with `expected`'s shape and values, and `dtype`.

    The error norm may be `bound`, or else `roundings` roundings of `expected`. Infinities and
    NaN must be equal. Returns `result` as a NumPy array.
    """
    values, expected = xp.to_numpy(result), np.asarray(expected)
    assert values.dtype == np.dtype(dtype), f"dtype {values.dtype}, expected {dtype}"
    assert values.shape == expected.shape, f"shape {values.shape}, expected {expected.shape}"
    if not rounding(dtype):
        np.testing.assert_array_equal(values, expected)
        return values
    found, expected = widen(values), widen(expected)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    if bound is None:
        bound = roundings * rounding(dtype) * _norm(expected)
    error = np.linalg.norm(found[finite] - expected[finite])
    assert error <= bound, f"the error norm, {error:.3g}, is over {bound:.3g}"
    return values


def assert_linear(xp, result, X, W, b=None, *, dtype=None, activation=None, layout="out_in"):
    """`result` is `linear` of these NumPy operands, in `dtype` (X's by default)."""
    dtype = np.asarray(X).dtype if dtype is None else dtype
    options = {"activation": activation, "layout": layout}
    with np.errstate(all="ignore"):
        bound = error_bound(X, W, b, dtype=dtype, **options)
    return assert_close(xp, result, linear(X, W, b, **options), dtype, bound=bound)


def _norm(values):
    values = np.asarray(values)
    return float(np.linalg.norm(values[np.isfinite(values)]))
