"""`torch.compile(model, backend="xplinear")` beside exported models, Inductor and no compiler."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender, Team
from ..harness.disk import kept
from ..harness.formulas import Array
from ..harness.libraries import Library
from . import encoders
from .encoder_cases import Encoding, Reranking, unit
from .encoder_runtimes import Encode, onnx_runtime
from .examples import SENTENCES, pretrained
from .torch_frozen import LANGUAGE_MODEL

_REQUEST_THREADS, _QUERIES_EACH = 4, 25


def _frozen(model: Any) -> Any:
    from xplinear.torch import freeze

    freeze(model, "int8_rotated", quantize_inputs=True, embeddings=True)
    return model


def _compiled(case: Encoding, *, freezes: bool = True, **settings: Any) -> Encode:
    """For the case's one shape, as the exported peers are."""
    import torch

    network = _frozen(case.network()) if freezes else case.network()
    network = torch.compile(network, dynamic=False, **{"backend": "xplinear"} | settings)
    return torch.inference_mode()(lambda batch: network(torch.from_numpy(batch)).numpy())


def _serving(load: Callable[[Encoding], Encode], case: Encoding) -> Encode:
    """Each request thread encodes the batch many times."""
    encode, pool = load(case), ThreadPoolExecutor(_REQUEST_THREADS)

    def requests(batch: Array) -> Array:
        return [encode(batch) for _ in range(_QUERIES_EACH)][-1]

    return lambda batch: [*pool.map(requests, _REQUEST_THREADS * [batch])][-1]


def _first_call(backend: str, case: Encoding) -> Encode:
    import torch

    network = _frozen(case.network())

    @torch.inference_mode()
    def encode(batch: Array) -> Array:
        torch.compiler.reset()
        return torch.compile(network, backend=backend)(torch.from_numpy(batch)).numpy()

    return encode


def _starting(backend: str, case: Encoding, library: Library) -> Call:
    return partial(_first_call(backend, case), case.checked()[0][0])


@dataclass(frozen=True)
class Generation(Case):
    """`generate`, held to one text. The result is the logits of its last token."""

    prompt: int
    new: int

    @property
    def label(self) -> str:
        return f"SmolLM2-360M, {self.prompt} tokens and {self.new} new"

    @property
    def precision(self) -> str:
        return "cosine 0.999"

    def text(self) -> Any:
        tokenizer = pretrained("AutoTokenizer", LANGUAGE_MODEL)
        tokens = tokenizer(" ".join(SENTENCES), return_tensors="pt").input_ids
        return tokens[:, : self.prompt + self.new]

    def checked_part(self, result: Array) -> Array:
        return unit(result)

    def answers(self) -> list[Array]:
        def make(folder: Path) -> None:
            model = pretrained("AutoModelForCausalLM", LANGUAGE_MODEL, dtype="float32")
            logits = model.requires_grad_(False)(self.text()[:, :-1]).logits[:, -1]
            np.save(folder / "logits.npy", unit(logits.numpy()))

        return [np.load(kept(f"SmolLM2-360M-{self.prompt}-{self.new}", make) / "logits.npy")]


@lru_cache(1)
def _language_model(compiles: bool) -> Any:
    model = _frozen(pretrained("AutoModelForCausalLM", LANGUAGE_MODEL, dtype="float32"))
    if compiles:
        model.compile(backend="xplinear")
    return model


def _generating(compiles: bool, case: Generation, library: Library) -> Call:
    model, text = _language_model(compiles), case.text()

    def following(tokens: Any, scores: Any) -> Any:
        return scores.index_fill(1, text[0, tokens.shape[1], None], float("inf"))

    prompt = text[:, : case.prompt]
    options = {"max_new_tokens": case.new, "do_sample": False, "logits_processor": [following]}
    options |= {
        "attention_mask": prompt >= 0,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    generate = partial(model.generate, prompt, **options)
    return lambda: np.asarray(generate().logits[-1])


def _comparisons() -> Iterator[Comparison]:
    ours = encoders.contender("frozen and compiled", _compiled)
    exported = Team("ONNX Runtime or OpenVINO, int8", encoders.EXPORTED)
    for name, work, cases in [
        ("batch", "512 tokens or more", encoders.BATCHES),
        ("short", "one short text", encoders.SHORT_TEXTS),
    ]:
        yield Comparison(f"compiled-{name}", f"Compiled encoders, {work}", ours, [exported], cases)

    skipping = partial(_compiled, options={"skip_padding": True})
    ours, pairs = encoders.contender("skipping padding", skipping), [Reranking("reranker", 64, 160)]
    yield Comparison("compiled-padding", "A reranker with `skip_padding`", ours, [exported], pairs)

    ours = encoders.contender("compiled, serving", partial(_serving, _compiled))
    sessions = tuple(
        encoders.runtime(
            f"ONNX Runtime with {operator}, serving on {threads or 'all'}",
            partial(_serving, partial(onnx_runtime, operator, threads=threads)),
        )
        for operator in encoders.ONNX_OPERATORS
        for threads in (1, None)
    )
    title, peer = "MiniLM from four request threads", Team("ONNX Runtime, int8", sessions)
    yield Comparison("compiled-serving", title, ours, [peer], [Encoding("MiniLM", 1, 10)])

    plain = partial(_compiled, freezes=False)
    inductors = tuple(
        encoders.contender(f"Inductor, {name}", partial(plain, backend="inductor", options=options))
        for name, options in {"as it comes": None, "freezing": {"freezing": True}}.items()
    )
    ours, peer = encoders.contender("compiled float32", plain), Team("Inductor", inductors)
    yield Comparison("compiled-float32", "A float32 encoder", ours, [peer], encoders.BATCHES[:1])

    ours, peer = (Contender(name, partial(_starting, name)) for name in ("xplinear", "eager"))
    peer, cases = replace(peer, name="Dynamo alone"), encoders.SHORT_TEXTS[:1]
    yield Comparison("compiled-start", "The first call", ours, [peer], cases, "x the time")

    ours = Contender("generating, compiled", partial(_generating, True))
    peer = Contender("the same, uncompiled", partial(_generating, False))
    cases = [Generation(256, 1), Generation(8, 32)]
    yield Comparison("compiled-generate", "Frozen SmolLM2-360M in `generate`", ours, [peer], cases)


COMPARISONS = list(_comparisons())
