"""Tracers follow the batch and sequence lengths. The slow ones' full tests are in `tracers`."""

import io

import pytest
import torch
from torch.testing import assert_close
from torch_tracers import (
    NAMES,
    Module,
    case_named,
    check,
    check_compile,
    check_export,
    tensors,
)
from traced_calls import Case

from xplinear import Linear, attention, einlinear, linear, linear_vjp

pytestmark = [
    pytest.mark.only("torch"),
    pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)"),
]
each_case = pytest.mark.parametrize("case", [case_named(name) for name in NAMES], ids=NAMES)


@pytest.mark.one_graph
def test_compile_follows_the_length_of_causal_attention():
    check_compile(Case(lambda Q: (attention(Q, Q, Q, causal=True),), "B2L4"), dynamic=None)


@pytest.mark.one_graph
def test_one_compiled_pullback_serves_every_number_of_rows():
    check_compile(Case(lambda X, W, dY: linear_vjp(X, W)[1](dY)[:2], "BL4 34 BL3"), dynamic=True)


@pytest.mark.one_graph
def test_export_follows_a_key_value_cache():
    def attend(Q, K):
        return (attention(Q, K, K, causal="lower_right", grouped=True),)

    check_export(Case(attend, "B4L3 B2S3"), strict=False)


@each_case
@pytest.mark.parametrize("example", [(1, 1, 1), (4, 4, 4)], ids=str)
def test_jit_trace(case, example):
    case.function(*tensors(case, example))  # a cached plan must not serve the trace
    file = io.BytesIO()
    torch.jit.save(
        torch.jit.trace(Module(case.function), tensors(case, example), check_trace=False), file
    )
    with torch.jit.optimized_execution(False):
        check(case, torch.jit.load(io.BytesIO(file.getvalue())))


def _leaf(X, W):
    return linear(X, W)


torch.fx.wrap("_leaf")


def test_symbolic_trace_is_refused_by_name_and_its_mend_works():
    W = torch.randn(3, 4)
    for function in (
        lambda X: linear(X, W),
        lambda X: linear(W, X),
        lambda X: einlinear("bd,kd->bk", X, W),
        lambda X: attention(W, W, W, mask=X),
        lambda X: Linear(W).vjp(X),
        lambda X: Linear(W).freeze()(X) + 1,
    ):
        with pytest.raises(TypeError, match=r"torch\.fx\.symbolic_trace.*torch\.fx\.wrap"):
            torch.fx.symbolic_trace(function)
    assert_close(torch.fx.symbolic_trace(lambda X: _leaf(X, X) + 1)(W), W @ W.T + 1)
