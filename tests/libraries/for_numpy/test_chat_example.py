"""examples/chat.py and examples/lora.py, on a small made-up model."""

import io
import json
import sys

import chat
import llama
import lora
import numpy as np
import pytest
import tiny_llama
import vocabulary
from array_library import namespace
from reference import random

PROMPT = [0, 40, 7, 200, 99, 13, 260, 5]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    return str(path), tiny_llama.write(path)


@pytest.fixture
def model(made):
    return llama.Llama(namespace("numpy"), made[0], quantize_inputs=False)


@pytest.fixture
def run(monkeypatch, capsys):
    def run(example, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        piped = io.TextIOWrapper(io.BytesIO(typed.encode()), "cp1252")  # as on Windows
        monkeypatch.setattr(sys, "stdin", piped)
        example.main()
        return capsys.readouterr()

    return run


def test_logits_follow_the_formulas_whatever_the_cache_holds(made, model, monkeypatch):
    expected = tiny_llama.logits(made[1], PROMPT)
    np.testing.assert_allclose(model.logits(model.read(PROMPT)), expected, atol=1e-4)
    monkeypatch.setattr(llama, "_READ_AT_ONCE", 3)
    for tokens in (PROMPT, PROMPT[:2], PROMPT[:3], PROMPT, [*PROMPT[:4], 9, 9], [5, *PROMPT]):
        expected = tiny_llama.logits(made[1], tokens)[-1]
        np.testing.assert_allclose(model.next_logits(tokens), expected, atol=1e-4)


def test_rounded_inputs_give_nearly_those_logits(made):
    model, expected = llama.Llama(namespace("numpy"), made[0]), tiny_llama.logits(made[1], PROMPT)
    error = np.linalg.norm(model.logits(model.read(PROMPT)) - expected)
    assert error < 0.03 * np.linalg.norm(expected)


def test_generation_is_greedy_and_stops_at_an_end_token_or_the_context(made, model):
    expected = list(PROMPT)
    for _ in range(5):
        expected.append(int(tiny_llama.logits(made[1], expected)[-1].argmax()))
    assert PROMPT + list(model.generate(PROMPT, 5)) == expected
    assert len(list(model.generate([7] * (tiny_llama.CONTEXT - 1), 5))) == 2
    first, again, other = (list(model.generate(PROMPT, 8, 2.0, seed)) for seed in (0, 0, 1))
    assert first == again != other
    model.vocabulary.ends.add(expected[len(PROMPT)])
    assert list(model.generate(PROMPT, 5)) == []


def test_the_tokenizer_and_template_come_from_the_file(model):
    tokens = model.vocabulary.prompt([{"role": "user", "content": "12 the"}])
    pieces = ["<s>", "u", ":", "1", "2", "Ġthe", "<|im_end|>", "a", ":"]
    assert [tiny_llama.TOKENS[token] for token in tokens] == pieces
    text = " naïve 東京 🙂"
    assert "".join(model.vocabulary.stream(model.vocabulary.encode(text))) == text


def test_sentence_pieces_merge_by_score_and_fall_back_to_bytes():
    tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    fields = {"model": "llama", "tokens": tokens, "scores": [0] * 7 + [-3, -1, -2]}
    fields |= {"token_type": [3, 6, 6] + [1] * 7, "bos_token_id": 0}
    words = vocabulary.from_metadata({f"tokenizer.ggml.{key}": v for key, v in fields.items()})
    found = words.encode("abc é")
    assert [tokens[token] for token in found] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert "".join(words.stream(found)) == "abc é"


def test_a_long_conversation_forgets_its_oldest_turns(model):
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": str(index) * 15} for index, role in enumerate(roles)]
    assert len(chat.fitted_prompt(model, messages, 10)) <= tiny_llama.CONTEXT - 10
    assert [message["content"][0] for message in messages] == list("0345")
    with pytest.raises(SystemExit, match="--context"):
        chat.fitted_prompt(model, [{"role": "user", "content": "x" * 100}], 10)


def test_the_command_answers_a_message_or_each_typed_line(made, model, run):
    def reply(messages):
        prompt = model.vocabulary.prompt(messages)
        return "".join(model.vocabulary.stream(model.generate(prompt, 6)))

    messages = [{"role": "user", "content": "the 空"}]
    messages += [{"role": "assistant", "content": reply(messages)}, messages[0]]
    options = "--tokens", 6, "--float-inputs"
    printed = run(chat, made[0], "the", "空", *options)
    assert printed.out == messages[1]["content"] + "\n"
    assert "Loading" in printed.err
    printed = run(chat, "--model", made[0], *options, typed="the 空\r\n\nthe 空\n")
    assert printed.out == f"{messages[1]['content']}\n{reply(messages)}\n"


def test_files_that_cannot_run_are_named(made, run, tmp_path):
    tiny_llama.write(tmp_path / "other.gguf", "gpt2")
    tiny_llama.write(tmp_path / "holed.gguf", without=["blk.1.ffn_up.weight"])
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "holed.gguf").read_bytes()[:20_000])
    (tmp_path / "text.gguf").write_text("no model")
    problems = {"other": "architecture='gpt2'", "holed": "lacks the tensor blk.1.ffn_up"}
    for name in ("other", "holed", "cut", "text", "absent"):
        with pytest.raises(SystemExit, match=f"{name}.gguf .*{problems.get(name, 'cannot be')}"):
            run(chat, tmp_path / f"{name}.gguf", "hello")
    with pytest.raises(SystemExit, match="holds no adapters"):
        run(chat, made[0], "hello", "--adapters", tmp_path / "text.gguf")
    with pytest.raises(SystemExit, match=r"needs.*prompt.*on each line"):
        run(lora, "--data", tmp_path / "text.gguf")


def test_loras_loss_is_the_models_and_its_gradients_are_the_slopes(made, model):
    batch = [lora.example_of(model, 0, *pair) for pair in [("hi", "yo"), ("the end", "of it")]]
    adapters = lora.add_adapters(model, 0, 2, np.random.default_rng(0))
    prompt = model.vocabulary.prompt([{"role": "user", "content": "hi"}])
    logits = tiny_llama.logits(made[1], prompt + batch[0].answer)[len(prompt) - 1 : -1]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(3), batch[0].answer]
    assert lora.loss_and_gradients(model, 0, batch[:1])[0] == pytest.approx(losses.mean(), 1e-4)

    for adapter in adapters.values():
        adapter.B = random(adapter.B.shape) / 4
    alone = [lora.loss_and_gradients(model, 0, [example])[0] for example in batch]
    loss, gradients = lora.loss_and_gradients(model, 0, batch)
    assert loss == pytest.approx(np.average(alone, weights=[len(e.answer) for e in batch]), 1e-4)
    assert len(gradients) == 2 * len(adapters) == 16
    for (adapter, name), gradient in gradients.items():
        start, size, ends = getattr(adapter, name), np.linalg.norm(gradient), []
        for step in (0.02, -0.02, 0):
            setattr(adapter, name, start + step / size * gradient)
            ends.append(lora.loss_and_gradients(model, 0, batch)[0])
        assert (ends[0] - ends[1]) / 0.04 == pytest.approx(size, rel=0.02, abs=1e-4)


def test_lora_teaches_a_reply_that_chat_then_gives(made, run, tmp_path):
    line = json.dumps({"prompt": "who?", "reply": "Pim"}) + "\n"
    (tmp_path / "pairs.jsonl").write_text(line, "utf-8-sig")  # as some editors on Windows save it
    options = "--data", tmp_path / "pairs.jsonl", "--output", tmp_path, "--rate", 0.05
    assert "after:  Pim\n" in run(lora, "--model", made[0], *options).out
    adapters = tmp_path / "adapters.safetensors"
    assert run(chat, made[0], "who?", "--adapters", adapters).out == "Pim\n"
