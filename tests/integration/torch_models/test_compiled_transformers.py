"""The compile backend on transformers' models, and the lines of docs/compile.md that use them."""

from pathlib import Path

import pytest
import torch
from pages import FENCE
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import build, inputs

from xplinear._models.compile.program import Program
from xplinear.torch import freeze

PAGE = Path(__file__).parents[3] / "docs/compile.md"
TEXTS = ["A dog runs.", "The committee met on Tuesday to discuss the budget for the coming year."]


@pytest.fixture(autouse=True)
def spans(monkeypatch):
    """Of each call that the kernel made."""
    calls, run = [], Program.run

    def running(program, inputs, spans=()):
        calls.append(spans)
        results = run(program, inputs, spans)
        assert results is not None
        return results

    monkeypatch.setattr(Program, "run", running)
    torch.compiler.reset()
    return calls


@pytest.mark.parametrize(
    ("name", "storage"),
    [("bert", None), ("gemma2", "int8"), ("gpt2", None), ("llama", None), ("t5", "int8")],
)
@torch.no_grad()
def test_a_padded_batch(spans, name, storage):
    model = build(name, **{"num_layers" if name == "t5" else "num_hidden_layers": 1})
    if storage:
        freeze(model, storage, embeddings=True)
    options = {"skip_padding": True}
    found = torch.compile(model, backend="xplinear", options=options)(**inputs(name)).logits
    rows = slice(None) if name == "t5" else inputs(name)["attention_mask"].bool()
    torch.testing.assert_close(found[rows], model(**inputs(name)).logits[rows], atol=2e-5, rtol=0)
    assert any(spans) if name == "bert" else spans


def test_a_decoder_s_layers_are_one_call_however_long_its_cache(spans):
    model, prompt = build("llama"), inputs("llama")["input_ids"][:1]
    wanted = model.generate(prompt, min_new_tokens=6, max_new_tokens=6)
    model.compile(backend="xplinear")
    assert torch.equal(model.generate(prompt, min_new_tokens=6, max_new_tokens=6), wanted)
    assert len(spans) == 6


def one_layer(kind, name):
    model = kind(name, device="cpu", config_kwargs={"num_hidden_layers": 1})
    freeze(model, "int8")
    return model


def test_the_lines_on_the_page(spans):
    first, second = (b["code"] for b in FENCE.finditer(PAGE.read_text("utf-8")) if b[2] == "py")
    model, prompt = build("llama", num_hidden_layers=1), inputs("llama")["input_ids"][:1]
    freeze(model, "int8")
    encoder = one_layer(SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2")
    reranker = one_layer(CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("Who runs?", text) for text in TEXTS]
    tokens = model.generate(prompt, max_new_tokens=5)
    vectors, scores = encoder.encode(TEXTS), reranker.predict(pairs)

    names = {"torch": torch, "prompt": prompt, "texts": TEXTS, "pairs": pairs}
    exec(second, alone := names | {"encoder": encoder})
    assert alone["vectors"] == pytest.approx(vectors, abs=1e-5)
    assert spans.pop()
    del encoder.transformers_model.forward

    names |= {"language_model": model, "encoder": encoder, "reranker": reranker}
    exec(first, names)
    assert torch.equal(names["tokens"], tokens)
    assert names["vectors"] == pytest.approx(vectors, abs=1e-5)
    assert names["scores"] == pytest.approx(scores, abs=1e-4)
    assert len(spans) >= 7
    assert spans[-1]
