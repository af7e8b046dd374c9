"""`FreezeConfig`, compact folders, exported programs and GGUF files, with transformers."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny_llama
import torch
import transformers
from conversions import assert_near, assert_same_state, converted, exported_again, reloaded, thawed
from safetensors.torch import load_file, save_file
from tiny_models import MODELS, build, inputs, logits

from xplinear import FrozenLinear
from xplinear.torch import FreezeConfig, freeze, load_state_dict, state_dict, thaw

ROOT = Path(__file__).parents[3]
OPTIONS = {"quantize_inputs": True, "embeddings": True}


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def compact(tmp_path):
    """A frozen Llama, and the folder that it was saved in."""
    build("llama").save_pretrained(tmp_path / "dense")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "dense", quantization_config=FreezeConfig("int8")
    )
    model.save_pretrained(tmp_path / "compact")
    return model, tmp_path / "compact"


@pytest.mark.parametrize("name", MODELS)
def test_loading_freezes_as_freeze_does_and_saves_compactly(name, tmp_path, monkeypatch):
    dtype = torch.bfloat16 if name in ("llama", "mixtral", "t5") else torch.float32
    dense = build(name).to(dtype)
    dense.save_pretrained(tmp_path / "dense", max_shard_size="100kB")
    wanted = type(dense).from_pretrained(tmp_path / "dense")
    skip = [key for key, _ in wanted.named_modules() if key.endswith(("attn", "attention"))][:1]
    freeze(wanted, "int8", skip=skip, **OPTIONS)
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    config = FreezeConfig("int8", skip=skip, **OPTIONS)
    model = type(dense).from_pretrained(tmp_path / "dense", quantization_config=config)
    model.save_pretrained(tmp_path / "compact", max_shard_size="40kB")
    opened, info = type(dense).from_pretrained(tmp_path / "compact", output_loading_info=True)
    assert not any(info.values())
    load_state_dict(loaded := copy.deepcopy(dense), state_dict(opened))
    for each in (model, opened, reloaded(opened)):
        assert torch.equal(logits(each, name), logits(wanted, name))
    for each in (model, opened, loaded):
        torch.testing.assert_close(state_dict(each), state_dict(wanted), rtol=0, atol=0)
    assert opened.config.quantization_config == config


def test_each_weight_is_frozen_as_it_is_read(tmp_path, monkeypatch):
    from xplinear._models.convert import freezing

    build("mixtral").save_pretrained(tmp_path)
    monkeypatch.setattr(freezing, "frozen", lambda *_: pytest.fail("it was left to the end"))
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert "frozen as int4" in repr(load(tmp_path, quantization_config=FreezeConfig("int4")))


def test_another_process_opens_it_only_with_xplinear(compact):
    model, folder = compact
    program = f"""
import sys, torch, transformers
load = lambda: transformers.AutoModelForCausalLM.from_pretrained(
    {str(folder)!r}, ignore_mismatched_sizes=True
)
try:
    load()
    sys.exit("it opened")
except ValueError as error:
    assert "import xplinear.torch" in str(error)
    import xplinear.torch
with torch.no_grad():
    print(load()(torch.tensor([[5, 6, 7]])).logits.sum().item())
"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    assert float(printed) == model(torch.tensor([[5, 6, 7]])).logits.sum().item()


def test_transformers_may_be_imported_afterwards():
    program = (
        "import sys, xplinear.torch;"
        "xplinear.torch.FreezeConfig('int8'); assert 'transformers' not in sys.modules;"
        "from transformers.quantizers import auto;"
        "assert 'xplinear' in auto.AUTO_QUANTIZER_MAPPING;"
        "assert not [each for each in sys.meta_path if 'xplinear._models' in repr(each)]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "key", ["_xplinear", "model.norm.weight", "model.layers.1.mlp.up_proj.weight.scales"]
)
@pytest.mark.parametrize("damage", [None, lambda T: T[:-1].clone(), torch.Tensor.double])
def test_a_damaged_folder(compact, key, damage):
    tensors = load_file(compact[1] / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensor = tensors.pop(key)
    save_file(tensors | ({key: damage(tensor)} if damage else {}), compact[1] / "model.safetensors")
    with pytest.raises(ValueError, match=key):
        transformers.AutoModelForCausalLM.from_pretrained(compact[1])


def test_a_folder_opens_with_another_head_or_dtype(compact):
    model, folder = compact
    tokens = inputs("llama")["input_ids"]
    body = transformers.AutoModel.from_pretrained(folder)
    assert torch.equal(body(tokens)[0], model.model(tokens)[0])
    body.save_pretrained(folder / "body")
    headed = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "body")
    assert torch.equal(headed.model(tokens)[0], body(tokens)[0])
    assert headed.score.weight.requires_grad
    wide = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    assert {parameter.dtype for parameter in wide.parameters()} == {torch.float64}
    assert_near(logits(wide, "llama").float(), logits(model, "llama"))


def test_after_thaw_it_is_saved_dense(compact, tmp_path):
    model, _ = compact
    thaw(model)
    model.save_pretrained(tmp_path / "thawed")
    assert "xplinear" not in (tmp_path / "thawed/config.json").read_text()
    assert_same_state(type(model).from_pretrained(tmp_path / "thawed"), model)


def test_its_config_may_be_given_again_and_it_may_be_dequantized(compact):
    model, folder = compact
    opened = type(model).from_pretrained(folder, config=model.config)
    assert torch.equal(logits(opened, "llama"), logits(model, "llama"))
    assert_near(logits(model.dequantize(), "llama"), logits(opened, "llama"))
    assert "frozen" not in repr(model)


def test_ties_that_no_config_declares_are_restored(compact, tmp_path):
    model, _ = compact
    model.model.layers[0].input_layernorm.weight.normal_()
    for name in ("input_layernorm", "mlp"):
        setattr(model.model.layers[1], name, getattr(model.model.layers[0], name))
    model.save_pretrained(tmp_path / "shared")
    opened, info = type(model).from_pretrained(tmp_path / "shared", output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(opened, "llama"), logits(model, "llama"))


def test_a_table_that_is_saved_only_once_it_is_frozen(tmp_path):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    tokens = {"vocab_size": 9, "pad_token_id": 0, "decoder_start_token_id": 0}
    kind, config = transformers.MarianMTModel, FreezeConfig("int8", embeddings=True)
    kind(kind.config_class(d_model=32, **sizes, **tokens)).save_pretrained(tmp_path)
    model = kind.from_pretrained(tmp_path, quantization_config=config)
    model.save_pretrained(tmp_path / "compact")
    opened = kind.from_pretrained(tmp_path / "compact")
    torch.testing.assert_close(state_dict(opened), state_dict(model), rtol=0, atol=0)


def test_adapters_train_on_it_and_load_with_it(compact, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(compact[1])
    settings = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), settings)
    with torch.enable_grad():
        logits(model, "llama").square().mean().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert not torch.allclose(logits(model, "llama"), logits(compact[0], "llama"))
    model.save_pretrained(tmp_path / "adapter")
    for kind in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        loaded = kind.from_pretrained(tmp_path / "adapter")
        assert "frozen as int8" in repr(loaded)
        assert_near(logits(loaded, "llama"), logits(model, "llama"))


def test_mistakes(tmp_path):
    with pytest.raises(ValueError, match="Valid values"):
        FreezeConfig("int3")
    with pytest.raises(TypeError, match="names of modules"):
        FreezeConfig(skip=[torch.nn.Linear])
    model = build("llama")
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    for config, words in [
        (FreezeConfig(skip="mlp"), "matches no module"),
        (FreezeConfig("int8"), r"layers\.1\.mlp\.up_proj\.weight: .*NaN"),
    ]:
        with pytest.raises(ValueError, match=words):
            type(model).from_pretrained(tmp_path, quantization_config=config)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path, quantization_config=FreezeConfig(), vocab_size=7)


@pytest.mark.parametrize("name", ["bert", "gpt2", "gpt_oss"])
def test_an_exported_model(name):
    model = converted(build(name, use_cache=False), "int8")
    program, _ = exported_again(torch.export.export(model, (), inputs(name), strict=False))
    assert "xplinear.module_attention" in str(program.graph)
    assert_near(program.module()(**inputs(name)).logits, logits(model, name))


@pytest.mark.parametrize(
    "folder", sorted(ROOT.glob("tests/stored/models*/*/")), ids=lambda p: p.name
)
def test_a_folder_that_an_earlier_release_saved(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert "frozen" in repr(model)
    wanted = torch.from_numpy(np.load(folder.with_suffix(".npy")))
    assert_near(thawed(model)(torch.tensor([[4, 0, 2]])).logits, wanted)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_gguf_example(is_tied, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT / "examples")])
    import gguf_transformers as example
    import llama

    path, tokens = str(tmp_path / "tiny.gguf"), [0, 40, 7, 200, 99, 13, 260, 5]
    tiny_llama.write(path, without=["output.weight"] * is_tied)
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    file = example.GGUFFile(np, path, False)
    load_state_dict(model := example.empty_model(file), example.weights(file, model))
    chat = llama.Llama(np, path, quantize_inputs=False)
    wanted = torch.from_numpy(chat.logits(chat.read(tokens)))
    assert_near(model(torch.tensor([tokens])).logits[0], wanted, 1e-4)
    assert "frozen as q4_k" in repr(model)

    arguments = ["hi", "--tokens=2", "--teach=the", "--steps=3", f"--save={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["example", path, *arguments])
    with torch.enable_grad():
        example.main()
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[-1]) for line in lines if line.startswith("step ")]
    assert losses[2] < losses[0]
    assert json.loads((tmp_path / "adapter_config.json").read_text())["peft_type"] == "LORA"
