"""A frozen layer stays on the kernel, whatever state torch is in."""

import contextlib
import pickle

import pytest
import torch
import torch.nn.functional as F
from operator_calls import CLOSE, compiled, gradients, needs_operators, profiled, tensors
from reference import random
from storages import EVERY, layer_of
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from xplinear import FrozenLinear, linear
from xplinear._backends.torch.operators.frozen import BACKWARD, FROZEN, ROWS
from xplinear._backends.torch.weights import PackedTensors
from xplinear._plan.frozen.plan import FrozenState
from xplinear.torch import freeze

pytestmark = needs_operators
STATES = {
    "autocast": lambda: torch.autocast("cpu"),
    "autocast to float16": lambda: torch.autocast("cpu", torch.float16),
    "a default device": lambda: torch.device("cpu"),
    "another default device": lambda: torch.device("meta"),
    "an empty mode": BaseTorchFunctionMode,
    "inference": torch.inference_mode,
    "the profiler": profiled,
}


def layer(storage="int8", **options):
    return layer_of(torch.asarray, storage, b=random(19), **options)


@pytest.fixture
def no_expanding(monkeypatch):
    monkeypatch.delattr(PackedTensors, "_unpack")
    monkeypatch.delattr("xplinear._backends.torch.operators.frozen._expanding_backward")
    monkeypatch.setattr(PackedTensors, "parts", None)


@pytest.mark.usefixtures("no_expanding")
@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("rounds", [False, True])
def test_each_state_gives_the_bits_of_a_plain_call(state, rounds):
    frozen, (X,) = layer(activation="silu", quantize_inputs=rounds), tensors((2, 3, 256))
    indices, (dY,) = torch.tensor([[3], [18]]), tensors((2, 3, 19))
    Y, rows, dX = frozen(X), frozen.rows(indices), frozen.vjp(X)[1](dY)[0]
    with STATES[state]():
        record = frozen.explain(X)
        found = frozen(X), frozen.rows(indices), frozen.vjp(X)[1](dY)[0]
    assert record.route == "kernel"
    assert (record.dtype != torch.float32) == ("autocast" in state)
    assert_close(found[:2], (Y.to(record.dtype), rows), atol=0, rtol=0)
    assert (found[2] - dX).norm() <= 4 * torch.finfo(record.dtype).eps * dX.norm()


@pytest.mark.usefixtures("no_expanding")
@pytest.mark.parametrize("storage", EVERY)
def test_every_storage_with_a_gradient_under_a_default_device(storage):
    frozen, (X,) = layer(storage), tensors((3, 256), requires_grad=True)
    with torch.device("cpu"):
        found = gradients(frozen, X)
    assert_close(found, gradients(frozen.thaw(), X), **CLOSE)


@pytest.mark.usefixtures("no_expanding")
@pytest.mark.parametrize("dtype", [torch.int32, torch.bfloat16, torch.float64])
def test_other_dtypes_of_x(dtype):
    frozen, X = layer(activation="gelu"), (3 * tensors((2, 256))[0]).to(dtype)
    with torch.device("cpu"):
        assert frozen.explain(X).route == "kernel"
        Y = frozen(X)
    assert_close(Y, frozen(X), atol=0, rtol=0)
    if dtype.is_floating_point:
        X.requires_grad_()
        assert_close(gradients(frozen, X), gradients(frozen.thaw(), X), atol=1e-3, rtol=0.01)


def test_the_profiler_shows_the_operators():
    frozen, (X,) = layer(), tensors((3, 256))
    frozen(X)
    with profiled() as names:
        frozen(X), frozen.rows([1]), gradients(frozen, X.clone().requires_grad_())
    own = [name.removeprefix("xplinear::") for name in names if name.startswith("xplinear::")]
    assert set(own) == {"frozen_linear", "frozen_rows", "frozen_linear_backward"}


@pytest.mark.usefixtures("no_expanding")
@pytest.mark.skipif(torch.__version__ < "2.8", reason="there a nested vmap expands the weights")
def test_vmap_and_per_sample_gradients():
    frozen, (X,) = layer(activation="tanh"), tensors((2, 256, 3), requires_grad=True)

    def mapped(function):
        return torch.vmap(torch.vmap(lambda x: function(x) + function(X[0, :, 0]), 1))

    assert_close(gradients(mapped(frozen), X), gradients(mapped(frozen.thaw()), X), **CLOSE)
    found, expected = (
        torch.vmap(torch.func.grad(lambda x, f=f: f(x).sum()))(X[..., 0] / 16)
        for f in (frozen, frozen.thaw())
    )
    assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    frozen, (X,) = layer(activation="gelu"), tensors((3, 256), requires_grad=True)
    checkpoint(frozen, X, use_reentrant=reentrant).sum().backward()
    assert_close(X.grad, torch.autograd.grad(frozen.thaw()(X).sum(), X)[0], **CLOSE)


def test_other_modes_see_torchs_own_functions_also_in_the_backward_pass():
    class Recording(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            seen.append(function)
            return function(*arguments, **(options or {}))

    frozen, (X,), seen = layer(), tensors((3, 256), requires_grad=True), []
    with torch.device("cpu"), Recording():
        frozen(X)
    assert F.linear in seen
    total = frozen(X).sum()
    with FlopCounterMode(display=False) as counter:
        total.backward()
    assert counter.get_flop_counts()["Global"] == {torch.ops.aten.mm: 2 * 3 * 256 * 19}
    assert_close(X.grad, frozen.thaw().weight.sum(0).expand(3, -1), **CLOSE)


@pytest.mark.one_graph
@pytest.mark.parametrize("state", [None, "autocast", "a default device", "inference"])
def test_one_compiled_graph_serves_all_lengths_and_layers_even_unpacked(state, monkeypatch):
    monkeypatch.setattr("xplinear._plan.frozen.plan._MOST_BYTES_TO_COPY", 0)
    first = layer_of(torch.asarray, "int4", b=random(19), activation="silu", quantize_inputs=True)
    other = first.thaw()
    other.weight = -other.weight
    with torch.inference_mode():
        other = other.freeze("int4", quantize_inputs=True)
    other = pickle.loads(pickle.dumps(other))
    layers = [pickle.loads(pickle.dumps(first)), first, other, other]
    function, graphs = compiled(lambda frozen, X: frozen(X), dynamic=True)
    for frozen, X in zip(layers, tensors(*((rows, 256) for rows in (2, 3, 70, 5))), strict=True):
        with STATES[state]() if state else contextlib.nullcontext():
            assert_close(function(frozen, X), frozen(X), atol=0, rtol=0)
    assert len(graphs) == 1
    assert "xplinear.frozen_linear" in graphs[0]
    assert "unpack" not in graphs[0]


@pytest.mark.one_graph
def test_a_compiled_backward_pass_and_tied_table_expand_nothing():
    frozen, (X,) = layer("q4_k", activation="gelu"), tensors((2, 256), requires_grad=True)
    indices = torch.tensor([18, 0])

    def model(X):
        return frozen(X + frozen.rows(indices))

    function, _ = compiled(model)
    assert_close(gradients(function, X), gradients(model, X), **CLOSE)
    with profiled() as names:
        gradients(function, X)
    assert {"xplinear::frozen_rows", "xplinear::frozen_linear_backward"} <= set(names)
    assert not {"xplinear::unpack", "aten::mm", "aten::addmm"} & set(names)


@pytest.mark.one_graph
def test_transforms_inside_compile():
    frozen, (X,) = layer(n=32), tensors((2, 32))
    function = torch.vmap(torch.func.grad(lambda x: frozen(x).square().sum()))
    assert_close(compiled(function)[0](X), function(X), **CLOSE)


def test_the_operators_rules():
    weights = layer(n=32)._weights
    held, described = weights.tensor, weights.packing
    X, b, dZ = tensors((2, 32), (19,), (2, 19), dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(FROZEN, (X, held, b, described, "tanh", X.dtype))
    torch.library.opcheck(BACKWARD, (dZ, held, None, described, None, X.dtype))
    torch.library.opcheck(ROWS, (torch.tensor([[1, 5]]), held, described, X.dtype))

    def function(X, b):
        return FROZEN(X / 8, held, b, described, "tanh", X.dtype)

    assert torch.autograd.gradcheck(function, (X, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (X, b), fast_mode=True)
    assert_close(torch.vmap(function)(X, dZ), torch.stack([*map(function, X, dZ)]))
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert function(X.float(), b.float()).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 2 * 32 * 19
    with pytest.raises(ValueError, match="packed weights"):
        FROZEN(X, held[:-64], b, described, None, X.dtype)


@pytest.mark.parametrize("activation", [None, "tanh"])
def test_a_bias_that_is_a_parameter_follows_every_state(activation):
    """A converted module lends its own to the layer."""
    plain, (X, b, biases) = layer(activation=activation), tensors((3, 256), (19,), (4, 19))
    X, W, state = X / 16, plain.thaw().weight, plain._state

    def lent(X, b):
        return FrozenLinear._of(FrozenState(state.weights, state.like, b, activation, None))(X)

    def both(function):
        assert_close(
            function(lent), function(lambda X, b: linear(X, W, b, activation=activation)), **CLOSE
        )

    both(lambda f: f(X, b))
    both(lambda f: f(X, (-1j * b).conj().imag))
    both(lambda f: gradients(f, X, torch.nn.Parameter(b)))
    both(lambda f: torch.func.grad(lambda *each: f(*each).sum(), (0, 1))(X, b))
    with torch.no_grad():
        both(lambda f: torch.vmap(f, (None, 0))(X, biases))
        both(lambda f: torch.func.jvp(lambda b: f(X, b), (b,), (b,)))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="there the kernel is not compiled")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor")  # which Dynamo reads
def test_compiled_autograd():
    frozen, X = torch.nn.Linear(32, 64), torch.randn(4, 32, requires_grad=True)
    freeze(frozen, "int8")  # whose hook on new modules meets the compiler's own
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda loss: loss.backward(), backend="eager")(frozen(X).sum())
    assert_close(X.grad, frozen.weight.sum(0).expand(4, -1))
