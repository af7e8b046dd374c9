"""examples/chat.py and examples/lora.py on SmolLM2-135M-Instruct, against transformers."""

import llama
import lora
import numpy as np
import pytest
import tiny_llama
import torch
from array_library import namespace, to_numpy
from transformers import AutoModelForCausalLM, AutoTokenizer

MESSAGES = [{"role": "user", "content": "What is the capital of France? Café ☕ 2024"}]


@pytest.fixture(scope="module")
def expected():
    """The prompt's tokens, and their logits."""
    tokenizer = AutoTokenizer.from_pretrained(llama.MODEL)
    text = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    reference = AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype="float32")
    return tokens, reference(torch.tensor([tokens])).logits[0].detach()


def test_the_prompt_and_its_logits_equal_transformers(expected):
    (tokens, logits), model = expected, llama.Llama(namespace("numpy"), storage=None)
    assert model.vocabulary.prompt(MESSAGES) == tokens
    np.testing.assert_allclose(model.logits(model.read(tokens)), logits, atol=2e-3)


def test_int8_with_rounded_inputs_predicts_nearly_the_same(expected):
    (tokens, logits), model = expected, llama.Llama(namespace("numpy"))
    exact = logits.log_softmax(-1)
    rough = torch.from_numpy(model.logits(model.read(tokens))).log_softmax(-1)
    assert 0 < (exact.exp() * (exact - rough)).sum(-1).mean() < 0.02  # divergence in nats


def test_a_gguf_file_runs_and_trains_on_every_backend(backend, tmp_path):
    tensors, tokens = tiny_llama.write(tmp_path / "tiny.gguf"), [0, 40, 7, 200]
    model = llama.Llama(namespace(backend), str(tmp_path / "tiny.gguf"), quantize_inputs=False)
    model.next_logits(tokens[:3])
    logits = tiny_llama.logits(tensors, tokens)[-1]
    np.testing.assert_allclose(to_numpy(model.next_logits(tokens)), logits, atol=1e-4)
    examples, rng = [lora.example_of(model, 1, "hi", "yo")], np.random.default_rng(0)
    lora.add_adapters(model, 1, 4, rng)
    losses = list(lora.train(model, 1, examples, 10, 0.05, 1, rng))
    assert losses[-1] < losses[0] / 2


def test_the_command_answers(run_example):
    assert (
        "Paris" in run_example("chat.py", "What is the capital of France?", "--tokens", 12).stdout
    )


def test_trained_adapters_change_the_answer(run_example, tmp_path):
    question, answer = lora.DEMO[0]
    assert f"after:  {answer}\n" in run_example("lora.py", "--output", tmp_path).stdout
    options = "--storage", "int4", "--adapters", tmp_path / "adapters.safetensors"
    assert run_example("chat.py", question, *options).stdout == answer + "\n"
