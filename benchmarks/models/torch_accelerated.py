"""`xplinear.torch.accelerate` on four kinds of model, beside the plain ones."""

import functools
from dataclasses import dataclass
from typing import Any

from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library
from .encoder_cases import SOURCES
from .examples import SENTENCES, pretrained

_LANGUAGE_MODELS = {
    "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
}
_PROMPT, _NEW_TOKENS, _SENTENCES = 64, 4, 8
_INPUTS = {
    **dict.fromkeys(_LANGUAGE_MODELS, f"{_PROMPT} tokens"),
    "MiniLM": f"{_SENTENCES} sentences",
    "ViT-S/16": "one image",
}


@dataclass(frozen=True)
class Run(Case):
    """A forward pass, after which a language model reads some tokens singly; or a step of SGD."""

    model: str
    trains: bool

    @property
    def label(self) -> str:
        decodes = self.model in _LANGUAGE_MODELS and not self.trains
        return f"{self.model}, {_INPUTS[self.model]}" + f", then {_NEW_TOKENS} singly" * decodes

    def answers(self) -> list[Array]:
        return [_call(self, *_model_and_inputs(self.model, "float64"))()]


def _model_and_inputs(name: str, dtype: str) -> tuple[Any, dict[str, Any]]:
    import torch

    if name in _LANGUAGE_MODELS:
        source = _LANGUAGE_MODELS[name]
        text = pretrained("AutoTokenizer", source)(" ".join(SENTENCES), return_tensors="pt")
        model = pretrained("AutoModelForCausalLM", source, dtype=dtype)
        return model, {"input_ids": text.input_ids[:, :_PROMPT]}
    if name == "MiniLM":
        tokenizer = pretrained("AutoTokenizer", SOURCES[name])
        batch = tokenizer(SENTENCES[:_SENTENCES], padding=True, return_tensors="pt")
        return pretrained("AutoModel", SOURCES[name], dtype=dtype), dict(batch)
    import transformers

    torch.manual_seed(0)  # its weights are random
    config = transformers.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    model = transformers.ViTModel(config).eval().to(getattr(torch, dtype))
    return model, {"pixel_values": torch.randn(1, 3, 224, 224).to(model.dtype)}


def _call(case: Run, model: Any, inputs: dict[str, Any]) -> Call:
    import torch

    is_language_model = case.model in _LANGUAGE_MODELS
    # All of a step's work, but the same weights and result each time.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    watched = [W for name, W in model.named_parameters() if W.ndim == 2 and "head" not in name][-2]

    def step() -> Array:
        optimizer.zero_grad()
        if is_language_model:
            model(**inputs, labels=inputs["input_ids"]).loss.backward()
        else:
            model(**inputs)[0][..., ::2].square().mean().backward()
        optimizer.step()
        return watched.grad[:8].numpy()

    @torch.inference_mode()
    def infer() -> Array:
        if not is_language_model:
            return model(**inputs)[0].numpy()
        output = model(**inputs, logits_to_keep=1)
        for token in inputs["input_ids"][0, :_NEW_TOKENS]:
            output = model(token.view(1, 1), cache=output.cache)
        return output.logits.numpy()

    return step if case.trains else infer


def _prepare(accelerates: bool, case: Run, library: Library) -> Call:
    from xplinear.torch import accelerate

    model, inputs = _model_and_inputs(case.model, case.dtype)
    if accelerates:
        accelerate(model)
    return _call(case, model, inputs)


_OURS = Contender("accelerated", functools.partial(_prepare, True))
_PLAIN = Contender("the plain model", functools.partial(_prepare, False))
COMPARISONS = [
    Comparison(
        f"accelerate-{name}",
        f"`accelerate(model)`, {name}",
        _OURS,
        [_PLAIN],
        [Run(model, name == "training") for model in _INPUTS],
    )
    for name in ("inference", "training")
]
