"""`xplinear.torch` on small random models of transformers."""

import copy
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
from conversions import (
    CONVERSIONS,
    assert_near,
    assert_same_state,
    converted,
    reloaded,
    saved,
    thawed,
)
from tiny_models import DECODERS, MODELS, VOCABULARY, build, inputs, logits
from transformers.activations import ACT2CLS, ACT2FN

from xplinear import FrozenLinear
from xplinear._models import migrations
from xplinear._models.convert import attention
from xplinear.torch import accelerate, freeze, thaw

each_model = pytest.mark.parametrize("name", MODELS)
exact_and_rounded = pytest.mark.parametrize("how", ["accelerate", "int8"])


@pytest.fixture
def attention_calls(monkeypatch):
    calls, original = [], attention.attention

    def recording(*operands, **options):
        calls.append(options)
        return original(*operands, **options)

    monkeypatch.setattr(attention, "attention", recording)
    return calls


@each_model
@pytest.mark.parametrize("how", CONVERSIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.inference_mode()
def test_padded_batches_agree(name, how, dtype, attention_calls, monkeypatch):
    # A rounding may change which experts are chosen, unless all are.
    is_exact = dtype == torch.float32 and how != "int4"
    every_expert = {"num_experts_per_tok": 4} if "num_local_experts" in MODELS[name][1] else {}
    model = build(name, **({} if is_exact else every_expert)).to(dtype)
    twin = copy.deepcopy(model)
    assert CONVERSIONS[how][0](twin).left == {}
    expected = logits(model if how in ("accelerate", "freeze") else thawed(twin), name)
    assert not attention_calls
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    assert_near(logits(twin, name), expected, 5e-2 if how == "int4" else 1e-5)
    assert len(attention_calls) >= 2
    assert {options["quantize_inputs"] for options in attention_calls} == {how == "int4"}


@pytest.mark.parametrize("name", ["bert", "llama", "gpt_oss"])
@torch.inference_mode()
def test_padding_reaches_attention_as_a_mask_that_it_can_skip(name, attention_calls):
    model = build(name)
    is_token = torch.arange(128) >= torch.tensor([[0], [100]])
    batch = {"input_ids": torch.arange(256).view(2, 128) % VOCABULARY, "attention_mask": is_token}
    assert_near(converted(model, "accelerate")(**batch).logits, model(**batch).logits)
    assert len(attention_calls) == 2
    for options in attention_calls:
        assert not options["mask"][1, :, 100:, :100].any()


@each_model
def test_accelerated_models_have_the_same_gradients(name):
    model = build(name)
    twin = converted(model, "accelerate")
    for each in (model, twin):
        each.train()
        torch.manual_seed(2)  # most of them have dropout
        logits(each, name).square().mean().backward()
    gradients = [
        torch.cat([p.grad.flatten() for p in each.parameters() if p.grad is not None])
        for each in (twin, model)
    ]
    assert_near(*gradients, 1e-4)


@pytest.mark.parametrize("name", [*DECODERS, "t5"])
@exact_and_rounded
@pytest.mark.parametrize(
    ("rows", "options"),
    [(3, {}), (1, {}), (1, {"cache_implementation": "static"}), (3, {"num_beams": 2})],
    ids=["padded", "alone", "static cache", "beams"],
)
def test_generation(name, how, rows, options):
    twin = converted(build(name), how)
    batch = {key: inputs(name)[key][:rows] for key in ("input_ids", "attention_mask")}
    options = options | {"max_new_tokens": 4, "output_logits": True, "do_sample": False}
    ours, theirs = (
        each.generate(**batch, **options, return_dict_in_generate=True)
        for each in (twin, thawed(twin))
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_near(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_several_tokens_after_a_cache(name):
    model, tokens = build(name), inputs(name)["input_ids"]
    twin = converted(model, "accelerate")
    cache = twin(tokens[:, :6], use_cache=True).cache
    assert_near(twin(tokens[:, 6:], cache=cache).logits, model(tokens).logits[:, 6:])


@each_model
@exact_and_rounded
def test_saving_loses_nothing(name, how, tmp_path):
    twin = converted(build(name), how)
    twin.save_pretrained(tmp_path)
    loaded = type(twin).from_pretrained(tmp_path)
    assert_same_state(twin, loaded)
    assert "xplinear" not in (tmp_path / "config.json").read_text()
    assert torch.equal(logits(reloaded(twin), name), logits(twin, name))


@each_model
def test_loading_into_a_frozen_model_and_casting_it(name):
    model = build(name)
    twin = converted(model, "int8")
    for parameter in model.parameters():
        parameter.data *= 1.1
    twin.load_state_dict(model.state_dict())
    assert_same_state(twin, converted(model, "int8"))
    assert_near(logits(twin.double(), name).float(), logits(thawed(twin).float(), name))
    assert twin.dtype == torch.float64
    assert twin.num_parameters() == model.num_parameters()


def test_a_pickled_model_runs_in_a_new_process(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(saved(twin := converted(build("llama"), "int8")))
    program = (
        "import sys, torch; model = torch.load(sys.argv[1], weights_only=False);"
        "print(model(torch.tensor([[5, 6, 7]])).logits.sum().item())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, path])
    assert float(printed) == twin(torch.tensor([[5, 6, 7]])).logits.sum().item()


def test_the_private_names_in_saved_models_stay():
    """A stored file could not show it, since it would also name transformers' own."""
    pickled = pickle.dumps([converted(build(name), "int8") for name in ("gpt2", "mixtral")], 2)
    named = {word for code, word, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert {word.removeprefix("xplinear._models.") for word in named if "xplinear." in word} == {
        "convert.activations FrozenActivation",
        "convert.attention ConfigView",
        "convert.modules _blank",
        *(f"convert.modules Converted{kind}" for kind in ("Linear", "Conv1D", "Table", "Experts")),
        "weights.frozen restored",
    }


def test_every_name_of_an_earlier_release_still_loads():
    for module, names in migrations._MOVED.items():
        for name in names:
            assert callable(pickle.loads(f"cxplinear._models.{module}\n{name}\n.".encode()))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "mixtral", "gpt_oss"])
@exact_and_rounded
@torch.no_grad()
def test_it_compiles_to_one_graph(name, how):
    torch.compiler.reset()
    twin = converted(build(name), how)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    assert_near(logits(compiled, name), logits(twin, name))


@exact_and_rounded
@torch.no_grad()
def test_torchs_own_encoder_compiles_to_one_graph(how):
    layer, X = torch.nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), torch.randn(2, 5, 64)
    twin = converted(torch.nn.TransformerEncoder(layer, 2).eval(), how)
    assert_near(torch.compile(twin, fullgraph=True, backend="aot_eager")(X), twin(X))


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "mixtral"])
def test_resizing_the_token_table(name, tmp_path):
    twin = converted(build(name), "int8")
    before = logits(twin, name)
    twin.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    assert_near(logits(twin, name)[..., :VOCABULARY], before)
    twin.save_pretrained(tmp_path)
    assert_same_state(twin, type(twin).from_pretrained(tmp_path))
    assert freeze(twin, "int8").left == {}


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_attention_weights_are_still_returned(name):
    model = build(name)
    twin = converted(model, "accelerate")
    for each in (model, twin):
        each.set_attn_implementation("eager")
    ours, theirs = (each(**inputs(name), output_attentions=True) for each in (twin, model))
    assert_near(torch.stack(ours.attentions), torch.stack(theirs.attentions))


def test_attention_that_is_left(attention_calls):
    eager = build("llama", attn_implementation="eager")
    assert "eager attention was chosen" in accelerate(eager).left["model.layers.0.self_attn"]
    logits(eager, "llama")
    assert not attention_calls
    model = build("llama")
    sharing_its_config = type(model)(model.config)
    accelerate(model, skip=["*.0.self_attn"])
    logits(sharing_its_config, "llama")
    logits(model, "llama")
    assert len(attention_calls) == 1


@pytest.mark.parametrize("name", ["bert", "mixtral"])
def test_forwards_that_were_wrapped_still_work_after_thaw(name):
    freeze(model := build(name), "int8", embeddings=True)
    wanted = logits(model, name)
    for module in model.modules():
        module.forward = module.forward  # as a wrapper keeps it
    thaw(model)
    assert_near(logits(model, name), wanted)


def test_a_name_for_attention_is_one_for_masks_too():
    from transformers import AttentionMaskInterface

    config = converted(build("llama"), "accelerate").model.layers[0].self_attn.config
    assert AttentionMaskInterface()[config._attn_implementation] is AttentionMaskInterface()["sdpa"]


@pytest.mark.parametrize("name", ["bert", "vit", "llama", "mixtral"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.filterwarnings("ignore::FutureWarning")  # the tracer reads deprecated properties
@torch.no_grad()
def test_an_accelerated_model_traces(name):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = converted(build(name, use_cache=False), "accelerate")

        def forward(self, first):
            return self.model(first).logits

    first = next(iter(inputs(name).values()))
    traced = torch.jit.trace(Logits(), first, check_trace=False)
    assert_near(traced(first.flip(0)), build(name)(first.flip(0)).logits)


@pytest.mark.parametrize("name", ACT2CLS)
def test_each_activation_keeps_its_values_on_a_large_tensor(name):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), ACT2FN[name])
    X = torch.linspace(-12, 12, 1 << 20, requires_grad=True)
    expected = model[1](X)
    accelerate(model)
    torch.testing.assert_close(found := model[1](X), expected)
    known = "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu", "swish"
    assert ("KernelActivation" in type(found.grad_fn).__name__) == (name in known)
    with torch.no_grad():
        torch.testing.assert_close(model[1](X), expected)


@pytest.mark.parametrize(("name", "is_spelled"), [("gelu_new", True), ("gelu", False)])
def test_an_activation_of_several_operations_takes_the_kernel_sooner(name, is_spelled):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), ACT2FN[name])
    accelerate(model)
    assert ("KernelActivation" in type(model(torch.ones(2)).grad_fn).__name__) == is_spelled


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["gelu_new", "gelu", "gelu_pytorch_tanh", "silu"])
def test_a_programs_activations_have_the_models_bits_at_any_size(name, strict):
    model = torch.nn.Sequential(torch.nn.Linear(64, 1024), ACT2FN[name])
    X, rows = torch.randn(1024, 64), [{0: torch.export.Dim("rows")}]
    accelerate(model)
    assert "xplinear" not in torch.export.export(model, (X,), strict=strict).graph_module.code
    freeze(model, "int8")
    program = torch.export.export(model, (X,), dynamic_shapes=rows, strict=strict).module()
    for each in (X, X[:3]):
        assert torch.equal(program(each), model(each))
