"""The examples' models as cases, and the two contenders on each: the example and transformers."""

import functools
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Case
from .contenders import Call, Contender
from .formulas import Array
from .libraries import Library

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import embed
import generate
from array_library import namespace
from pretrained import Checkpoint

from xplinear import Linear

# `generate` and `namespace` are importable only through the path above, so they are passed on.
__all__ = ["SENTENCES", "Embedding", "Generation", "StoringContender", "generate", "namespace"]

# Written by a language model for this benchmark, so distilgpt2 was not trained on it.
SENTENCES = Path(__file__).with_name("model_text.txt").read_text(encoding="utf-8").splitlines()


@dataclass(frozen=True)
class Embedding(Case):
    """From text to unit vectors, tokenizing included."""

    sentences: int

    @property
    def label(self) -> str:
        return "1 sentence" if self.sentences == 1 else f"{self.sentences} sentences"

    def operands(self) -> list[Array]:
        return [np.array(SENTENCES[: self.sentences])]

    def answers(self) -> list[Array]:
        return [transformers_embed(self, None, self.operands()[0], dtype="float64")()]


@dataclass(frozen=True)
class Generation(Case):
    """Greedy tokens after a short prompt, reading the prompt included."""

    tokens: int
    storage: generate.Storage = None

    @property
    def label(self) -> str:
        return f"{self.tokens} tokens"

    def operands(self) -> list[Array]:
        return [np.array(Checkpoint(generate.MODEL).tokenizer.encode(generate.DEMO).ids)]

    def checked_part(self, result: Array) -> Array:
        # As bits, so that one wrong token exceeds every storage's tolerance.
        return np.unpackbits(result.astype(np.uint16).view(np.uint8))

    def answers(self) -> list[Array]:
        """What transformers generates from weights that are rounded as `storage` rounds them."""
        import torch

        model = transformers_gpt2()
        for name, module in model.named_modules():
            if self.storage and name.endswith(("c_attn", "c_proj", "c_fc", "lm_head")):
                W = module.weight.detach().numpy()
                W = W if name == "lm_head" else W.T
                W = Linear(W).freeze(self.storage).thaw().weight
                module.weight = torch.nn.Parameter(torch.tensor(W if name == "lm_head" else W.T))
        tokens = _greedy(
            model.double(), self.operands()[0], self.tokens, min_new_tokens=self.tokens
        )
        return [self.checked_part(tokens).astype("float64")]


class StoringContender(Contender):
    def variant(self, case: Case) -> Case:
        return replace(case, storage=self.storage)  # type: ignore[call-arg]


def example_embed(case: Embedding, library: Library, sentences: Array) -> Call:
    return functools.partial(embed.Encoder(namespace("numpy")), sentences.tolist())


def example_generate(case: Generation, library: Library, prompt: Array, **storage: Any) -> Call:
    model = generate.GPT2(namespace("numpy"), **storage)
    return lambda: np.array(list(model.generate(prompt.tolist(), case.tokens)))


def transformers_embed(
    case: Embedding, library: Library | None, sentences: Array, dtype: str = "float32"
) -> Call:
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(embed.MODEL), sentences.tolist()
    model = AutoModel.from_pretrained(embed.MODEL, dtype=dtype, add_pooling_layer=False)

    def call() -> Array:
        with torch.inference_mode():
            batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            states = model(**batch).last_hidden_state
            total = (states * batch["attention_mask"][..., None]).sum(dim=1)
            return torch.nn.functional.normalize(total).numpy()

    return call


def transformers_generate(case: Generation, library: Library, prompt: Array) -> Call:
    return functools.partial(_greedy, transformers_gpt2(), prompt, case.tokens)


def transformers_gpt2() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(generate.MODEL, dtype="float32")


def _greedy(model: Any, prompt: Array, count: int, **options: Any) -> Array:
    import torch

    with torch.inference_mode():
        tokens = torch.from_numpy(prompt)[None, :]
        options |= {"attention_mask": torch.ones_like(tokens), "max_new_tokens": count}
        return model.generate(tokens, do_sample=False, **options)[0, len(prompt) :].numpy()
