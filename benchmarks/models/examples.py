"""examples/embed.py and examples/generate.py on NumPy, beside transformers in float32."""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender, Reporting
from ..harness.formulas import Array, softmax
from ..harness.libraries import Library

# Written by a language model for this benchmark, so distilgpt2 was not trained on it.
SENTENCES = Path(__file__).with_name("model_text.txt").read_text(encoding="utf-8").splitlines()


@functools.cache
def example(name: str) -> Any:
    # Loading a model would bury the one progress bar.
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    # Or transformers would take examples/accelerate.py for Hugging Face's package.
    if importlib.util.find_spec("accelerate") is None:
        sys.modules["accelerate"] = None
    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    return importlib.import_module(name)


def pretrained(kind: str, name: str, **options: Any) -> Any:
    example("pretrained")  # for its quiet settings
    import transformers

    return getattr(transformers, kind).from_pretrained(name, **options)


def _tokens(text: str) -> list[int]:
    return example("pretrained").Checkpoint(example("generate").MODEL).tokenizer.encode(text).ids


@dataclass(frozen=True)
class Embedding(Case):
    """From text to unit vectors, tokenizing included."""

    sentences: int
    patience = 4

    @property
    def label(self) -> str:
        return f"batch of {self.sentences}"

    def answers(self) -> list[Array]:
        return [_transformers_embed(replace(self, dtype="float64"))()]


@dataclass(frozen=True)
class Generation(Case):
    """Greedy tokens after a short prompt, reading the prompt included."""

    tokens: int

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens"

    def checked_part(self, result: Array) -> Array:
        # As bits, so that one wrong token exceeds every storage's tolerance.
        return np.unpackbits(np.asarray(result, np.uint16).view(np.uint8))

    def answers(self) -> list[Array]:
        """What transformers generates from weights that are rounded as `storage` rounds them."""
        import torch

        from xplinear import Linear

        model = _transformers_gpt2()
        for name, module in model.named_modules():
            if self.storage and name.endswith(("c_attn", "c_proj", "c_fc", "lm_head")):
                turned = np.asarray if name == "lm_head" else np.transpose
                W = (
                    Linear(turned(module.weight.detach().numpy()))
                    .freeze(self.storage)
                    .thaw()
                    .weight
                )
                module.weight = torch.nn.Parameter(torch.tensor(turned(W)))
        return [self.checked_part(_greedy(model.double(), self.tokens)()).astype("float64")]


def _example_embed(case: Embedding, library: Library) -> Call:
    encoder = example("embed").Encoder(example("array_library").namespace("numpy"))
    return functools.partial(encoder, SENTENCES[: case.sentences])


def _transformers_embed(case: Embedding, library: Library | None = None) -> Call:
    name, texts = example("embed").MODEL, SENTENCES[: case.sentences]
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name, dtype=case.dtype, add_pooling_layer=False)

    @torch.inference_mode()
    def call() -> Array:
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        total = (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(total).numpy()

    return call


def _with_quality(call: Call, logits_of: Any, nbytes: int) -> Call:
    tokens = _tokens(" ".join(SENTENCES))
    chances = softmax(np, logits_of(tokens))[np.arange(len(tokens) - 1), tokens[1:]]
    notes = {"perplexity": float(np.exp(-np.log(chances).mean())), "weights, MB": nbytes / 1e6}
    return Reporting(lambda: (call(), notes))


def _example_generate(case: Generation, library: Library) -> Call:
    xp, prompt = example("array_library").namespace("numpy"), _tokens(example("generate").DEMO)
    model = example("generate").GPT2(xp, storage=case.storage)
    return _with_quality(
        lambda: np.array(list(model.generate(prompt, case.tokens))),
        lambda tokens: model.head(model.read(tokens, model.new_caches(len(tokens)))),
        model.frozen_bytes + model.words.nbytes + model.positions.nbytes,
    )


def _transformers_generate(case: Generation, library: Library) -> Call:
    import torch

    model = _transformers_gpt2()
    return _with_quality(
        _greedy(model, case.tokens),
        lambda tokens: model(torch.tensor([tokens])).logits[0].numpy(),
        sum(parameter.nbytes for parameter in model.parameters()),
    )


def _transformers_gpt2() -> Any:
    name = example("generate").MODEL
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(name, dtype="float32").requires_grad_(False)


def _greedy(model: Any, count: int) -> Call:
    import torch

    prompt = torch.tensor([_tokens(example("generate").DEMO)])
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count}
    generate = functools.partial(torch.inference_mode()(model.generate), do_sample=False, **options)
    return lambda: generate(prompt).numpy()[0, prompt.shape[1] :]


def _comparisons() -> Iterator[Comparison]:
    ours, theirs = (
        Contender("embed.py", _example_embed),
        Contender("transformers", _transformers_embed),
    )
    batches = [Embedding(1), Embedding(32)]
    yield Comparison("models-embed", "`embed.py`, all-MiniLM-L6-v2", ours, [theirs], batches)
    theirs = Contender("transformers in float32", _transformers_generate)
    for storage in (None, "bfloat16", "int8"):
        ours, name = (
            Contender("generate.py", _example_generate, storage=storage),
            storage or "float32",
        )
        title = f"`generate.py`, distilgpt2, {name}"
        yield Comparison(f"models-generate-{name}", title, ours, [theirs], [Generation(32)])


COMPARISONS = list(_comparisons())
