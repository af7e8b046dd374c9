"""`xplinear.torch.freeze` on SmolLM2 and MiniLM, beside the float32 models and other runtimes."""

import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from . import machine
from .cases import Case
from .chat import Reply, replying
from .comparison import Call, Comparison, Contender, Reporting
from .formulas import Array
from .libraries import Library
from .models import SENTENCES, example

_LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def pretrained(kind: str, name: str, **options: Any) -> Any:
    example("pretrained")  # for its quiet settings
    import transformers

    return getattr(transformers, kind).from_pretrained(name, **options)


def _frozen(model: Any, storage: Any) -> dict[str, float]:
    """With None the model stays as it is."""
    from xplinear.torch import freeze

    if storage is None:
        return {"weights, MB": sum(each.nbytes for each in model.parameters()) / 1e6}
    return {"weights, MB": freeze(model, storage, quantize_inputs=True).bytes_after / 1e6}


@functools.lru_cache(1)
def _language_model(storage: str | None) -> tuple[Any, dict[str, float]]:
    import torch

    model = pretrained("AutoModelForCausalLM", _LANGUAGE_MODEL, dtype="float32")
    notes = _frozen(model, storage)
    tokenizer = pretrained("AutoTokenizer", _LANGUAGE_MODEL)
    text = tokenizer(" ".join(SENTENCES), return_tensors="pt").input_ids
    with torch.inference_mode():
        return model, notes | {"perplexity": model(text, labels=text).loss.exp().item()}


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
    model = pretrained("AutoModelForCausalLM", _LANGUAGE_MODEL, dtype="float32")
    return lambda: _frozen(model, case.storage) and []


@dataclass(frozen=True)
class Sentences(Case):
    """From tokens to unit vectors."""

    count: int
    least_cosine: float = 0.999  # of a vector with the true one, on average
    patience = 2

    @property
    def label(self) -> str:
        return f"batch of {self.count}"

    @property
    def precision(self) -> str:
        return f"cosine {self.least_cosine}"

    def batch(self) -> dict[str, Any]:
        tokenizer = pretrained("AutoTokenizer", ENCODER)
        return dict(tokenizer(SENTENCES[: self.count], padding=True, return_tensors="pt"))

    def answers(self) -> list[Array]:
        return [_true_vectors(self.count)]


def _encoder(dtype: str = "float32") -> Any:
    return pretrained("AutoModel", ENCODER, dtype=dtype, add_pooling_layer=False)


def _vectors(states: Array, batch: dict[str, Any]) -> Array:
    total = (batch["attention_mask"].numpy()[:, None, :].astype(states.dtype) @ states)[:, 0]
    return total / np.linalg.norm(total, axis=1, keepdims=True)


@functools.cache
def _true_vectors(count: int) -> Array:
    batch = Sentences(count).batch()
    return _vectors(_encoder("float64")(**batch)[0].detach().numpy(), batch)


def _embedding(case: Sentences, states_of: Any) -> Call:
    batch = case.batch()
    cosines = np.vecdot(_vectors(states_of(batch), batch), _true_vectors(case.count))
    notes = {"1 - the least cosine, in millionths": 1e6 * (1 - cosines.min())}
    return Reporting(lambda: (_vectors(states_of(batch), batch), notes))


def _in_torch(way: str | None, case: Sentences, library: Library) -> Call:
    import torch

    model = _encoder()
    if way == "torchao":
        from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

        quantize_(model, Int8DynamicActivationInt8WeightConfig())
    else:
        _frozen(model, way)
    return _embedding(case, torch.no_grad()(lambda batch: model(**batch)[0].numpy()))


@functools.lru_cache(1)
def _onnx_session(is_quantized: bool) -> Any:
    import onnxruntime
    import torch
    from onnxruntime.quantization import quantize_dynamic

    batch, model = Sentences(2).batch(), _encoder()
    names = ["input_ids", "attention_mask", "token_type_ids"]

    class States(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = machine.THREADS
    with tempfile.TemporaryDirectory() as folder:
        path, lengths = f"{folder}/model.onnx", {name: {0: "rows", 1: "tokens"} for name in names}
        inputs = tuple(batch[name] for name in names)
        torch.onnx.export(
            States().eval(), inputs, path, input_names=names, dynamic_axes=lengths, dynamo=False
        )
        if is_quantized:
            quantize_dynamic(path, path, ["MatMul"], per_channel=True, reduce_range=True)
        return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _onnx_runtime(is_quantized: bool, case: Sentences, library: Library) -> Call:
    run = _onnx_session(is_quantized).run
    return _embedding(case, lambda batch: run(None, {k: X.numpy() for k, X in batch.items()})[0])


def _roughly(case: Sentences) -> Sentences:
    """Peers that round a whole row or tensor with one scale. Their notes give their error."""
    return replace(case, least_cosine=0.9)


def _comparisons() -> Iterator[Comparison]:
    plain = Contender("float32", functools.partial(_reply, None))
    replies = [Reply("SmolLM2-360M", 256, 1), Reply("SmolLM2-360M", 128, 8)]
    for storage in ("int8", "int4"):
        title = f'`freeze(model, "{storage}", quantize_inputs=True)`'
        ours = Contender(f"frozen as {storage}", functools.partial(_reply, storage))
        yield Comparison(f"freeze-smollm-{storage}", title, ours, [plain], replies)

    ours = Contender("frozen as int8", functools.partial(_in_torch, "int8"))
    plain = Contender("float32", functools.partial(_in_torch, None))
    others = [
        Contender("ONNX Runtime, float32", functools.partial(_onnx_runtime, False)),
        Contender("ONNX Runtime, int8", functools.partial(_onnx_runtime, True), variant=_roughly),
        Contender("torchao, int8", functools.partial(_in_torch, "torchao"), variant=_roughly),
    ]
    title, batches = "MiniLM, frozen as int8 with 8-bit inputs", [Sentences(1), Sentences(32)]
    yield Comparison("freeze-minilm", title, ours, [plain], batches)
    yield Comparison("freeze-minilm-peers", title, ours, others, batches)

    ours, title = Contender("freeze", _freezing), "Peak memory in freezing, beyond the model"
    yield Comparison("freeze-memory", title, ours, [], [Freezing(storage="int8")], "MiB")


COMPARISONS = list(_comparisons())
