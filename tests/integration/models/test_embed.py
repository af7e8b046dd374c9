"""examples/embed.py against transformers."""

import json
import shutil

import embed
import numpy as np
import pytest
import torch
from array_library import namespace, to_numpy
from pretrained import Checkpoint
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

SENTENCES = [*embed.DEMO, "Hi", "Crème brûlée in 東京 costs ¥900 🍮", "tab\tand\nnewline"]


def reference(sentences, source=embed.MODEL):
    tokenizer = AutoTokenizer.from_pretrained(embed.MODEL)
    batch = tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.inference_mode():
        states = AutoModel.from_pretrained(source, dtype=torch.float32)(**batch).last_hidden_state
    total = (states * batch["attention_mask"][..., None]).sum(dim=1)
    return torch.nn.functional.normalize(total).numpy()


def assert_matches(vectors, expected):
    np.testing.assert_allclose(to_numpy(vectors), expected, rtol=0, atol=1e-4, strict=True)


def ranking(done):
    assert done.returncode == 0, done.stderr
    return [tuple(line.split(maxsplit=1)) for line in done.stdout.splitlines()]


@pytest.fixture(scope="module")
def encoder():
    return embed.Encoder(namespace("numpy"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Checkpoint(embed.MODEL).folder, tmp_path / "model")


def test_matches_transformers(backend):
    xp = namespace(backend)
    vectors = embed.Encoder(xp)(SENTENCES)
    assert type(vectors) is type(xp.zeros(1))
    assert_matches(vectors, reference(SENTENCES))


def test_one_sentence_needs_no_mask(encoder):
    assert_matches(encoder(SENTENCES[:1]), reference(SENTENCES[:1]))


def test_long_sentences_are_cut_with_a_note_and_batches_keep_their_order(encoder, capsys):
    sentences = [" ".join(SENTENCES[: 1 + index % 5] * index) for index in range(1, 13)]
    sentences.insert(3, "Rivers run to the sea. " * 400)
    vectors = encoder(sentences)
    assert "only the first 256 tokens of 'Rivers run" in capsys.readouterr().err
    assert_matches(vectors, reference(sentences))


def test_a_folder_of_bfloat16_weights_with_a_prefix(folder):
    tensors = load_file(folder / "model.safetensors")
    rounded = {f"bert.{name}": tensor.bfloat16() for name, tensor in tensors.items()}
    del rounded["bert.embeddings.position_ids"]
    save_file(rounded, folder / "model.safetensors", {"format": "pt"})
    vectors = embed.Encoder(namespace("numpy"), str(folder))(SENTENCES)
    assert_matches(vectors, reference(SENTENCES, folder))


@pytest.mark.parametrize(
    ("key", "value"),
    [("model_type", "mpnet"), ("position_embedding_type", "relative_key"), ("hidden_act", "mish")],
)
def test_another_architecture_is_refused(folder, key, value):
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(SystemExit, match=f"{key}='{value}'"):
        embed.Encoder(namespace("numpy"), str(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(SystemExit, match=f"{name} cannot be read"):
        embed.Encoder(namespace("numpy"), str(folder))
    (folder / name).unlink()
    with pytest.raises(SystemExit, match=rf"lacks \['{name}'\]"):
        embed.Encoder(namespace("numpy"), str(folder))


def test_the_command_ranks_on_the_kernel_route(run_example):
    done = run_example("embed.py", *embed.DEMO)
    query, *vectors = reference(embed.DEMO)
    expected = sorted(zip(vectors @ query, embed.DEMO[1:], strict=True), reverse=True)
    assert [text for _, text in ranking(done)] == [text for _, text in expected]
    scores = [float(score) for score, _ in ranking(done)]
    assert scores == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert "route:   kernel," in done.stderr


def test_a_file_from_windows_ranks_like_arguments(run_example, tmp_path):
    query, *sentences = SENTENCES[:-1]
    path = tmp_path / "sentences.txt"
    path.write_bytes((" \r\n\r\n".join(sentences[::-1]) + "\r\n").encode("utf-8-sig"))
    from_file = ranking(run_example("embed.py", query, "--file", path))
    assert len(from_file) == len(sentences)
    assert from_file[:2] == ranking(run_example("embed.py", query, "--top", 2, *sentences))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bread"], "nothing to rank"),
        ([" ", "bread"], "query is missing or blank"),
        (["bread", "--file", "{}/absent.txt"], "absent.txt cannot be read"),
        (["bread", "--file", "{}/latin.txt"], "Save it as UTF-8"),
        (["bread", "rolls", "--top", "0"], "1 or more"),
        (["--model", "{}/absent"], "is no folder"),
    ],
)
def test_bad_input_names_its_cause(run_example, tmp_path, arguments, message):
    (tmp_path / "latin.txt").write_bytes("Crème".encode("latin-1"))
    done = run_example("embed.py", *(argument.format(tmp_path) for argument in arguments))
    assert done.returncode != 0
    assert message in done.stderr
