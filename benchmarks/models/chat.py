"""examples/chat.py on NumPy, beside llama.cpp on the same GGUF file.

It needs llama-cpp-python, and SmolLM2-360M-Instruct-F16.gguf from llama.cpp's converter in the
folder `XPLINEAR_GGUF_FOLDER` (by default results/gguf). The quantized files are made beside it.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..harness import machine
from ..harness.cases import Case
from ..harness.comparison import Call, Comparison, Contender, Team
from ..harness.formulas import Array
from ..harness.libraries import Library
from .examples import SENTENCES, example

_FOLDER = Path(os.environ.get("XPLINEAR_GGUF_FOLDER", Path(__file__).parents[2] / "results/gguf"))
_SIZE, _PASSAGE, _CONTEXT = "360M", 48, 512


def model_file(size: str, kind: str) -> Path:
    """SmolLM2 as llama.cpp's quantizer leaves it."""
    source, path = (_FOLDER / f"SmolLM2-{size}-Instruct-{each}.gguf" for each in ("F16", kind))
    if path.exists():
        return path
    if not source.exists():
        raise FileNotFoundError(
            f"{source} is missing. Make it from HuggingFaceTB/SmolLM2-{size}-Instruct with "
            "llama.cpp's convert_hf_to_gguf.py --outtype f16."
        )
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    unfinished = path.with_suffix(f".{os.getpid()}")  # each contender's process may be at it
    if llama_cpp.llama_model_quantize(bytes(source), bytes(unfinished), options):
        raise RuntimeError(f"llama.cpp could not quantize {source}")
    return unfinished.replace(path)


@functools.cache
def _passage() -> list[int]:
    tokenizer = example("pretrained").Checkpoint(example("llama").MODEL).tokenizer
    return tokenizer.encode(" ".join(SENTENCES)).ids[:_PASSAGE]


@dataclass(frozen=True)
class Reply(Case):
    """Greedy tokens after a prompt. That repeats one passage, so the right ones are known."""

    kind: str
    prompt: int
    tokens: int  # with one, reading the prompt is timed; with more, all but that

    @property
    def label(self) -> str:
        what = f"prompt of {self.prompt}" if self.tokens == 1 else f"{self.tokens} tokens"
        return f"{self.kind}, {what}"

    def text(self) -> list[int]:
        return np.resize(_passage(), self.prompt + self.tokens).tolist()

    def checked_part(self, result: Array) -> Array:
        return np.unpackbits(np.asarray(result, np.uint16).view(np.uint8))

    def answers(self) -> list[Array]:
        return [self.checked_part(self.text()[self.prompt :]).astype("float64")]


def replying(case: Reply, logits_after: Callable[[list[int], int], Array]) -> Call:
    """``logits_after(tokens, known)`` must read all but the first `known` of the tokens."""
    prompt = case.text()[: case.prompt]
    if case.tokens > 1:
        logits_after(prompt, 0)

    def call() -> Array:
        tokens = list(prompt)
        for _ in range(case.tokens):
            known = 0 if case.tokens == 1 else len(tokens) - 1
            tokens.append(int(logits_after(tokens, known).argmax()))
        return np.array(tokens[case.prompt :])

    return call


@functools.lru_cache(1)
def _example_model(kind: str) -> Any:
    xp = example("array_library").namespace("numpy")
    return example("llama").Llama(xp, str(model_file(_SIZE, kind)), context=_CONTEXT)


def _example_chat(case: Reply, library: Library) -> Call:
    model = _example_model(case.kind)

    def logits_after(tokens: list[int], known: int) -> Array:
        del model.cached[known:]
        return model.next_logits(tokens)

    return replying(case, logits_after)


def _llama_cpp(flash_attn: bool, case: Reply, library: Library) -> Call:
    import llama_cpp

    model = llama_cpp.Llama(
        str(model_file(_SIZE, case.kind)),
        n_ctx=_CONTEXT,
        n_threads=machine.THREADS,
        n_threads_batch=machine.THREADS,
        flash_attn=flash_attn,
        verbose=False,
    )

    def logits_after(tokens: list[int], known: int) -> Array:
        model.n_tokens = known
        model.eval(tokens[known:])
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),))

    return replying(case, logits_after)


def _without_flash_attention(case: Reply, library: Library) -> Call:
    return _llama_cpp(False, case, library)


def _with_flash_attention(case: Reply, library: Library) -> Call:
    return _llama_cpp(True, case, library)


def _comparisons() -> Iterator[Comparison]:
    ours = Contender("chat.py", _example_chat)
    ways = (
        Contender("llama.cpp", _without_flash_attention),
        Contender("llama.cpp with flash attention", _with_flash_attention),
    )
    for name, prompt, tokens in (("prompt", 256, 1), ("decode", 128, 16)):
        cases = [Reply(kind, prompt, tokens) for kind in ("Q4_0", "Q8_0", "Q4_K_M")]
        title = f"`chat.py`, SmolLM2-{_SIZE}, {name}"
        yield Comparison(f"chat-{name}", title, ours, [Team("llama.cpp", ways)], cases)


COMPARISONS = list(_comparisons())
