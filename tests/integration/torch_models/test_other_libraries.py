"""Converted models under peft and sentence-transformers, and in the example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from conversions import assert_near, converted, thawed
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense
from tiny_models import build, inputs, logits

from xplinear import FrozenLinear
from xplinear.torch import FreezeConfig, compare, freeze, quantize, thaw

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["Knead the dough.", "The last train to the coast is late again tonight."]


def with_lora(model, name):
    torch.manual_seed(3)
    settings = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=name == "gpt2")
    return peft.get_peft_model(model, settings)


def train(model, name):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for _ in range(4):
        optimizer.zero_grad()
        (loss := model(**inputs(name), labels=inputs(name)["input_ids"]).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("freezes_first", [True, False])
def test_lora_trains_on_a_frozen_base(name, freezes_first, tmp_path):
    base = converted(build(name), "int8")
    plain = with_lora(thawed(base), name)
    ours = with_lora(base if freezes_first else build(name), name)
    report = freeze(ours, "int8")
    assert set(report.left.values()) == {"it is an adapter, which stays trainable"}
    losses = train(ours, name)
    assert losses == pytest.approx(train(plain, name), rel=1e-4)
    assert losses[-1] < losses[0]

    trained = logits(ours, name)
    ours.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(converted(build(name), "int8"), tmp_path)
    assert_near(logits(loaded, name), trained)
    with pytest.raises(RuntimeError, match="thaw"):
        loaded.merge_and_unload()
    thaw(ours)
    assert_near(logits(ours.merge_and_unload(), name), trained)


def test_lora_with_gradient_checkpointing():
    ours, plain = (base := converted(build("llama"), "int8")), thawed(base)
    ours.activation_checkpointing_enable()
    ours, plain = (with_lora(each, "llama").train() for each in (ours, plain))
    assert train(ours, "llama") == pytest.approx(train(plain, "llama"), rel=1e-4)


def test_preparing_and_saving_an_adapter_expand_nothing(tmp_path, monkeypatch):
    base = converted(build("llama").bfloat16(), "int4")
    monkeypatch.setattr(FrozenLinear, "thaw", lambda _: pytest.fail("a weight was expanded"))
    model = with_lora(peft.prepare_model_for_kbit_training(base), "llama")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    train(model, "llama")
    model.save_pretrained(tmp_path)
    by_hand = {key: value for key, value in model.state_dict().items() if "lora_" in key}
    assert len(by_hand) == len(load_file(tmp_path / "adapter_model.safetensors"))
    other = converted(build("llama").bfloat16(), "int4").float()
    other.load_adapter(tmp_path)
    assert_near(logits(other, "llama"), logits(model, "llama"))
    other.save_pretrained(tmp_path / "again")


@pytest.mark.filterwarnings("ignore:Model with `tie_word_embeddings=True`")
def test_an_adapter_that_saves_the_table_has_its_values(tmp_path):
    base = converted(build("llama"), "int8")
    with_lora(base, "llama").save_pretrained(tmp_path, save_embedding_layers=True)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(tensors["base_model.model.model.embed_tokens.weight"], base.lm_head.weight)


def test_dora_says_that_it_expands_the_weights():
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], use_dora=True)
    model = peft.get_peft_model(converted(build("llama"), "int8"), settings)
    with pytest.warns(UserWarning, match=r"layers\.\*\.self_attn\.q_proj' is frozen"):
        [logits(model, "llama") for _ in range(16)]


def test_models_that_read_or_write_their_weights_name_the_module():
    sizes = {"vocab_size": 20, "hidden_size": 32, "num_hidden_layers": 2}
    tokens = torch.tensor([[3, 4, 5]])
    mamba = converted(transformers.MambaModel(transformers.MambaConfig(**sizes)).eval(), "int8")
    with pytest.warns(UserWarning, match=r"layers\.\*\.mixer\.dt_proj' is frozen"):
        [mamba(tokens) for _ in range(16)]
    mamba(tokens)
    config = transformers.RwkvConfig(**sizes, rescale_every=1)
    rwkv = converted(transformers.RwkvModel(config).eval(), "int8")
    with pytest.raises(RuntimeError, match=r"blocks\.0\.attention\.output\.weight: .*skip"):
        rwkv(tokens)


def test_trainer_with_checkpoints_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("train_on_ranks.py")
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, rank]) for rank in "01"]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    saved = load_file(tmp_path / "checkpoint-3/adapter_model.safetensors")
    torch.testing.assert_close(saved, first, rtol=0, atol=0)
    assert all(value.any() for key, value in saved.items() if "lora_B" in key)


def test_sentence_transformers(tmp_path):
    model = SentenceTransformer(ENCODER, device="cpu")
    before = model.encode(SENTENCES)
    assert freeze(model, "int8", quantize_inputs=True).left == {}
    assert (model.encode(SENTENCES) * before).sum(1).min() > 0.999
    model.save(str(tmp_path))
    loaded = SentenceTransformer(str(tmp_path), device="cpu")
    assert (loaded.encode(SENTENCES) * before).sum(1).min() > 0.999


def test_a_sentence_encoder_with_a_dense_module():
    model = SentenceTransformer(ENCODER, device="cpu").append(Dense(384, 32))
    wanted = model.encode(SENTENCES, convert_to_tensor=True)
    assert freeze(model).left == {}
    assert_near(model.encode(SENTENCES, convert_to_tensor=True), wanted, 1e-4)


def test_a_compact_sentence_encoder(tmp_path):
    wanted = SentenceTransformer(ENCODER, device="cpu").encode(SENTENCES)
    config = FreezeConfig("int8", quantize_inputs=True, embeddings=True)
    model = SentenceTransformer(ENCODER, device="cpu", model_kwargs={"quantization_config": config})
    found = model.encode(SENTENCES)
    assert (found * wanted).sum(1).min() > 0.999
    model.save(str(tmp_path))
    assert (tmp_path / "model.safetensors").stat().st_size < 26e6
    assert (SentenceTransformer(str(tmp_path), device="cpu").encode(SENTENCES) == found).all()
    for source, options in ((ENCODER, {"quantization_config": config}), (str(tmp_path), {})):
        extract = transformers.pipeline("feature-extraction", source, model_kwargs=options)
        assert "frozen as int8" in repr(extract.model)
        mean = torch.tensor(extract(SENTENCES[0]))[0].mean(0)
        assert torch.cosine_similarity(mean, torch.tensor(wanted[0]), 0) > 0.999


def run_in(folder, program):
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-c", program]
    return subprocess.check_output(
        command, cwd=folder, env=os.environ | paths, text=True, timeout=900
    )


def test_quantized_models_save_compactly_and_reload_with_the_same_bits(tmp_path):
    encoder = SentenceTransformer(ENCODER, device="cpu").append(Dense(384, 32))
    reranker = CrossEncoder(ENCODER, device="cpu")
    extractor = transformers.pipeline("feature-extraction", ENCODER)
    cost = compare(encoder, lambda model: model.encode(SENTENCES), "int8_rotated")["int8_rotated"]
    assert cost.least_cosine > 0.999
    quantize(encoder).save(str(tmp_path / "encoder"))
    quantize(reranker).save(str(tmp_path / "reranker"))
    quantize(extractor.model)
    extractor.save_pretrained(tmp_path / "extractor")
    for folder in tmp_path.iterdir():
        assert (folder / "model.safetensors").stat().st_size < 26e6
    results = (
        f"[encoder.encode({SENTENCES}).tolist(), reranker.predict([{SENTENCES}]).tolist(), "
        "extractor('Hi')]"
    )
    program = f"""
import xplinear.torch, transformers, sentence_transformers as st
encoder, reranker = st.SentenceTransformer("encoder"), st.CrossEncoder("reranker")
extractor = transformers.pipeline("feature-extraction", "extractor")
assert all("frozen" in repr(list(each.modules())) for each in (encoder, reranker, extractor.model))
print({results})
"""
    printed = run_in(tmp_path, program)
    assert printed.splitlines()[-1] == str(eval(results))


def test_the_example(tmp_path):
    (texts := tmp_path / "texts.txt").write_text("\n".join(SENTENCES), "utf-8")
    example = Path(__file__).parents[3] / "examples/accelerate.py"
    command = [sys.executable, example, ENCODER, texts, "--save", tmp_path / "saved"]
    printed = subprocess.check_output(command, encoding="utf-8")
    assert re.search(r"int8_rotated +\S+% +0\.999", printed), printed
    assert (tmp_path / "saved/model.safetensors").stat().st_size < 26e6


def test_the_snippets_that_download(tmp_path):
    """They are fenced as `py`, which the tests of the pages leave to this one."""
    text = (Path(__file__).parents[3] / "docs/torch.md").read_text("utf-8")
    run_in(tmp_path, "\n".join(re.findall(r"^```py\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    assert list(tmp_path.glob("*/model.safetensors"))
