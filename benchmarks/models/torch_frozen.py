"""`xplinear.torch.freeze` on SmolLM2, beside the float32 model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender, Reporting
from ..harness.formulas import Array
from ..harness.libraries import Library
from .chat import Reply, replying
from .examples import SENTENCES, pretrained

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _frozen(model: Any, storage: Any) -> int:
    """Returns the bytes of its weights. With None the model stays as it is."""
    from xplinear.torch import freeze

    if storage is None:
        return sum(each.nbytes for each in model.parameters())
    return freeze(model, storage, quantize_inputs=True).bytes_after


@functools.lru_cache(1)
def _language_model(storage: str | None) -> tuple[Any, dict[str, float]]:
    import torch

    model = pretrained("AutoModelForCausalLM", LANGUAGE_MODEL, dtype="float32")
    tokenizer = pretrained("AutoTokenizer", LANGUAGE_MODEL)
    text = tokenizer(" ".join(SENTENCES), return_tensors="pt").input_ids
    log_chances = torch.inference_mode()(lambda: model(text).logits[0].log_softmax(dim=-1))
    true, nbytes = log_chances(), _frozen(model, storage)
    found = log_chances() if storage else true
    return model, {
        "weights, MB": nbytes / 1e6,
        "perplexity": torch.nn.functional.nll_loss(found[:-1], text[0, 1:]).exp().item(),
        "KL divergence": (true.exp() * (true - found)).sum(dim=-1).mean().item(),
    }


def _reply(storage: str | None, case: Reply, library: Library) -> Call:
    import torch

    (model, notes), cache = _language_model(storage), None

    @torch.inference_mode()
    def logits_after(tokens: list[int], known: int) -> Array:
        nonlocal cache
        if not known:
            cache = None
        elif surplus := cache.get_seq_length() - known:
            cache.crop(-surplus)
        new = torch.tensor([tokens[known:]])
        output = model(new, cache=cache, logits_to_keep=1)
        cache = output.cache
        return output.logits[0, -1]

    call = replying(case, logits_after)
    return Reporting(lambda: (call(), notes))


@dataclass(frozen=True)
class Freezing(Case):
    label = "SmolLM2-360M, whose largest layer has 180 MiB"


def _freezing(case: Freezing, library: Library) -> Call:
    model = pretrained("AutoModelForCausalLM", LANGUAGE_MODEL, dtype="float32")
    return lambda: _frozen(model, case.storage) and []


def _comparisons() -> Iterator[Comparison]:
    plain = Contender("float32", functools.partial(_reply, None))
    replies = [Reply("SmolLM2-360M", 256, 1), Reply("SmolLM2-360M", 128, 8)]
    for storage in ("int8_rotated", "int8", "int4"):
        title = f'`freeze(model, "{storage}", quantize_inputs=True)`'
        ours = Contender(f"frozen as {storage}", functools.partial(_reply, storage))
        yield Comparison(f"freeze-smollm-{storage}", title, ours, [plain], replies)

    ours, title = Contender("freeze", _freezing), "Peak memory in freezing, beyond the model"
    yield Comparison("freeze-memory", title, ours, [], [Freezing(storage="int8")], "MiB")


COMPARISONS = list(_comparisons())
