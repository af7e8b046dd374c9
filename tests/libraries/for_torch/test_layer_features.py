"""torch's framework features, through the layers, `einlinear` and `attention`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from reference import random
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from xplinear import Linear, attention, einlinear

# name: (the function, the same in torch alone, the shapes of X, W and b)
MAPS = {
    "Linear": (
        lambda X, W, b: Linear(W, b, activation="tanh", layout="in_out")(X),
        lambda X, W, b: torch.tanh(X @ W + b),
        [(3, 2, 4), (4, 5), (5,)],
    ),
    "heads": (
        lambda X, W, b: einlinear("bld,hkd->bhlk", X, W, b, activation="gelu"),
        lambda X, W, b: F.gelu(torch.einsum("bld,hkd->bhlk", X, W) + b[:, None]),
        [(3, 2, 4), (2, 5, 4), (2, 5)],
    ),
    "experts": (
        lambda X, W, b: einlinear("...en,emn->e...m", X, W, b),
        lambda X, W, b: torch.einsum("blen,emn->eblm", X, W) + b[:, None, None],
        [(3, 3, 2, 4), (2, 5, 4), (2, 5)],
    ),
    "merged heads": (
        lambda X, W, b: einlinear("bhk,hkd->db", X, W, b),
        lambda X, W, b: torch.einsum("bhk,hkd->db", X, W) + b[:, None],
        [(3, 2, 4), (2, 4, 5), (5,)],
    ),
}
STORAGES = [None, "float16", "bfloat16", "int8"]


@pytest.fixture(params=MAPS)
def case(request, xp):
    function, expected, shapes = MAPS[request.param]
    return function, expected, [xp.asarray(random(shape)) for shape in shapes]


class Module(torch.nn.Module):
    def __init__(self, function, *weights):
        super().__init__()
        self.function, self.weights = function, torch.nn.ParameterList(weights)

    def forward(self, X):
        return self.function(X, *self.weights)


def check_export(module, X, expected):
    batch = {"X": {0: torch.export.Dim("batch", max=1000)}}
    exported = torch.export.export(module, (X,), dynamic_shapes=batch).module()
    for rows in (X[:2], torch.cat([X, X, X[:2]])):
        assert_close(exported(rows), expected(rows))


# torch's own forward-mode rules load through its deprecated jit.script.
@pytest.mark.filterwarnings("ignore:.*torch.jit.script:DeprecationWarning")
def test_backward_double_backward_and_forward_mode(case):
    function, _, operands = case
    operands = [operand.double().requires_grad_() for operand in operands]
    assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@pytest.mark.parametrize("position", range(3))
def test_vmap_of_grad(case, position):
    *functions, operands = case
    operands[position] = torch.stack([operands[position], 2 * operands[position]])
    axes = tuple(0 if index == position else None for index in range(3))
    found, expected = (
        torch.func.vmap(torch.func.grad(lambda *a, f=f: f(*a).sin().sum(), (0, 1, 2)), axes)(
            *operands
        )
        for f in functions
    )
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.one_graph
def test_export_with_a_dynamic_batch(case):
    function, expected, (X, W, b) = case
    check_export(Module(function, W, b), X, lambda rows: expected(rows, W, b))


def test_symbolic_tracing(case):
    function, expected, (X, W, b) = case
    traced = make_fx(torch.func.functionalize(function), tracing_mode="symbolic")(X, W, b)
    assert_close(traced(X, W, b), expected(X, W, b))


def test_meta_tensors(case):
    function, expected, operands = case
    Y = function(*(operand.to("meta") for operand in operands))
    assert (Y.device.type, Y.shape) == ("meta", expected(*operands).shape)
    with pytest.raises(ValueError, match="meta"):
        function(operands[0], *(operand.to("meta") for operand in operands[1:]))


def test_autocast(case):
    function, expected, operands = case
    function(*operands)  # a plan made outside autocast serves inside too
    with torch.autocast(operands[0].device.type, torch.bfloat16):
        Y = function(*operands)
    assert Y.dtype == torch.bfloat16
    assert_close(Y.float(), expected(*operands), atol=0.06, rtol=0.02)


def test_subclasses_and_dispatch_modes_see_the_call(case):
    class Marked(torch.Tensor):
        pass

    function, expected, (X, W, b) = case
    assert type(function(X.as_subclass(Marked), W, b)) is Marked
    counts = []
    for counted in (function, expected):
        with FlopCounterMode(display=False) as counter:
            counted(X, W, b)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


_FIRST_CALLS = """
import sys, torch, xplinear
torch.manual_seed(0)
X, W, b = (torch.rand(shape, device=sys.argv[1]) - 0.5 for shape in [(3, 2, 4), (2, 5, 4), (2, 5)])

def check(function):
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    for rows in (X, torch.cat([X, X])):
        rows = rows.clone().requires_grad_()
        results = [compiled(rows), function(rows)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(Y.sum(), rows) for Y in results))

def model(X):
    heads = xplinear.einlinear("bld,hkd->bhlk", X, W, b, activation="gelu")
    scores = xplinear.einlinear("bhld,bhsd->bhls", heads, heads)
    return xplinear.attention(heads, heads, heads, bias=scores, causal=True)

check(model)
layer = xplinear.Linear(W[0], b[0], activation="relu")
frozen = layer.freeze("int8")
check(lambda X: layer(X) + frozen(X))
"""


@pytest.mark.one_graph
def test_compile_as_the_first_call_of_a_process(xp):
    device = xp.asarray([0.0]).device.type
    subprocess.run([sys.executable, "-c", _FIRST_CALLS, device], check=True)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_parameters_keep_training_after_updates_through_the_layer(xp, layout):
    W, b = (torch.nn.Parameter(xp.asarray(random(shape))) for shape in [(3, 3), (1, 3)])
    layer, X = Linear(W, b, layout=layout), xp.asarray(random((2, 3)))
    for _ in range(2):
        W.grad = b.grad = None
        layer(X).sum().backward()
        assert_close(W.grad.sum(), 3 * X.sum())
        assert_close(b.grad, torch.full_like(b, 2))
        with torch.no_grad():
            layer.weight -= 1
            layer.bias -= 1
    assert_close(W.detach(), xp.asarray(random((3, 3))) - 2)
    assert not any(tensor.requires_grad for tensor in layer.state_dict().values())


def test_state_dicts_pass_to_and_from_torchs_layers(xp):
    X = xp.asarray(random((2, 3)))
    module, layer = torch.nn.Linear(3, 5, device=X.device), Linear.init(3, 5, like=X, rng=0)
    over_module = Linear.from_state_dict(module.state_dict())
    module.load_state_dict(layer.state_dict())
    assert_close(module(X), layer(X))
    assert_close(over_module(X), layer(X))


def test_init_on_meta():
    layer = Linear.init(3, 5, like=torch.empty(0, device="meta"))
    assert layer.freeze()(torch.empty(2, 3, device="meta")).shape == (2, 5)


@pytest.mark.parametrize("storage", STORAGES)
def test_gradients_flow_to_x_and_not_to_frozen_weights(xp, storage):
    W, b = (torch.nn.Parameter(xp.asarray(random(shape))) for shape in [(70, 45), (70,)])
    with torch.inference_mode():
        frozen = Linear(W, b, activation="tanh").freeze(storage)
    X, thawed = xp.asarray(random((3, 45))), frozen.thaw()
    assert not frozen(X).requires_grad
    X.requires_grad_()
    frozen(X).sum().backward()
    assert (W.grad, b.grad) == (None, None)
    assert_close(X.grad, torch.autograd.grad(thawed(X).sum(), X)[0])


@pytest.mark.one_graph
def test_a_frozen_layer_under_transforms_autocast_and_export(xp):
    X = xp.asarray(random((3, 45)))
    frozen = Linear.init(45, 70, like=X, rng=0).freeze("bfloat16")
    expected = frozen(X)
    assert_close(torch.func.vmap(frozen)(X), expected)
    assert_close(torch.func.jacrev(frozen)(X[0]), frozen.thaw().weight)
    with torch.autocast(X.device.type, torch.bfloat16):
        assert_close(frozen(X), expected.bfloat16(), atol=0.02, rtol=0.02)
    check_export(Module(frozen), X, frozen)
    assert_close(frozen(X), expected)


@pytest.mark.one_graph
def test_attention_exports_and_takes_meta_and_autocast(xp):
    def attend(X):
        return attention(X, X[:, :2], X[:, :2], mask=X[:, :1, None, :, 0] > 0, grouped=True)

    X = xp.asarray(random((3, 4, 5, 8)))
    check_export(Module(attend), X, attend)
    assert attend(X.to("meta")).shape == X.shape
    with torch.autocast(X.device.type, torch.bfloat16):
        assert attend(X).dtype == torch.bfloat16
