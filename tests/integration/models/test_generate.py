"""examples/generate.py against transformers."""

import generate
import numpy as np
import pytest
import torch
from array_library import namespace
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

PROMPTS = [generate.DEMO, "In 1969, two astronauts", "Café ☕ menu:"]


def greedy(reference, prompt, count):
    tokens = torch.tensor([prompt])
    output = reference.generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False
    )
    return [t for t in output[0, len(prompt) :].tolist() if t != reference.config.eos_token_id]


@pytest.fixture(scope="module")
def reference():
    return AutoModelForCausalLM.from_pretrained(generate.MODEL)


@pytest.fixture(scope="module")
def model():
    return generate.GPT2(namespace("numpy"))


def test_greedy_tokens_equal_transformers(backend, reference):
    model = generate.GPT2(namespace(backend))
    # JAX compiles anew for every length of the cache.
    prompts, count = (PROMPTS[:1], 6) if backend == "jax" else (PROMPTS, 30)
    for text in prompts:
        prompt = model.tokenizer.encode(text).ids
        assert list(model.generate(prompt, count)) == greedy(reference, prompt, count)


def test_an_empty_prompt_starts_a_new_text(model, reference):
    assert list(model.generate([], 8)) == greedy(reference, [model.end], 8)


def test_the_end_token_stops_the_text(model, reference):
    prompt = model.tokenizer.encode("Follow @dailynews on Twitter and like us on Facebook.").ids
    expected = greedy(reference, prompt, 20)
    assert len(expected) < 20
    assert list(model.generate(prompt, 20)) == expected


@pytest.mark.parametrize("length", [13, 16, 40])
def test_a_full_context_continues_from_its_last_half(model, tmp_path, length):
    torch.manual_seed(0)
    sizes = {"n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 3}
    config = GPT2Config(**sizes, initializer_range=0.5, tie_word_embeddings=False)
    small = GPT2LMHeadModel(config).eval()
    small.save_pretrained(tmp_path)
    model.tokenizer.save(str(tmp_path / "tokenizer.json"))
    prompt = list(range(100, 100 + length))
    expected, seen = [], prompt[-16:]
    for _ in range(25):
        expected.append(int(small(torch.tensor([seen])).logits[0, -1].argmax()))
        seen = [*seen[-7:], expected[-1]] if len(seen) == 16 else [*seen, expected[-1]]
    assert list(generate.GPT2(namespace("numpy"), str(tmp_path)).generate(prompt, 25)) == expected


@pytest.mark.parametrize(("storage", "share"), [("bfloat16", 0.51), ("int8", 0.29)])
def test_smaller_storage_predicts_nearly_the_same(model, storage, share):
    small = generate.GPT2(namespace("numpy"), storage=storage)
    tokens = model.tokenizer.encode(" ".join(PROMPTS)).ids
    exact, rough = (
        torch.from_numpy(m.head(m.read(tokens, m.new_caches(len(tokens))))).log_softmax(-1)
        for m in (model, small)
    )
    assert 0 < (exact.exp() * (exact - rough)).sum(-1).mean() < 0.02  # divergence in nats
    assert small.frozen_bytes < share * model.frozen_bytes


def test_sampling_follows_its_seed(model):
    first, again, other = (list(model.generate([464], 8, 1.0, seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_characters_split_across_tokens_are_streamed_whole(model):
    text = " naïve 東京 🙂🙂 done"
    tokens = model.tokenizer.encode(text).ids
    pieces = list(generate.stream_text(model.tokenizer, tokens))
    assert "".join(pieces) == text
    assert 0 < np.mean([piece == "" for piece in pieces]) < 0.5


def test_the_command_prints_the_prompt_and_its_continuation(run_example, model, reference):
    done = run_example("generate.py", PROMPTS[2], "--tokens", 10)
    tokens = greedy(reference, model.tokenizer.encode(PROMPTS[2]).ids, 10)
    assert done.stdout == PROMPTS[2] + model.tokenizer.decode(tokens) + "\n"


@pytest.mark.parametrize(
    "option", ["--tokens=0", "--temperature=-1", "--temperature=nan", "--seed=-1", "--storage=int2"]
)
def test_a_bad_option_is_named(run_example, option):
    done = run_example("generate.py", option)
    assert done.returncode != 0
    assert option.split("=")[0] in done.stderr.splitlines()[-1]
