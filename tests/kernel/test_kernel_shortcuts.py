"""A repeated call runs no Python beyond the public function, and is never another call's."""

import sys

import ml_dtypes
import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear, attention, linear
from xplinear._kernel import native

X, W, b = random((4, 300)), random((200, 300)), random(200)


def python_frames(function, *arguments, **options):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*arguments, **options)
    finally:
        sys.setprofile(None)
    return names


def test_a_repeated_call_runs_one_python_function():
    frozen = Linear(W, b).freeze("int8")
    activation = "".join(["re", "lu"])  # equal to the literal, but another object
    linear(X, W, b, activation="relu"), frozen(X)
    assert python_frames(linear, X.copy(), W.copy(), b, activation=activation) == ["linear"]
    assert python_frames(frozen, X.copy()) == ["__call__"]


def test_a_new_number_of_rows_runs_no_more():
    layer, many = Linear(W, b), random((5, 9, 300))
    frozen = layer.freeze("int8")
    layer(many[:2]), frozen(many[:2]), linear(many[:2], W, many[:2, :, :200])
    for inputs in (many, many[:1, :1], many[:3, :4]):
        assert python_frames(layer, inputs) == ["__call__", "linear"]
        assert python_frames(frozen, inputs) == ["__call__"]
    assert python_frames(linear, many, W, many[..., :200]) == ["linear"]


@pytest.mark.parametrize("extra", [{}, {"window": (7, 0)}, {"sinks": random(6)}])
def test_a_decoder_s_steps_run_one_python_function(extra):
    Q, K, keep = random((6, 1, 8)), random((2, 40, 8)), np.ones(40, bool)
    options = {"causal": "lower_right", "grouped": True, "scale": 0.5, **extra}
    attention(Q, K[:, :5], K[:, :5], mask=keep[:5], **options)
    for keys in (6, 40, 2):
        cached = K[:, :keys]
        frames = python_frames(attention, Q, cached, cached, mask=keep[:keys], **options)
        assert frames == ["attention"]


def fingerprint(X, W, *options):
    return native.fingerprint(0, 2, 0, False, X, W, *options)


def test_fingerprints_tell_apart_what_plans_depend_on():
    dtypes = ["f4", ">f4", "f8", "f2", "i4", "u2", "?", ml_dtypes.bfloat16]
    arrays = [np.zeros((2, 3), dtype) for dtype in dtypes]
    arrays += [np.zeros(shape, "f4") for shape in [(), (1,), (2,), (3, 2), (2, 3, 1), (0, 3)]]
    operands = [*arrays, None, 1.5, 1]
    options = [None, "relu", "out_in", False, True, 0, 1, 2**40, 1.0, -0.0, 0.0, (1, 0), (0, None)]
    calls = [(first, second, None, None) for first in operands for second in operands]
    calls += [(X, W, first, second) for first in options for second in options]
    prints = {fingerprint(*call) for call in calls}
    assert None not in prints
    assert len(prints) == len(calls)


@pytest.mark.parametrize(
    "operand",
    [[1.0], 2**64, np.float32(1), np.ma.ones(2), np.ones((1,) * 9), np.ones(2).view(np.recarray)],
)
def test_other_arguments_have_no_fingerprint(operand):
    assert fingerprint(X, operand) is None
    assert fingerprint(X, W, operand) is None


def test_layers_that_differ_in_one_respect_do_not_share_a_shortcut(xp):
    half = W.astype("float16")
    layers = [(W, b, None), (W, None, None), (W, b, "tanh"), (half, b, None), (W[:7], b[:7], None)]
    layers += [(W, b.astype("float64"), None), (W.astype("float64"), b, None)]
    layers = [
        layer for layer in layers if all(a is None or a.dtype in xp.dtypes for a in layer[:2])
    ]
    for _ in range(2):
        for weight, bias, activation in layers:
            frozen = Linear(xp.asarray(weight), xp.asarray(bias), activation=activation).freeze()
            dtype = np.result_type(X, weight, X if bias is None else bias)
            Y = frozen(xp.asarray(X))
            assert_linear(xp, Y, X, weight, bias, dtype=dtype, activation=activation)
