"""A compact folder opens wherever the dense one does, and it and its config say what is so."""

import copy
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from conversions import assert_near, assert_same_state, reloaded, thawed
from safetensors.torch import load_file, save_file
from tiny_models import build, inputs, logits

from xplinear.torch import FreezeConfig, compare, freeze, quantize, state_dict, thaw

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
TOWER = SIZES | {"num_attention_heads": 2}
TEXT = TOWER | {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGES = TOWER | {"image_size": 8, "patch_size": 4}
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 16}
COMPOSITES = {
    "CLIPModel": {"text_config": TEXT, "vision_config": IMAGES},
    "Gemma3ForConditionalGeneration": {"text_config": DECODER, "vision_config": IMAGES},
    "LlavaForConditionalGeneration": {"text_config": DECODER, "vision_config": IMAGES},
    "Qwen3_5ForConditionalGeneration": {
        "text_config": DECODER | {"layer_types": ["full_attention"]},
        "vision_config": {"depth": 1, "num_heads": 2, "out_hidden_size": 32} | SIZES,
    },
}


def frozen_from(folder, kind, storage="int8", **options):
    config = FreezeConfig(storage, **options)
    return kind.from_pretrained(folder, quantization_config=config)


@pytest.fixture
def llama(tmp_path):
    build("llama").save_pretrained(tmp_path / "dense")
    return frozen_from(tmp_path / "dense", transformers.LlamaForCausalLM, "int8_rotated")


def opened(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    ("saver", "opener", "options"),
    [
        ("CLIPModel", "CLIPTextModel", {}),
        ("CLIPModel", "CLIPVisionModelWithProjection", {"projection_dim": 512}),
        ("Gemma3ForConditionalGeneration", "AutoModel", {}),
        ("LlavaForConditionalGeneration", "AutoModel", {}),
        ("LlavaForConditionalGeneration", "LlavaForConditionalGeneration", {}),
        ("Qwen3_5ForConditionalGeneration", "AutoModelForCausalLM", {}),
        ("CLIPModel", "CLIPModel", {"key_mapping": {"visual_projection": "unused"}}),
    ],
)
def test_another_class_finds_what_it_finds_in_the_dense_folder(saver, opener, options, tmp_path):
    saver, opener, settings = (
        getattr(transformers, saver),
        getattr(transformers, opener),
        COMPOSITES[saver],
    )
    saver(saver.config_class(**copy.deepcopy(settings))).save_pretrained(tmp_path / "first")
    model = frozen_from(tmp_path / "first", saver, embeddings=True)
    model.save_pretrained(tmp_path / "compact")
    thawed(model).save_pretrained(tmp_path / "dense")
    (ours, found), (theirs, wanted) = (
        opener.from_pretrained(tmp_path / name, output_loading_info=True, **options)
        for name in ("compact", "dense")
    )
    assert "frozen as int8" in repr(ours)
    assert found["missing_keys"] == wanted["missing_keys"]
    for key, values in theirs.state_dict().items():
        assert key in wanted["missing_keys"] or torch.equal(ours.state_dict()[key], values), key
    converted = json.loads(bytes(state_dict(ours)["_xplinear"].tolist()))["converted"]
    assert any(name.endswith("self_attn") for name in converted)
    assert_same_state(opened(ours, tmp_path / "again"), ours)


def test_a_head_that_the_checkpoint_lacks_stays_trainable(tmp_path):
    build("bert").save_pretrained(tmp_path)
    model = frozen_from(tmp_path, transformers.BertForSequenceClassification)
    assert model.classifier.weight.requires_grad
    assert model.bert.pooler.dense.weight.requires_grad
    assert "frozen" in repr(model.bert.encoder)


def test_a_table_that_only_the_config_ties_stays_dense(tmp_path):
    build("t5").save_pretrained(tmp_path)
    tensors = {key: T.clone() for key, T in load_file(tmp_path / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["shared.weight"].flip(0)
    save_file(tensors, tmp_path / "model.safetensors")
    model = frozen_from(tmp_path, transformers.T5ForConditionalGeneration)
    assert "frozen" in repr(model.lm_head)
    assert torch.equal(model.shared.weight, tensors["shared.weight"])
    assert_same_state(opened(model, tmp_path / "compact"), model)


@pytest.mark.parametrize("part", ["model", "model.layers.0"])
def test_what_was_thawed_is_not_rounded_again(llama, part, tmp_path):
    thaw(llama.get_submodule(part))
    llama.model.layers[0].mlp.up_proj.weight.data.normal_()
    for name, model in {"whole": llama, "body": llama.model}.items():
        assert_same_state(opened(model, tmp_path / name), model)


def test_a_given_state_dict_is_saved(llama, tmp_path):
    state, key = llama.state_dict(), "model.layers.0.mlp.up_proj.weight"
    state[key], state["model.norm.weight"] = torch.randn(96, 64), torch.randn(64)
    loaded = opened(llama, tmp_path / "given", state_dict=dict(state))
    assert all(torch.equal(loaded.state_dict()[key], state[key]) for key in state)
    assert "frozen" in repr(loaded.model.layers[1])
    assert_same_state(opened(llama, tmp_path / "own"), llama)


@pytest.mark.parametrize("copied", [copy.deepcopy, reloaded])
def test_the_saved_config_follows_a_second_freeze(llama, copied, tmp_path):
    freeze(model := copied(llama), "int4", quantize_inputs=True)
    loaded = opened(model, tmp_path / "again")
    assert loaded.config.quantization_config == FreezeConfig("int4", quantize_inputs=True)
    assert_near(logits(loaded, "llama"), logits(model, "llama"), 0)
    assert llama.config.quantization_config == FreezeConfig("int8_rotated")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_checkpoint_stays_mapped(llama, tmp_path):
    plain = type(llama).from_pretrained(tmp_path / "dense")
    freeze(plain, "int8")
    loaded = opened(llama, tmp_path / "compact")
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert_same_state(loaded, llama)


def test_a_folder_is_pushed_as_it_is_saved(llama, tmp_path, monkeypatch):
    def upload(model, folder, *args, **kwargs):
        pushed.append((folder / "config.json").read_text())

    pushed = []
    for name in ("hf_api", "create_and_tag_model_card"):
        monkeypatch.setattr(transformers.modeling_utils, name, mock.Mock())
    monkeypatch.setattr(type(llama), "_upload_modified_files", upload)
    llama.save_pretrained(tmp_path / "pushed", push_to_hub=True)
    llama.save_pretrained(tmp_path / "saved")
    assert pushed == [(tmp_path / "saved/config.json").read_text()]


def test_a_tie_to_a_module_outside_the_frozen_part_is_named_on_saving(tmp_path):
    model = build("llama")
    quantize(model.model)
    with pytest.raises(RuntimeError, match="freeze the whole model"):
        model.save_pretrained(tmp_path)
    assert_same_state(opened(quantize(model), tmp_path), model)


def test_compare_leaves_none_of_the_hooks_that_a_first_call_installs():
    def run(model):
        return model(**inputs("bert"), output_hidden_states=True).hidden_states

    model = build("bert", num_hidden_layers=1)
    assert 0 < compare(model, run, "int8")["int8"].error < 0.05
    assert len(run(model)) == 2
