"""A warm cache overlooks no argument, and gives at new lengths what a cold one gives."""

import inspect
import itertools

import numpy as np
import pytest
from reference import random

import xplinear
from xplinear import Linear, attention, explain, linear
from xplinear._core.plans import PLANS

pytestmark = pytest.mark.only("numpy", "torch")

X, W, b = random((3, 96)), random((96, 96)), random(96)
Q, K = random((2, 3, 8)), random((2, 5, 8))
PRODUCT = {
    "X": (X, X[:2], X.astype("float64")),
    "W": (W, W[:7]),
    "b": (None, b, 0.5, 2),
    "activation": (None, "relu", "tanh"),
    "layout": ("out_in", "in_out"),
}
EINSUM = {"spec": ("bn,mn->bm", "bn,nm->bm"), **PRODUCT}
INDEXED = {
    **PRODUCT,
    "X": (X, X.astype("float64")),
    "W": (np.stack([W, -W]), np.stack([W, -W])[:, :7]),
    "index": (np.array([0, 1, 0]), np.array([1])),
    "b": (None, np.stack([b, -b])),
}
ATTENTION = {
    "Q": (Q, Q[:, :2]),
    "K": (K, K[:1]),
    "V": (K, K[..., :4]),
    "mask": (None, np.arange(5) != 1),
    "bias": (None, random(5)),
    "causal": ("lower_right", "upper_left", False, True),
    "scale": (None, 0.5, 2),
    "grouped": (False, 1),
    "window": (None, (1, 0), (2, 0), 2),
    "softcap": (None, 0.5, 2),
    "sinks": (None, random(2), random(())),
    "quantize_inputs": (False, 0),
}
# For each parameter the usual value, and then others that must each change the outcome.
VALUES = {"linear": PRODUCT, "einlinear": EINSUM, "indexed_linear": INDEXED, "attention": ATTENTION}
FUNCTIONS = [name for name in xplinear.__all__ if inspect.isfunction(getattr(xplinear, name))]


def outcome(xp, function, *operands, **options):
    def sent(value):
        return xp.asarray(value) if isinstance(value, np.ndarray) else value

    try:
        Y = function(*map(sent, operands), **{name: sent(each) for name, each in options.items()})
    except (TypeError, ValueError) as error:
        return repr(error)
    if function is explain:
        return str(Y)
    Y = xp.to_numpy(Y[0] if isinstance(Y, tuple) else Y)
    return Y.dtype, Y.shape, Y.tobytes()


def assert_warm_is_cold(xp, calls):
    """`calls` are (function, *operands, options). Returns their outcomes."""
    cold = []
    for *call, options in calls:
        PLANS.clear()
        cold.append(outcome(xp, *call, **options))
    for order in (1, -1):
        PLANS.clear()
        for (*call, options), expected in 2 * list(zip(calls, cold, strict=True))[::order]:
            assert outcome(xp, *call, **options) == expected
    return cold


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_parameter_of_every_function_counts_on_a_warm_cache(xp, name):
    function, values = getattr(xplinear, name), VALUES.get(name.removesuffix("_vjp"), PRODUCT)
    # A new parameter fails here until it has its values above.
    usual = {each: values[each][0] for each in inspect.signature(function).parameters}
    for parameter in usual:
        calls = [(function, usual | {parameter: value}) for value in values[parameter]]
        first, *others = assert_warm_is_cold(xp, calls)
        assert first not in others, parameter


@pytest.mark.parametrize("is_frozen", [False, True])
def test_every_parameter_of_a_layer_counts_on_a_warm_cache(xp, is_frozen):
    values = PRODUCT | {"b": (None, b), "storage": ("int8", "int4"), "quantize_inputs": (0, 1)}
    names = [*inspect.signature(Linear).parameters, "X"]
    names += [*inspect.signature(Linear.freeze).parameters][1:] * is_frozen

    def call(X, storage=None, quantize_inputs=False, **arguments):
        layer = Linear(**arguments)
        return (
            layer.freeze(storage, quantize_inputs=bool(quantize_inputs)) if is_frozen else layer
        )(X)

    usual = {name: values[name][0] for name in names}
    for name in names:
        assert_warm_is_cold(xp, [(call, usual | {name: value}) for value in values[name]])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "int32"])
@pytest.mark.parametrize("w_shape", [(9, 20), (20,), (70, 70)])
def test_the_rows_of_earlier_calls_change_no_bits(xp, dtype, w_shape):
    """The numbers lie on both sides of those at which the route changes."""
    weights, inputs = random(w_shape, dtype), random((4100, w_shape[-1]), dtype)
    counts = [0, 1, 2, 22, 23, 32, 33, 204, 205, 4096, 4097]
    assert_warm_is_cold(xp, [(linear, inputs[:rows], weights, {}) for rows in counts])


def test_a_residual_must_fit_each_calls_own_rows(xp):
    leading = [(2, 3), (3, 2), (1, 3), (2, 1), (1, 1), (0, 3), (4, 5)]
    biases = [random((*shape, 96)) for shape in (*leading, (3,), (1,), (2,), (1, 2, 3))]
    pairs = itertools.product(leading, biases)
    calls = [(linear, random((*shape, 96)), W, bias, {}) for shape, bias in pairs]
    assert {type(each) for each in assert_warm_is_cold(xp, calls)} == {str, tuple}


@pytest.mark.parametrize("causal", [False, True, "lower_right", "upper_left"])
def test_a_window_and_sinks_follow_the_number_of_keys(xp, causal):
    keys, calls = random((2, 40, 8)), []
    for window, queries in itertools.product([(2, 0), (20, 1), (None, 1), (0, None)], (1, 3)):
        options = {"causal": causal, "window": window, "sinks": random(2)}
        calls += [(attention, Q[:, :queries], *[keys[:, :S]] * 2, options) for S in (2, 40, 3, 9)]
    assert_warm_is_cold(xp, calls)
