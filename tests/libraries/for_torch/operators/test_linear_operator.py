"""`linear` on the kernel under autograd, autocast, the profiler and torch.compile."""

import functools

import pytest
import torch
import torch.nn.functional as F
from operator_calls import CLOSE, compiled, gradients, needs_operators, profiled, tensors
from reference import ACTIVATIONS
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from xplinear import explain, linear
from xplinear._backends.torch import heuristics
from xplinear._backends.torch.operators import linear as operator
from xplinear._core import thresholds
from xplinear._core.plans import PLANS

pytestmark = needs_operators
LARGE = (8, 1024), (1024, 1024), (1024,)


@pytest.fixture
def at_every_size(monkeypatch):
    monkeypatch.setattr(heuristics, "too_small", lambda call: ())
    monkeypatch.setattr(heuristics, "least_repaying_rows", lambda n, m: 0)
    for rule in ("repays", "wins_input_gradient", "wins_weight_gradient"):
        monkeypatch.setattr(heuristics, rule, lambda *_: True)
    monkeypatch.setattr(thresholds, "LEAST_ACTIVATION_ELEMENTS", 0)
    PLANS.clear()
    yield
    PLANS.clear()


def in_torch(X, W, b, **options):
    with _Watching():
        return linear(X, W, b, **options)


class _Watching(torch.overrides.BaseTorchFunctionMode):
    """An unknown mode, under which calls go to F.linear."""


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_every_derivative_of_every_activation(activation):
    operands = tensors((2, 2, 3), (4, 3), (4,), dtype=torch.float64, requires_grad=True)
    function = functools.partial(linear, activation=activation)
    assert explain(*operands, activation=activation).route == "kernel"
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, operands, **checks)


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize(
    ("leading", "b_shape"),
    [((), (7,)), ((3,), None), ((2, 3), (2, 1, 7)), ((3,), (1, 7)), ((3,), ()), ((0,), (7,))],
)
def test_forms_and_wanted_gradients(leading, b_shape, is_turned, layout):
    X, W, b = tensors((*leading, 5), (7, 5), b_shape or ())
    W = W if layout == "out_in" else W.t()
    W = W.t().contiguous().t() if is_turned else W.contiguous()
    operands = X, W, None if b_shape is None else b
    for wanted in ((0,), (1,), (0, 1, 2)):
        for position, tensor in enumerate((X, W, b)):
            tensor.requires_grad_(position in wanted)
        found, expected = (
            gradients(functools.partial(f, layout=layout), *operands) for f in (linear, in_torch)
        )
        assert_close(found, expected, **CLOSE)
    assert found[2].stride() == W.stride()


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    operands = tensors((9, 20), (7, 20), (7,), dtype=dtype, requires_grad=True)
    found, expected = (
        gradients(functools.partial(f, activation="gelu"), *operands) for f in (linear, in_torch)
    )
    assert_close(found, expected, atol=0.03, rtol=0.02)


@pytest.mark.usefixtures("at_every_size")
def test_it_saves_what_torch_does_and_may_be_changed_in_place():
    X, W = tensors((3, 5), (7, 5))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        Y = linear(X.requires_grad_(), W)
    assert [each.shape for each in saved] == [W.shape]
    Y.mul_(2).sum().backward()
    assert_close(X.grad, 2 * W.sum(0).expand(3, -1))
    Y = linear(X, W)
    W += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        Y.sum().backward()


@pytest.mark.usefixtures("at_every_size")
def test_checkpointing_and_states_that_begin_after_the_call():
    operands = tensors((3, 5), (7, 5), (7,), requires_grad=True)
    function = functools.partial(linear, activation="gelu")
    Y, *expected = gradients(lambda *each: F.gelu(F.linear(*each)), *operands)
    again = functools.partial(checkpoint, function, use_reentrant=False)
    assert_close(gradients(again, *operands), (Y, *expected))
    Y, (dY,) = function(*operands), tensors(Y.shape)
    with FlopCounterMode(display=False) as counter:
        assert_close(torch.autograd.grad(Y, operands, dY, retain_graph=True), expected)
    assert counter.get_flop_counts()["Global"] == {torch.ops.aten.mm: 4 * 3 * 5 * 7}
    with forward_ad.dual_level():
        duals = torch.autograd.grad(Y, operands, forward_ad.make_dual(dY, dY))
        assert_close([forward_ad.unpack_dual(each).tangent for each in duals], expected)


@pytest.mark.usefixtures("at_every_size")
@pytest.mark.parametrize("rows", [2, 40])
def test_autocast_casts_as_for_torch(rows):
    operands = tensors((rows, 20), (7, 20), (7,), requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        assert (explain(*operands).route == "kernel") == (rows == 40)
        found, expected = (gradients(f, *operands) for f in (linear, F.linear))
    assert_close(found, expected, atol=2e-3, rtol=2e-3)


def test_large_products_take_the_kernel_each_way_and_small_ones_do_not():
    operands = tensors(*LARGE, requires_grad=True)
    with profiled() as names:
        found = gradients(linear, *operands)
    assert names.count("xplinear::linear") >= 3
    assert not {"aten::mm", "aten::addmm"} & set(names)
    assert_close(found, gradients(F.linear, *operands), atol=1e-3, rtol=1e-4)
    assert explain(*tensors((4, 64), (64, 64), requires_grad=True)).route == "F.linear"


def test_the_profiler_shows_forms_that_the_operator_lacks():
    X, W, _ = tensors(*LARGE)
    linear(X, W, 0.5)
    with profiled() as names:
        linear(X, W, 0.5)
    assert "xplinear::linear" in names


@pytest.mark.one_graph
def test_one_compiled_graph_serves_every_length_forward_and_backward():
    _, W, b = map(torch.nn.Parameter, tensors(*LARGE))
    function, graphs = compiled(lambda X: linear(X, W, b, activation="tanh"), dynamic=True)
    for drawn in tensors((2, 1024), (70, 1024)):
        X = drawn.div(32).requires_grad_()
        found = gradients(lambda X, *_: function(X), X, W, b)
        assert_close(found, gradients(lambda *each: F.linear(*each).tanh(), X, W, b), **CLOSE)
    assert len(graphs) == 1
    assert "xplinear.linear" in graphs[0]


@pytest.mark.one_graph
def test_what_compile_leaves_to_torch():
    X, W, b = tensors(*LARGE)

    def function(X):
        small = linear(X[:, :8], W[:8, :8])
        return small, torch.func.jvp(lambda X: linear(X, W, b), (X,), (X,))

    traced, graphs = compiled(function)
    assert_close(traced(X), function(X), atol=1e-3, rtol=1e-4)
    assert "xplinear" not in graphs[0]


@pytest.mark.one_graph
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_no_operator(strict):
    class Layer(torch.nn.Module):
        def forward(self, *operands):
            return linear(*operands)

    program = torch.export.export(Layer(), tuple(tensors(*LARGE)), strict=strict)
    assert "xplinear" not in program.graph_module.code


def test_the_operators_rules():
    LINEAR = operator.LINEAR
    X, W, b = tensors((2, 3, 5), (5, 4), (4,), requires_grad=True)
    torch.library.opcheck(LINEAR, (X, W, b, "gelu", "in_out"))

    def function(X, W, b):
        return LINEAR(X, W, b, "tanh", "in_out")

    expected = gradients(lambda X, W, b: (X @ W + b).tanh(), X, W, b)
    assert_close(gradients(function, X, W, b), expected)
    assert_close(torch.vmap(function, (1, None, None), 1)(X, W, b), expected[0])
    assert_close(torch.vmap(function, (0, 0, None))(X, W.expand(2, -1, -1), b), expected[0])
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert function(X, W, b).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 6 * 5 * 4
    with pytest.raises(ValueError, match="cannot multiply"):
        function(X, W.t(), b)
    with pytest.raises(TypeError, match="one dtype"):
        function(X, W.double(), b)
