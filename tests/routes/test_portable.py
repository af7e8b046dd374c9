"""The definitions serve on request, and wherever the faster routes decline."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import reference
from reference import assert_close, assert_linear, random

from xplinear import Linear, attention, attention_vjp, linear, linear_vjp
from xplinear._core.calls import AttentionGradientCall, AttentionOperands
from xplinear._core.weights import Format, Part
from xplinear._dispatch import route
from xplinear._plan.attention.plan import AttentionOptions, plan_attention
from xplinear._standard.activations import ACTIVATIONS, Definition
from xplinear._standard.formats import FORMATS

X, W, b = random((40, 256)), random((200, 256)) / 16, random(200)


def python(*arguments, setting):
    environment = {**os.environ, "XPLINEAR_PORTABLE": setting}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.only("numpy", "torch", "cupy", "dask")
def test_the_setting_leaves_only_the_definitions(xp):
    finished = python(
        Path(__file__).parents[1] / "support/portable_program.py", xp.name, setting="1"
    )
    assert finished.returncode == 0, finished.stderr


def test_a_bad_setting_is_refused():
    finished = python("-c", "import xplinear", setting="yes")
    assert "ValueError: XPLINEAR_PORTABLE is 'yes'. Valid values: 1" in finished.stderr


def test_an_attention_keyword_that_no_route_knows(xp):
    values = random((2, 5, 4))
    Q = xp.asarray(values)
    options = AttentionOptions(**dict.fromkeys(AttentionOptions._fields))
    options = options._replace(causal=True, grouped=False, quantize_inputs=False)
    plan, operands = plan_attention(AttentionOperands(Q, Q, Q), options)
    call = plan.call._replace(keywords=(*plan.call.keywords, "novel"))
    forward = route(plan.backend, call)
    backward = route(plan.backend, AttentionGradientCall(call, ("V",)))
    assert forward.name == backward.name == "portable"
    wide = [reference.widen(values)] * 3
    assert_close(xp, forward.run(operands), attention(*wide, causal=True), "float32", roundings=8)
    dV = attention_vjp(*wide, causal=True)[1](wide[0])[2]
    assert_close(xp, backward.run(operands, Q)["V"], dV, "float32", roundings=8)


def test_an_activation_that_only_the_definitions_have(xp, monkeypatch):
    sine = Definition(lambda xp, z: xp.sin(z), lambda xp, z, dy: dy * xp.cos(z))
    monkeypatch.setitem(ACTIVATIONS, "sine", sine)
    sent, Z = [xp.asarray(operand) for operand in (X, W, b)], reference.linear(X, W, b)
    frozen = Linear(*sent[1:], activation="sine").freeze()
    Y, pullback = linear_vjp(*sent, activation="sine")
    for result in (linear(*sent, activation="sine"), frozen(sent[0]), Y):
        assert_close(xp, result, np.sin(Z), "float32", roundings=32)
    db = pullback(xp.asarray(np.ones(Z.shape, "float32")), wrt=("b",))[2]
    assert_close(xp, db, np.cos(Z).sum(axis=0), "float32", roundings=32)


def test_a_weight_format_that_only_python_has(xp, monkeypatch):
    negated = Format(
        name="negated",
        kernel_name="negated",
        parts=lambda library, device, dtype, n: {"values": Part("float32", n)},
        encode=lambda library, W: {"values": -W},
        decode=lambda library, n, values: -values,
    )
    monkeypatch.setitem(FORMATS, "negated", negated)
    frozen = Linear(xp.asarray(W), xp.asarray(b), activation="relu").freeze("negated")
    assert_linear(xp, frozen(xp.asarray(X)), X, W, b, activation="relu")
    np.testing.assert_array_equal(xp.to_numpy(frozen.thaw().weight), W)
