"""The `.weight` of a frozen module: reading, ties, saving, loading and moving."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conversions import (
    CONVERSIONS,
    assert_near,
    assert_same_state,
    converted,
    reloaded,
    saved,
    thawed,
)
from torch import nn

from xplinear import FrozenLinear
from xplinear.torch import freeze, thaw

each_mode = pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode]
)
STORED = Path(__file__).parents[3] / "stored"
TOKENS = torch.tensor([[1, 5, 199], [0, 5, 7]])


class ScaledTable(nn.Embedding):
    def forward(self, tokens):
        return 3 * super().forward(tokens)


def language_model(table=nn.Embedding, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(table(200, 64), nn.Linear(64, 64), nn.Linear(64, 200, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.fixture
def frozen():
    return converted(language_model(), "int8")


@pytest.fixture
def forbid_expanding(monkeypatch):
    return lambda: monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("expanded"))


READINGS = {
    "sum": lambda W: W.sum(),
    "slice": lambda W: W[3:9, 1].clone(),
    "transposed": lambda W: W.T * 2,
    "reshaped": lambda W: W.view(-1, 16).flip(0),
    "cast": lambda W: W.to(torch.float64).add_(1),
    "written copy": lambda W: W.data.clone().mul_(2),
    "joined": lambda W: torch.cat([W, W.detach()]),
    "copied out": lambda W: torch.empty(W.shape).copy_(W),
    "numpy": lambda W: torch.tensor(W.detach().cpu().numpy()),
    "list": lambda W: torch.tensor(W[0].tolist()),
    "formatted": lambda W: torch.tensor(float(f"{W[1, 2]:.3f}")),
    "strided": lambda W: W.T.as_strided((5, 3), (2, 70), 1) * 1,
    "strided slice": lambda W: W[2:, 1::2].as_strided((4, 4), (1, 64)) * 1,
    "strides": lambda W: torch.tensor([W.T.stride(), W.T[1:].stride(), (W.T * 2).stride()]),
    "indexed": lambda W: torch.cat([W[-TOKENS][0], W[W[:, 0] > 0], W[:, TOKENS[1]][:64].T]),
    "like": torch.zeros_like,
    "product": lambda W: W @ torch.ones(64, 2),
    "product from the left": lambda W: torch.ones(2, 200) @ W,
}


@each_mode
@pytest.mark.parametrize("reading", READINGS)
def test_a_frozen_weight_reads_as_a_dense_one(frozen, reading, mode):
    dense = thawed(frozen)[2].weight
    with mode():
        assert torch.equal(READINGS[reading](frozen[2].weight), READINGS[reading](dense))


@each_mode
def test_describing_it_and_multiplying_by_it_expand_nothing(frozen, forbid_expanding, mode):
    W, dense = frozen[2].weight, thawed(frozen)[2].weight
    X, b = torch.randn(2, 3, 64), torch.randn(200)
    forbid_expanding()
    with mode():
        assert isinstance(W, nn.Parameter)
        assert (W.shape, W.dtype, W.device) == (dense.shape, dense.dtype, dense.device)
        assert not W.requires_grad
        assert_near(F.linear(X, W, b), F.linear(X, dense, b))
        assert_near(X @ W.T, X @ dense.T)
        assert torch.equal(F.embedding(TOKENS, W), dense[TOKENS])
        assert frozen(TOKENS).shape == (2, 3, 200)


def test_gradients_pass_a_weight_that_is_used_directly(frozen):
    X = torch.randn(3, 64, requires_grad=True)
    (dX,) = torch.autograd.grad(F.linear(X, frozen[2].weight).sum(), X)
    assert_near(dX, thawed(frozen)[2].weight.sum(0).expand(3, -1))


WRITINGS = {
    "in place": lambda W: W.add_(1),
    "copy": lambda W: W.copy_(torch.zeros(W.shape)),
    "item": lambda W: W.__setitem__((0, 0), 1.0),
    "data": lambda W: W.data.zero_(),
    "assigned data": lambda W: setattr(W, "data", torch.zeros(W.shape)),
    "row": lambda W: W.detach()[3].fill_(0),
    "view of a view": lambda W: W.T[2:].unbind()[0].mul_(2),
    "out": lambda W: torch.neg(torch.ones(W.shape), out=W),
    "foreach": lambda W: torch._foreach_add_([W], 1),
    "init": nn.init.xavier_uniform_,
    "each element": lambda W: W.apply_(abs),
    "training": lambda W: W.requires_grad_(),
}


@each_mode
@pytest.mark.parametrize("writing", WRITINGS)
def test_writing_is_an_error(frozen, writing, mode):
    before = frozen(TOKENS)
    with mode(), pytest.raises(RuntimeError, match=r"^1\.weight: .*cannot.*thaw"):
        WRITINGS[writing](frozen[1].weight)
    assert torch.equal(frozen(TOKENS), before)


def test_a_weight_may_be_replaced_and_a_bias_written(frozen):
    X, layer = torch.randn(2, 64), frozen[1]
    before = layer(X)
    layer.bias.data += 1
    assert_near(layer(X), before + 1)
    layer.weight = nn.Parameter(torch.eye(64))
    assert_near(layer(X), X + layer.bias)


@pytest.mark.parametrize("table", [nn.Embedding, ScaledTable])
def test_tied_weights_stay_tied_and_are_stored_once(table):
    frozen = language_model(table)
    report = freeze(frozen, "int8")
    assert report.bytes_after == (200 + 64) * 64 * 9 // 8 + 64 * 4
    for model in (frozen, copy.deepcopy(frozen), reloaded(frozen), thawed(frozen)):
        assert model[0].weight is model[2].weight
        assert isinstance(model[0], table)
        assert_near(model(TOKENS), frozen(TOKENS))
        state = model.state_dict()
        assert state["0.weight"].data_ptr() == state["2.weight"].data_ptr()


def test_a_weight_that_is_tied_to_a_module_that_stays_is_left():
    model = language_model()
    report = freeze(model, "int8", skip=["0"])
    assert report.left == {"2": "its weight is tied to 0, which stays dense"}
    assert model[0].weight is model[2].weight
    assert type(model[2].weight) is nn.Parameter


def test_a_module_in_two_places_is_converted_once():
    layer = nn.Linear(32, 32)
    assert list(freeze(nn.Sequential(layer, layer), "int8").converted) == ["0"]
    assert not freeze(nn.Sequential(layer, layer), "int4", skip=["1"]).converted


@pytest.mark.parametrize("how", CONVERSIONS)
def test_copies_and_pickles_are_converted_models_too(how):
    model = converted(language_model(), how)
    for twin in (copy.deepcopy(model), reloaded(model), pickle.loads(pickle.dumps(model))):
        assert type(twin[1]) is type(model[1])
        assert type(twin[1].weight) is type(model[1].weight)
        assert torch.equal(twin(TOKENS), model(TOKENS))


def test_copies_and_pickles_stay_compact(frozen, forbid_expanding):
    forbid_expanding()
    assert len(saved(copy.deepcopy(frozen))) < 0.4 * len(saved(language_model()))


@pytest.mark.parametrize("how", CONVERSIONS)
def test_state_dicts_load_in_both_directions(how):
    model, plain = converted(language_model(), how), language_model(seed=1)
    twin, wanted = copy.deepcopy(model), converted(plain, how)
    twin.load_state_dict(plain.state_dict())
    assert torch.equal(twin(TOKENS), wanted(TOKENS))
    assert type(twin[1].weight) is type(model[1].weight)
    assert twin[0].weight is twin[2].weight
    plain.load_state_dict(model.state_dict())
    assert_same_state(model, plain)
    model.load_state_dict(plain.state_dict())
    assert_same_state(model, plain)


def test_loading_reports_bad_tensors_as_torch_does(frozen):
    state = frozen.state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.weight"):
        frozen.load_state_dict(state | {"1.weight": torch.ones(3, 3)})
    with pytest.raises(RuntimeError, match="NaN"):
        frozen.load_state_dict(state | {"1.weight": torch.full((64, 64), torch.nan)})
    del state["1.weight"]
    assert frozen.load_state_dict(state, strict=False).missing_keys == ["1.weight"]


STATE_WRITINGS = {
    "copy": lambda T, new: T.copy_(new),
    "average": lambda T, new: T.mul_(0.5).add_(new, alpha=0.5),
    "data": lambda T, new: T.data.lerp_(new, 0.25),
    "rows": lambda T, new: [T[:9].copy_(new[:9]), T.__setitem__(slice(20, 30), 0.1)],
    "out": lambda T, new: torch.add(T, new, out=T),
    "foreach": lambda T, new: torch._foreach_add_([T], [new]),
}


@each_mode
@pytest.mark.parametrize("writing", STATE_WRITINGS)
def test_writing_to_a_state_dict_changes_the_model(frozen, writing, mode):
    dense, other, untouched = thawed(frozen), language_model(seed=1), copy.deepcopy(frozen)
    before = frozen(TOKENS)
    for model in (frozen, dense):
        with mode():
            for key, tensor in model.state_dict().items():
                STATE_WRITINGS[writing](tensor, other.state_dict()[key])
    assert_same_state(frozen, converted(dense, "int8"))
    assert torch.equal(untouched(TOKENS), before)


def test_a_state_dict_keeps_its_values_and_its_writes_start_from_the_present_ones(frozen):
    state, wanted = frozen.state_dict(), frozen[1].weight.clone()
    frozen.load_state_dict(language_model(seed=1).state_dict())
    assert torch.equal(state["1.weight"], wanted)
    wanted = frozen[1].weight * 2
    state["1.weight"].mul_(2)
    assert_near(frozen[1].weight, wanted)


def test_a_write_to_a_state_dict_that_cannot_arrive_is_refused(frozen):
    W, before = frozen.state_dict()["1.weight"], frozen[1].weight.clone()
    with pytest.raises(ValueError, match="NaN"):
        W[0, 0] = torch.nan
    for write in (W.t_, lambda: setattr(W, "data", before * 2), lambda: [thaw(frozen), W.zero_()]):
        with pytest.raises(RuntimeError, match=r"1\.weight: .*cannot"):
            write()
    assert torch.equal(W, before)
    assert torch.equal(frozen[1].weight, before)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_state_dict_may_be_assigned(frozen, is_frozen):
    model = converted(language_model(seed=1), "int8") if is_frozen else language_model(seed=1)
    model.load_state_dict(frozen.state_dict(), assign=True)
    assert_near(model(TOKENS), frozen(TOKENS))
    assert type(copy.deepcopy(model)[1].weight) is nn.Parameter
    layer = nn.Linear(64, 64)
    layer.weight.data = frozen.state_dict()["1.weight"]
    assert torch.equal(layer.weight, frozen[1].weight)


@pytest.mark.parametrize("is_made_first", [False, True])
def test_an_optimizer_from_before_thaw_trains_the_thawed_weights(is_made_first):
    model = language_model()
    held = model(TOKENS), model[1].weight.T  # a graph and a view hold on to the parameters
    first = torch.optim.SGD(model.parameters(), 0.1)
    freeze(model, "int8")
    optimizer = first if is_made_first else torch.optim.SGD(model.parameters(), 0.1)
    twin = thawed(model)
    thaw(model)
    for each, stepper in ((model, optimizer), (twin, torch.optim.SGD(twin.parameters(), 0.1))):
        each(TOKENS).square().mean().backward()
        stepper.step()
    assert_same_state(model, twin)
    assert not torch.equal(model[1].weight.T, held[1])


def test_hooks_on_a_weights_gradient_outlast_freezing():
    model, seen = nn.Linear(32, 8), []
    masking = model.weight.register_hook(torch.zeros_like)
    model.weight.register_post_accumulate_grad_hook(lambda W: seen.append(float(W.grad.sum())))
    freeze(model, "int8")
    thaw(model)
    model(torch.ones(32)).sum().backward()
    masking.remove()
    model(torch.ones(32)).sum().backward()
    assert seen == [0, 256]


@pytest.mark.parametrize("view", [lambda W: W.T, lambda W: W[8:]], ids=["transposed", "sliced"])
def test_weights_that_share_memory_in_other_shapes_stay_dense(view):
    model = nn.ModuleList([nn.Linear(64, 32), nn.Linear(32, 64), nn.Linear(64, 8)])
    model[1].weight = nn.Parameter(view(model[0].weight.data))
    assert list(freeze(model, "int8").left) == ["0", "1"]
    model[0].weight.data.zero_()
    assert not model[1].weight.any()


def test_a_tie_through_a_transpose_that_was_made_while_frozen():
    model = converted(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 64)), "int8")
    model[1].weight = nn.Parameter(model[0].weight.T, requires_grad=False)
    X = torch.randn(3, 64)
    assert_near(model(X), thawed(model)(X))
    thaw(model)
    model[0].weight.data.zero_()
    assert not model[1].weight.any()


BIASES = {
    "written": lambda layer: layer.bias.add_(1),
    "assigned data": lambda layer: setattr(layer.bias, "data", torch.randn(128)[::2]),
    "one for all": lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(1))),
    "removed": lambda layer: setattr(layer, "bias", None),
    "shared": lambda layer: layer.share_memory().bias.mul_(3),
}


@pytest.mark.parametrize("change", BIASES)
@torch.no_grad()
def test_the_bias_is_the_one_that_is_there_now(frozen, change):
    twin, before = copy.deepcopy(frozen), frozen(TOKENS)
    BIASES[change](frozen[1])
    assert_near(frozen(TOKENS), thawed(frozen)(TOKENS))
    assert torch.equal(twin(TOKENS), before)


@pytest.mark.parametrize("how", ["accelerate", "freeze", "int8"])
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_casting_keeps_the_conversion(how, first, dtype):
    model = converted(language_model().to(first), how)
    plain, kind, original = thawed(model).to(dtype), type(model[1].weight), copy.deepcopy(model)
    model.to("cpu").to(dtype).share_memory()
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}
    assert type(model[1].weight) is kind
    assert model[0].weight is model[2].weight
    assert_near(model(TOKENS), plain(TOKENS), 1e-2 if first == torch.bfloat16 else 1e-5)
    assert model.state_dict()["1.weight"].dtype == dtype
    assert original(TOKENS).dtype == first


def test_off_the_cpu_weights_are_dense_again(frozen):
    frozen.to("meta")
    assert {type(parameter) for parameter in frozen.parameters()} == {nn.Parameter}
    assert frozen(TOKENS.to("meta")).shape == (2, 3, 200)


@pytest.mark.one_graph
@pytest.mark.parametrize("table", [nn.Embedding, ScaledTable])
def test_tied_weights_compile_to_one_graph_which_follows_new_ones(table):
    torch.compiler.reset()
    model = converted(language_model(table), "int8")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    before = model(TOKENS)
    assert_near(compiled(TOKENS), before)
    model.load_state_dict(language_model(table, seed=1).state_dict())
    assert not torch.allclose(model(TOKENS), before)
    assert_near(compiled(TOKENS), model(TOKENS))


class ReadsItsWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 8)

    def forward(self, X):
        H = self.first(X.to(self.first.weight.dtype)) / self.first.weight.shape[1]
        W = self.second.weight
        turned, detached = W.T, W.detach()
        return F.linear(H, W) + H @ turned + detached.sum() + W.data[:, 0] + turned.T[0, :8]


@pytest.mark.one_graph
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch's own, at any break in a graph
def test_compiled_code_may_read_a_frozen_weight():
    torch.compiler.reset()
    model, X = converted(ReadsItsWeights(), "int8"), torch.randn(3, 64)
    assert_near(torch.compile(model, backend="aot_eager")(X), thawed(model)(X))


@pytest.mark.one_graph
def test_a_compiled_table_checks_its_indices(frozen):
    compiled = torch.compile(frozen[0], fullgraph=True, backend="eager")
    assert torch.equal(compiled(TOKENS.int()), frozen[0](TOKENS))
    if frozen[0].weight.packing:
        with pytest.raises(ValueError, match="rows lie outside"):
            compiled(TOKENS.int() + 1)


@pytest.mark.parametrize("path", sorted(STORED.glob("*/*.pt")), ids=lambda path: path.stem)
def test_a_model_that_an_earlier_release_saved(path):
    record = torch.load(path, weights_only=False)
    model = record["model"]
    assert model[0].weight is model[2].weight
    for each in (model, thawed(model)):
        assert_near(each(record["tokens"]), record["Y"])
