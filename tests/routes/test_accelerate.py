"""Where the build configuration names Apple's Accelerate. The configuration here is faked."""

import sys

import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear, _kernel, explain, linear
from xplinear._backends import accelerate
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
