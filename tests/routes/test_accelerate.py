"""Where the build configuration names Apple's Accelerate. The configuration here is faked."""

import sys

import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear, _kernel, explain, indexed_linear, linear
from xplinear._backends import accelerate, grouped
from xplinear._core.settings import PORTABLE
from xplinear._plan import cache

pytestmark = [
    pytest.mark.only("numpy", "torch"),
    pytest.mark.skipif(_kernel.ISA is None or PORTABLE, reason="needs the kernel"),
]


@pytest.fixture(params=["accelerate", "openblas"])
def blas(request, monkeypatch):
    built = {"Build Dependencies": {"blas": {"name": request.param}}}
    monkeypatch.setattr(np, "show_config", lambda mode: built)
    if torch := sys.modules.get("torch"):
        monkeypatch.setattr(torch.__config__, "show", lambda: f"BLAS_INFO={request.param}, ")
        monkeypatch.setattr(torch.version, "cuda", None)
    accelerate.is_used_by.cache_clear()
    cache.PLANS.clear()
    yield request.param
    accelerate.is_used_by.cache_clear()
    cache.PLANS.clear()


def test_only_float32_products_of_many_rows_stay_with_it(xp, blas):
    X, W, b = random((64, 512)), random((512, 512)), random(512)
    sent = [xp.asarray(operand) for operand in (X, W, b)]
    plan = explain(*sent, activation="gelu")
    assert (plan.route == "kernel") == (blas != "accelerate")
    assert ("Accelerate" in str(plan)) == (blas == "accelerate")
    assert_linear(xp, linear(*sent, activation="gelu"), X, W, b, activation="gelu")
    assert explain(sent[0][:2], sent[1]).route == "kernel"
    assert explain(sent[0], xp.asarray(W, "float16")).route == "kernel"
    assert Linear(sent[1]).freeze().explain(sent[0]).route == "kernel"


def test_so_do_experts_with_many_rows_each(xp, blas, monkeypatch):
    sorted_on_host, sort = [], grouped._sorted
    monkeypatch.setattr(grouped, "_sorted", lambda *given: sorted_on_host.append(1) or sort(*given))
    W = random((4, 8, 16))
    for rows, is_left in ((63, False), (64, blas == "accelerate")):
        X, index = random((rows, 16)), np.arange(rows) % 4
        Y = indexed_linear(xp.asarray(X), xp.asarray(W), xp.asarray(index))
        assert bool(sorted_on_host) == is_left
        assert_linear(xp, Y[::4], X[::4], W[0], None)
