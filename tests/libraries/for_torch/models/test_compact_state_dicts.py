"""`xplinear.torch.state_dict` and `load_state_dict`, `embeddings=True`, and `torch.export`."""

import copy
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from conversions import CONVERSIONS, assert_near, converted, exported_again, reloaded, saved, thawed
from safetensors.torch import load, load_file, save
from storages import gguf_bytes
from torch import nn

from xplinear import FrozenLinear, Linear
from xplinear.torch import freeze, load_state_dict, state_dict, thaw

STORED = Path(__file__).parents[3] / "stored"
TOKENS = torch.tensor([[1, 5, 199], [0, 5, 7]])


def language_model(seed=0, is_tied=True, device="cpu", words=200, width=64):
    torch.manual_seed(seed)
    with torch.device(device):
        table, head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        norm = nn.BatchNorm1d(3)
        model = nn.Sequential(table, nn.Linear(width, width), nn.GELU(), norm, head)
    if is_tied:
        head.weight = table.weight
    return model.eval()


@pytest.fixture
def frozen():
    return converted(language_model(), "int4")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


TARGETS = {
    "dense": lambda: language_model(1),
    "meta": lambda: language_model(device="meta"),
    "meta, untied": lambda: language_model(is_tied=False, device="meta"),
    "frozen otherwise": lambda: converted(language_model(1), "int8"),
}


@pytest.mark.parametrize("how", CONVERSIONS)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_loaded_model_gives_the_same_bits(how, target, dtype, monkeypatch):
    model, other = converted(language_model().to(dtype), how), TARGETS[target]()
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    tensors = state_dict(model)
    assert {type(tensor) for tensor in tensors.values()} == {torch.Tensor}
    report = load_state_dict(other, load(save(tensors)))
    assert torch.equal(other(TOKENS), model(TOKENS))
    assert other[0].weight is other[4].weight
    assert repr(other) == repr(model)
    assert report.left == {}
    assert save(state_dict(other)) == save(tensors)


def test_it_is_compact_and_loads_with_weights_only(frozen):
    file = saved(state_dict(frozen))
    assert len(file) < 0.25 * len(saved(language_model().state_dict()))
    model = language_model(1)
    bias = model[1].bias
    load_state_dict(model, torch.load(io.BytesIO(file), weights_only=True))
    assert torch.equal(model(TOKENS), frozen(TOKENS))
    assert model[1].bias is bias
    assert thawed(model)[1].weight.requires_grad


def test_a_cast_and_a_skip_survive():
    model = converted(language_model(), "int8", skip="1").to(torch.float64)
    other = converted(language_model(1), "int8")
    assert load_state_dict(other, state_dict(model)).left == {"1": "it was saved unconverted"}
    assert type(other[1]) is nn.Linear
    assert torch.equal(other(TOKENS), model(TOKENS))


def test_weights_that_were_saved_apart_are_untied():
    for how in ("accelerate", "int8"):
        model, other = converted(language_model(is_tied=False), how), language_model(1)
        load_state_dict(other, state_dict(model))
        assert torch.equal(other(TOKENS), model(TOKENS))


def test_torchs_own_loader_refuses_it(frozen):
    with pytest.raises(RuntimeError, match=r"size mismatch for 1\.weight"):
        language_model().load_state_dict(state_dict(frozen), strict=False)


def assert_refused(tensors, key, model=None):
    model = model or language_model(1)
    before, kinds = copy.deepcopy(model.state_dict()), [type(each) for each in model.modules()]
    with pytest.raises(ValueError, match=key.replace(".", r"\.")):
        load_state_dict(model, tensors)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [type(each) for each in model.modules()] == kinds


def test_any_missing_cut_or_retyped_tensor_is_named_and_changes_nothing(frozen):
    tensors = state_dict(frozen)
    for key, tensor in tensors.items():
        assert_refused({name: each for name, each in tensors.items() if name != key}, key)
        assert_refused(tensors | {key: tensor[:-1] if tensor.ndim else tensor[None]}, key)
        assert_refused(tensors | {key: tensor.double()}, key)
        assert_refused(tensors | {key: tensor.tolist()}, key)
    values = tensors["1.weight.values"]
    assert_refused(tensors | {"1.weight.values": values[0].clone().expand_as(values)}, "1.weight")
    assert_refused(tensors | {"5.weight": torch.ones(2)}, "5.weight")
    assert_refused(tensors, "0.weight", language_model(words=201))
    assert_refused(tensors, "5.weight", language_model().append(nn.Linear(2, 2)))
    assert_refused(tensors, "4.weight", language_model()[:4])


def rewritten(tensor, **fields):
    text = json.dumps(json.loads(bytes(tensor.tolist())) | fields)
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("key", "fields", "words"),
    [
        ("_xplinear", {"version": 2}, "_xplinear.*Upgrade"),
        ("_xplinear", {"ties": {"4.weight": "nothing"}}, "_xplinear"),
        ("_xplinear", {"tensors": 3}, "_xplinear"),
        ("1.weight", {"shape": [2**40, 64, 64]}, "1.weight"),
        ("1.weight", {"dtype": "os"}, "1.weight"),
        ("1.weight.description", {"version": 99}, "1.weight.description.*Upgrade"),
        ("1.weight.description", {"out_features": 2**40}, "1.weight."),
    ],
)
def test_a_later_version_or_a_wrong_description(frozen, key, fields, words):
    tensors = state_dict(frozen)
    tensors[key] = rewritten(tensors[key], **fields)
    if key != "_xplinear":  # which must not be what gives it away
        listed = json.loads(bytes(tensors["_xplinear"].tolist()))["tensors"]
        listed[key] = ["uint8", len(tensors[key])]
        tensors["_xplinear"] = rewritten(tensors["_xplinear"], tensors=listed)
    with pytest.raises(ValueError, match=words):
        load_state_dict(language_model(), tensors)


def test_a_buffer_that_would_stay_on_meta_is_named(frozen):
    model = language_model(device="meta")
    model[2].register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"2\.angles.*meta"):
        load_state_dict(model, state_dict(frozen))
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("as_array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("is_compact", [False, True])
def test_a_key_may_hold_a_frozen_layer(as_array, is_compact):
    layer = FrozenLinear.from_gguf(as_array(gguf_bytes("Q8_0", 64, 64)), "Q8_0")
    plain, model = language_model(), language_model(device="meta")
    tensors = (state_dict(plain) if is_compact else plain.state_dict()) | {"1.weight": layer}
    assert load_state_dict(model, tensors).converted == {"1": "Linear, frozen as q8_0"}
    plain[1].weight.copy_(torch.as_tensor(layer.thaw().weight))
    assert_near(model(TOKENS), plain(TOKENS))
    assert model[0].weight is model[4].weight
    load_state_dict(other := language_model(1), state_dict(model))
    assert torch.equal(other(TOKENS), model(TOKENS))
    with pytest.raises(RuntimeError, match=r"1\.weight: .*q8_0.*thaw"):
        model.load_state_dict(language_model(1).state_dict())


def test_a_layer_that_does_not_fit_its_key():
    dense, W = language_model().state_dict(), torch.ones(64, 64)
    assert_refused(dense | {"1.weight": Linear(W[1:]).freeze()}, "1.weight")
    assert_refused(dense | {"1.weight": Linear(W, W[0]).freeze()}, "1.weight")
    assert_refused(dense | {"1.bias": Linear(W).freeze()}, "1.bias")
    assert_refused(dense | {"1.bias": torch.ones(64, dtype=torch.int8)}, "1.bias")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(200, 64, padding_idx=0), nn.Embedding(200, 64)

    def forward(self, tokens):
        return self.words(tokens) / self.words.weight.shape[1] + self.places.weight[:3]


def test_embeddings_and_the_report_of_what_stays_dense():
    model = nn.Sequential(Positions(), nn.Linear(64, 8))
    wanted = model(TOKENS)
    report = freeze(model, "int8")
    assert report.dense == {"0.words.weight": 51200, "0.places.weight": 51200}
    assert str(report).splitlines()[-4:-1] == [
        "Still dense: 102.4 kB, 99% of the bytes",
        "  0.words.weight: 51.2 kB, 50%",
        "  0.places.weight: 51.2 kB, 50%",
    ]
    report = freeze(model, "int8", embeddings=True)
    assert (report.dense, report.left) == ({}, {})
    assert_near(reloaded(model)(TOKENS), wanted, 2e-2)
    assert type(thawed(model)[0].words) is nn.Embedding
    with pytest.raises(TypeError, match="embeddings"):
        freeze(model, embeddings="words")


@pytest.mark.one_graph
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_compact_and_runs_on_the_frozen_layers(strict, monkeypatch):
    model = language_model(is_tied=False, words=8000)
    size = freeze(model, "int8", quantize_inputs=True, embeddings=True).bytes_after
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model, (TOKENS,), dynamic_shapes=shapes, strict=strict)
    for _ in range(2):
        program, nbytes = exported_again(program)
        assert nbytes < 1.1 * size
        tokens = TOKENS.repeat(3, 1)
        assert_near(program.module()(tokens), model(tokens), 2e-2 if strict else 0)


@pytest.mark.one_graph
def test_an_exported_program_has_gradients_and_is_not_decomposed():
    model, X = converted(language_model()[1:3], "int8"), torch.randn(3, 64, requires_grad=True)
    program = torch.export.export(model, (X,), strict=False)
    with torch.enable_grad():
        for ours, theirs in zip(
            *(
                torch.autograd.grad(each(X).sum(), [X, each.get_parameter("1.bias")])
                for each in (program.module(), model)
            ),
            strict=True,
        ):
            assert_near(ours, theirs)
    with pytest.raises(RuntimeError, match="thaw"):
        program.run_decompositions()


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.layer, self.read = nn.Linear(64, 64), read

    def forward(self, X):
        return self.layer(self.read(X, self.layer.weight))


READINGS = {
    "linear": nn.functional.linear,
    "transposed": lambda X, W: X @ W.T,
    "first": lambda X, W: (W @ X.T).T,
    "sliced": lambda X, W: X * W.detach()[3:5].float().sum(0),
}


@pytest.mark.one_graph
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("reading", READINGS)
def test_a_model_that_reads_a_weight_is_exported(reading, strict):
    model, X = converted(Reader(READINGS[reading]), "int8"), torch.randn(3, 64)
    program, _ = exported_again(torch.export.export(model, (X,), strict=strict))
    assert "frozen as int8" in program.state_dict["layer.weight"].description
    assert_near(program.module()(-X), model(-X))
    with pytest.raises(RuntimeError, match="thaw"):
        program.run_decompositions()


@pytest.mark.one_graph
@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")  # torch's own
def test_an_exported_program_is_unflattened(frozen):
    program = torch.export.export(frozen, (TOKENS,), strict=False)
    assert_near(torch.export.unflatten(program)(TOKENS), thawed(frozen)(TOKENS))


def test_extra_state_may_have_another_shape():
    class Noting(nn.Linear):
        notes = torch.ones(1)

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, notes):
            self.notes = notes

    model, other = converted(Noting(32, 4), "int8"), Noting(32, 4)
    model.notes = torch.arange(3)
    load_state_dict(other, state_dict(model))
    assert other.notes.tolist() == [0, 1, 2]


@pytest.mark.one_graph
def test_an_exported_program_outlives_thaw(frozen):
    program = torch.export.export(frozen, (TOKENS,), strict=False)
    thaw(frozen)
    assert_near(program.module()(TOKENS), frozen(TOKENS))


@pytest.mark.parametrize("path", sorted(STORED.glob("models*/*.safetensors")), ids=lambda p: p.stem)
def test_a_state_dict_that_an_earlier_release_saved(path):
    model, wanted = (
        language_model(device="meta", words=5, width=32),
        np.load(path.with_suffix(".npy")),
    )
    load_state_dict(model, load_file(path))
    assert model[0].weight is model[4].weight
    assert_near(thawed(model)(torch.tensor([[4, 0, 2]])), torch.from_numpy(wanted))


@pytest.mark.one_graph
@pytest.mark.parametrize("path", sorted(STORED.glob("models*/*.pt2")), ids=lambda p: p.stem)
def test_a_program_that_an_earlier_release_exported(path):
    wanted = torch.from_numpy(np.load(path.with_suffix(".npy")))
    assert_near(torch.export.load(path).module()(torch.tensor([[4, 0, 2]])), wanted)
