"""`accelerate`, `freeze` and `thaw` on models of torch's own modules."""

import abc
import copy
import cProfile
import gc
import pstats
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from conversions import CONVERSIONS, assert_near, assert_same_state, converted, thawed
from torch import nn
from torch.nn.utils import parametrizations, prune

import xplinear.torch
from xplinear import Linear
from xplinear.torch import accelerate, freeze, thaw

each_conversion = pytest.mark.parametrize("how", CONVERSIONS)
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def model():
    inner = nn.Sequential(nn.Linear(96, 96, bias=False), nn.Tanh())
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), inner, nn.Linear(96, 7))


@pytest.fixture
def X():
    return torch.randn(3, 5, 64)


def test_the_module_exports_these_names():
    names = ["FreezeConfig", "accelerate", "freeze", "load_state_dict", "state_dict", "thaw"]
    assert xplinear.torch.__all__ == sorted([*names, "compare", "quantize"])


def test_importing_changes_nothing_in_torch():
    program = """
import torch
hooks = torch.nn.modules.module._global_module_registration_hooks
before = torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type")
import xplinear.torch
xplinear.torch.accelerate(torch.nn.Linear(2, 2))
assert not hooks and torch._C._dispatch_dump("aten::_has_compatible_shallow_copy_type") == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_torch_loads_only_on_request_and_transformers_never():
    program = (
        "import sys, xplinear; assert 'torch' not in sys.modules;"
        "import torch, xplinear.torch; xplinear.torch.freeze(torch.nn.Linear(2, 2));"
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@each_conversion
@each_dtype
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_results_agree(model, X, how, dtype, mode):
    model, X = model.to(dtype), X.to(dtype)
    twin = copy.deepcopy(model)
    with mode():
        CONVERSIONS[how][0](twin)
        assert_near(twin(X), model(X), CONVERSIONS[how][1])
        assert twin(X[:0]).shape == (0, 5, 7)
    assert_near(twin(X[0, 0]), model(X[0, 0]), CONVERSIONS[how][1])


def test_an_accelerated_model_keeps_its_parameters_and_trains(model, X):
    twin = copy.deepcopy(model)
    parameters = list(twin.parameters())
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (model, twin)]
    accelerate(twin)
    assert all(ours is theirs for ours, theirs in zip(twin.parameters(), parameters, strict=True))
    for _ in range(3):
        for each, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            each(X).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_a_frozen_module_computes_what_a_frozen_layer_does(X):
    module = nn.Linear(64, 40, bias=False)
    layer = Linear(module.weight).freeze("int4", quantize_inputs=True)
    freeze(module, "int4", quantize_inputs=True)
    assert torch.equal(module(X), layer(X))
    assert torch.equal(module.weight, layer.thaw().weight)


def test_gradients_pass_through_frozen_layers_and_reach_the_biases(model, X):
    frozen = converted(model, "int8")
    found = [
        torch.autograd.grad(each(X.requires_grad_()).square().sum(), [X, each[0].bias])
        for each in (frozen, thawed(frozen))
    ]
    for ours, theirs in zip(*found, strict=True):
        assert_near(ours, theirs)


@each_conversion
def test_autocast(model, X, how):
    twin = converted(model, how)
    with torch.autocast("cpu"):
        assert_near(twin(X), thawed(twin)(X))


@pytest.mark.parametrize("how", ["accelerate", "int8"])
@pytest.mark.one_graph
def test_it_compiles_to_one_graph(model, X, how):
    twin = converted(model, how)
    with torch.no_grad():
        compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
        assert_near(compiled(X), twin(X))


def test_torch_fx_still_sees_its_own_layers(model, X):
    twin = converted(model, "int8")
    traced = torch.fx.symbolic_trace(twin)
    assert {node.op for node in traced.graph.nodes} == {"placeholder", "call_module", "output"}
    assert torch.equal(traced(X), twin(X))


@each_conversion
def test_modules_keep_their_identity_class_and_hooks(model, X, how):
    first, seen = model[0], []
    first.register_forward_pre_hook(lambda module, arguments: seen.append("before"))
    handle = first.register_forward_hook(lambda module, arguments, Y: seen.append("after"))
    text = repr(model)
    CONVERSIONS[how][0](model)
    model(X)
    handle.remove()
    model(X)
    assert seen == ["before", "after", "before"]
    assert model[0] is first
    assert isinstance(first, nn.Linear)
    assert re.sub(r", frozen[^)]*", "", repr(model)) == text
    thaw(model)
    assert type(first) is nn.Linear


@each_conversion
def test_thawing_gives_ordinary_parameters_with_the_values_in_use(model, X, how):
    model[3].requires_grad_(False)
    model[0].weight.mark = "kept"
    CONVERSIONS[how][0](model)
    twin = copy.deepcopy(model)
    report = thaw(model)
    assert list(report.converted) == ["0", "2.0", "3"]
    assert_same_state(model, twin)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
    assert [p.requires_grad for p in model.parameters()] == [True, True, True, False, False]
    assert model[0].weight.mark == "kept"
    assert not thaw(model).converted


def test_conversions_can_be_repeated_and_mixed(model, X):
    once = converted(model, "int8")
    accelerate(model)
    accelerate(model)
    freeze(model)
    freeze(model, "int8")
    weight = model[0].weight
    freeze(model, "int8")
    accelerate(model)
    assert model[0].weight is weight
    assert torch.equal(model(X), once(X))
    thaw(model)
    assert type(model[0]) is nn.Linear
    assert model[0].weight.requires_grad


def test_freezing_frees_the_dense_weights_and_reports_it(model):
    dense = [weakref.ref(W.untyped_storage()) for W in model.parameters() if W.ndim == 2]
    weights, biases = 64 * 96 + 96 * 96 + 96 * 7, 96 + 7
    report = freeze(model, "int8", skip=["3"])
    assert [reference() is None for reference in dense] == [True, True, False]
    assert report.bytes_before == 4 * (weights + biases)
    assert report.bytes_after == (weights - 96 * 7) * 9 // 8 + 4 * (96 * 7 + biases)
    assert str(report).splitlines() == [
        "freeze: converted 2 modules, left 1. Weights: 64.5 kB before, 20.4 kB after.",
        "Converted 2 modules: Linear, frozen as int8",
        "  0",
        "  2.0",
        "Left 1 module: it is in skip",
        "  3",
        "For speed on batches, add quantize_inputs=True.",
    ]


def test_printing_shows_the_storage(model):
    freeze(model, "int4", quantize_inputs=True, skip="3")
    assert repr(model[0]).endswith("bias=True, frozen as int4 with 8-bit inputs)")
    assert "frozen" not in repr(model[3])


def test_dense_weights_go_while_others_are_still_to_be_frozen(monkeypatch):
    model = nn.Sequential(*(nn.Linear(1024, 1100, bias=False) for _ in range(3)))
    dense, alive = [weakref.ref(module.weight.untyped_storage()) for module in model], []
    original = Linear.freeze

    def counting(layer, *args, **kwargs):
        alive.append(sum(reference() is not None for reference in dense))
        return original(layer, *args, **kwargs)

    monkeypatch.setattr(Linear, "freeze", counting)
    freeze(model)
    assert alive[-3:] == [3, 2, 1]


@pytest.mark.parametrize(
    ("skip", "left"),
    [("3", ["3"]), (["2"], ["2.0"]), (iter(["*0"]), ["0", "2.0"]), (("[03]", "1"), ["0", "3"])],
)
def test_skip_takes_patterns_and_covers_what_is_inside(model, skip, left):
    assert list(freeze(model, "int8", skip=skip).left) == left
    assert all(type(model.get_submodule(name)) is nn.Linear for name in left)


class Doubling(nn.Linear):
    def forward(self, X):
        return 2 * super().forward(X)


class Renamed(nn.Linear):
    pass


def _patched():
    module = nn.Linear(64, 8)
    module.forward = torch.neg
    return module


@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(64, 8), "forward of its own"),
        (_patched, "forward of its own"),
        (lambda: parametrizations.weight_norm(nn.Linear(64, 8)), "parametrized"),
        (lambda: prune.l1_unstructured(nn.Linear(64, 8), "weight", 0.5), "parametrized"),
        (lambda: nn.Linear(64, 8, device="meta"), "on meta, not the CPU"),
        (lambda: nn.Linear(64, 8, dtype=torch.complex64), "complex64"),
        (lambda: nn.LazyLinear(8), "lazy"),
    ],
)
def test_what_cannot_be_converted_is_left_and_reported(convert, make, reason):
    model = nn.ModuleDict({"odd": make(), "plain": Renamed(64, 8)})
    kind = type(model.odd)
    report = convert(model)
    assert list(report.converted) == ["plain"]
    assert reason in report.left["odd"]
    assert type(model.odd) is kind
    assert isinstance(model.plain, Renamed)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_left(model, X):
    model.append(torch.jit.script(nn.Linear(7, 4)))
    wanted = model(X)
    assert freeze(model).left == {"4": "it is TorchScript"}
    assert_near(model(X), wanted)


def test_classes_with_unusual_bases(X):
    class Parent(abc.ABC, nn.Module):
        def forward(self, X):
            return self.act(self.layer(X))

    class Abstract(abc.ABC, nn.Linear):
        pass

    class Final(nn.Linear):
        def __init_subclass__(cls):
            raise RuntimeError("no subclasses")

    parent = Parent()
    parent.layer, parent.act = nn.Linear(64, 64), nn.ReLU()
    model = nn.Sequential(parent, Abstract(64, 64), Final(64, 8))
    wanted, report = model(X), freeze(model)
    assert "0.layer" in report.converted
    assert "no subclasses" in report.left["2"]
    assert type(parent) is Parent
    assert_near(model(X), wanted)


def test_a_class_that_was_made_in_a_function_is_freed():
    def convert():
        class Local(nn.Linear):
            pass

        freeze(Local(4, 4))
        return weakref.ref(Local)

    reference = convert()
    gc.collect()
    assert reference() is None


def test_a_layer_whose_hook_was_removed_is_frozen(model, X):
    model[0].forward = model[0].forward  # as accelerate's `remove_hook_from_module` leaves it
    assert not freeze(model, "int8").left
    assert model[0].forward.__func__ is model[3].forward.__func__


@pytest.mark.parametrize("work", ["freeze", "load"])
def test_work_grows_in_proportion_to_the_modules(work):
    def count_calls(count):
        layers = (nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(count))
        model = nn.Sequential(*layers)
        tensors = xplinear.torch.state_dict(converted(model, "freeze"))
        with cProfile.Profile() as profile:
            freeze(model) if work == "freeze" else xplinear.torch.load_state_dict(model, tensors)
        return pstats.Stats(profile).total_calls

    assert count_calls(200) < 4.1 * count_calls(50)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_freezing_lets_go_of_a_mapped_checkpoint(model, X, tmp_path):
    torch.save(model.state_dict(), path := tmp_path / "mapped.pt")
    model.load_state_dict(torch.load(path, mmap=True, weights_only=True), assign=True)
    wanted, bias = model(X).detach(), model[0].bias
    assert str(path) in Path("/proc/self/maps").read_text()
    freeze(model, skip="3")
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert model[0].bias is bias
    assert_near(model(X), wanted)


def test_a_layer_may_be_parametrized_after_it_is_accelerated(model, X):
    twin = converted(model, "accelerate")
    for each in (model, twin):
        parametrizations.weight_norm(each[0]).parametrizations.weight.original0.data *= 2
    assert_near(twin(X), model(X))
    thaw(twin)
    assert type(twin[0]).__bases__ == (nn.Linear,)
    assert torch.equal(twin(X), model(X))


@pytest.mark.parametrize(
    ("options", "value", "error", "message"),
    [
        ({"storage": "int8"}, torch.nan, ValueError, r"3\.weight: .*NaN.*skip"),
        ({"storage": "int4"}, 1e30, ValueError, r"3\.weight"),
        ({"storage": "float16"}, -1e5, ValueError, r"3\.weight"),
        ({"storage": "int3"}, 0, ValueError, "Valid values"),
        ({"quantize_inputs": True}, 0, ValueError, "needs quantized weights"),
        ({"skip": ["0", "head"]}, 0, ValueError, "'head', which matches no module"),
        ({"skip": [nn.Linear]}, 0, TypeError, "names of modules"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(options, value, error, message):
    model = nn.Sequential(nn.Linear(1024, 4200), nn.ReLU(), nn.ReLU(), nn.Linear(4200, 2))
    model[3].weight.data[1, 1] = value
    parameters = list(model.parameters())
    with pytest.raises(error, match=message):
        freeze(model, **options)
    assert type(model[0]) is type(model[3]) is nn.Linear
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))


def test_a_mistaken_name_or_model_gets_a_mend():
    model = nn.ModuleDict({"body": nn.ModuleDict({"head": nn.Linear(2, 2)})})
    with pytest.raises(ValueError, match=r"Did you mean '\*\.head'"):
        accelerate(model, skip=["head"])
    for convert in (accelerate, freeze, thaw):
        with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
            convert(model.state_dict())


@each_conversion
@each_dtype
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_transformer_encoders_with_padding(X, how, dtype, mode):
    """Without gradients torch nests the batch, and would fuse each layer."""
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, dtype=dtype)
    model, X = nn.TransformerEncoder(layer, 2).eval(), X.to(dtype)
    twin = copy.deepcopy(model)
    report = CONVERSIONS[how][0](twin, skip=["layers.0.linear1"])
    assert "never calls it" in report.left["layers.1.self_attn.out_proj"]
    assert "layers.1.linear2" in report.converted
    for padding in (None, torch.arange(5) >= torch.tensor([[5], [2], [4]])):
        with mode():
            ours, theirs = (each(X, src_key_padding_mask=padding) for each in (twin, model))
        assert_near(ours, theirs, CONVERSIONS[how][1])
    assert vars(thawed(twin).layers[1]).keys() == vars(model.layers[1]).keys()
    assert thawed(twin).layers[1].activation_relu_or_gelu == 1
