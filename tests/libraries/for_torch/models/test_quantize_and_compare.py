"""`quantize`, `compare`, and what keeps a newcomer from the traps of `freeze`."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from conversions import assert_same_state, converted
from torch import nn

from xplinear import Linear
from xplinear._models.compare import trials
from xplinear.torch import compare, freeze, quantize, thaw

TOKENS = torch.arange(60).reshape(4, 15)


def block():
    inner = nn.ModuleDict({"out": nn.Linear(64, 64)})
    return nn.ModuleDict({"inner": inner, "out": nn.Linear(64, 64)})


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(600, 64), nn.Linear(64, 10)
        self.blocks = nn.ModuleList([block(), block()])

    def forward(self, tokens):
        H = self.table(tokens)
        for each in self.blocks:
            H = H + each.out(each.inner.out(H).relu())
        return self.head(H)


@pytest.fixture
def model():
    return Model().eval()


def run(model):
    return model(TOKENS)


@torch.no_grad()
def error_of(model, storage, **options):
    freeze(twin := copy.deepcopy(model), storage, embeddings=True, **options)
    return float((run(twin) - run(model)).norm() / run(model).norm())


def test_quantize_is_one_call_of_freeze(model):
    twin = copy.deepcopy(model)
    freeze(twin, "int8_rotated", quantize_inputs=True, embeddings=True, skip="head")
    assert quantize(model, skip="head") is model
    assert repr(model) == repr(twin)
    assert torch.equal(run(model), run(twin))


@torch.no_grad()
def test_the_records_are_what_freezing_gives(model):
    found = compare(model, run, ["int8_rotated", "bfloat16", None], skip="head")
    twin = copy.deepcopy(model)
    report = freeze(twin, "int8_rotated", quantize_inputs=True, embeddings=True, skip="head")
    cost, ours, theirs = found["int8_rotated"], run(twin), run(model)
    assert cost.error == pytest.approx(float((ours - theirs).norm() / theirs.norm()), rel=1e-4)
    assert cost.least_cosine == pytest.approx(
        float(torch.cosine_similarity(ours, theirs, -1).min())
    )
    assert cost.same_top == pytest.approx(
        float((ours.argmax(-1) == theirs.argmax(-1)).double().mean())
    )
    assert (cost.nbytes, cost.speedup > 0) == (report.bytes_after, True)
    assert found[None].error < 1e-6 < found["bfloat16"].error < cost.error
    header, first, *_ = str(found).splitlines()
    assert header.split()[:2] == ["storage", "error"]
    assert first.split()[:2] == ["int8_rotated", f"{cost.error:.2%}"]


@pytest.mark.parametrize("bad", ["blocks.1.out", "blocks.0.inner.out", "head"])
def test_skipping_the_worst_pattern_lowers_the_error_most(model, bad):
    """Two huge weights that meet equal inputs cancel, but set the scale of their neighbours."""
    layer = model.get_submodule(bad)
    layer.weight.data[:, 0], layer.weight.data[:, 1] = 20, -20
    layer.weight.data[1::2, :2] *= -0.3
    layer.register_forward_pre_hook(lambda _, X: X[0][..., [0, 0, *range(2, 64)]])
    worst = compare(model, run, "int4")["int4"].worst
    errors = [error_of(model, "int4", quantize_inputs=True, skip=each) for each in worst]
    assert errors == sorted(errors)
    assert errors[0] < 0.8 * error_of(model, "int4", quantize_inputs=True)
    left = freeze(copy.deepcopy(model), skip=worst[0]).left
    assert set(left) == {bad.replace(".1.", ".0."), bad.replace(".0.", ".1.")}


@pytest.mark.parametrize("failing_call", [None, 0, 1, 2])
def test_the_model_is_left_as_it_was(model, failing_call):
    freeze(model.head, "int8")
    twin, parameters, stages = copy.deepcopy(model), list(model.parameters()), set()

    def failing(model):
        stages.add(repr(model))
        if len(stages) - 1 == failing_call:
            raise KeyboardInterrupt
        return run(model)

    try:
        compare(model, failing, "int4")
    except KeyboardInterrupt:
        failing_call = None
    assert failing_call is None
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert [type(each) for each in model.modules()] == [type(each) for each in twin.modules()]
    assert_same_state(model, twin)


def test_it_holds_one_frozen_copy_at_a_time(model, monkeypatch):
    made, alive, original = [], [], Linear.freeze

    def recording(*args, **kwargs):
        made.append(weakref.ref(layer := original(*args, **kwargs)))
        alive.append(sum(reference() is not None for reference in made))
        return layer

    monkeypatch.setattr(Linear, "freeze", recording)
    compare(model, run, ["int8", "int4"])
    assert max(alive) == 6


def test_it_says_when_outputs_vary_and_restores_the_buffers():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout())
    with pytest.warns(UserWarning, match="run to run.*eval") as caught:
        found = compare(model, lambda model: model(torch.eye(32)), "int8")
    assert "run to run" in str(found)
    assert caught[0].filename == __file__
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    "wrap",
    [
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        lambda Y: {"tokens": TOKENS, "parts": (Y[:1], [Y[1:]]), "cache": object(), "name": "a"},
        lambda Y: nn.functional.pad(Y, (0, 1), value=-torch.inf),
    ],
)
def test_outputs_of_any_form(model, wrap):
    found = compare(model, lambda model: wrap(run(model)), "int4")["int4"]
    assert found.error == pytest.approx(error_of(model, "int4", quantize_inputs=True), rel=1e-4)


def test_long_work_shows_progress(model, monkeypatch, capsys):
    compare(model.head, lambda layer: layer(torch.ones(64)), "int8")
    monkeypatch.setattr(trials, "_QUIET_SECONDS", 0)
    compare(model, run, "int4")
    assert "int4 without table (1 of 4)" in capsys.readouterr().err


def test_mistakes(model):
    for call, options, error, words in [
        (run, {"storages": "int3"}, ValueError, "Valid values"),
        (run, {"skip": "tail"}, ValueError, "matches no module"),
        (TOKENS, {}, TypeError, "function of the model"),
        (lambda _: SimpleNamespace(), {}, TypeError, "no numbers"),
        (lambda model: torch.ones(len(repr(model))), {}, ValueError, "fixed shape"),
    ]:
        with pytest.raises(error, match=words):
            compare(model, call, **options)


@pytest.mark.parametrize("storage", ["int8_rotated", "float16", None])
def test_rounded_weights_are_not_taken_to_more_bits(model, storage):
    model = converted(model, "int4")
    before = repr(model)
    for attempt in (lambda: freeze(model, storage), lambda: compare(model, run, [storage])):
        with pytest.raises(ValueError, match=r"already rounded to int4.*thaw"):
            attempt()
    assert repr(model) == before
    thaw(model)
    assert freeze(model, storage).converted


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "quantize(model)"),
        ({"storage": "int8"}, "quantize_inputs=True"),
        ({"storage": "int8", "quantize_inputs": True}, "embeddings=True"),
        ({"storage": "int8", "quantize_inputs": True, "skip": "table"}, "table.weight"),
    ],
)
def test_the_report_ends_with_the_option_that_would_gain_most(model, options, words):
    assert words in str(freeze(model, **options)).splitlines()[-1]


def test_calling_a_report_says_what_happened(model):
    with pytest.raises(TypeError, match=r"report .* not the model.*without `model =`"):
        freeze(model)(TOKENS)


def test_a_lazy_model_is_refused_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(8), nn.Linear(8, 8))
    with pytest.raises(ValueError, match="Call it once first"):
        compare(model, lambda model: model(torch.ones(1, 8)))
    assert nn.parameter.is_lazy(model[0].weight)
