"""The size and error of each storage on SmolLM2-135M-Instruct: the tables of docs/quantized.md.

It times nothing. It needs what benchmarks/models/chat.py does, with the F16 file of this model.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from tqdm import tqdm

from xplinear import FrozenLinear, Linear

from .harness.formulas import Array, softmax
from .harness.results import Record
from .models.chat import model_file
from .models.examples import SENTENCES, example
from .report import table

_FROZEN = "int8", "int8_rotated", "int4"
_KINDS = "Q8_0 Q6_K Q5_1 Q5_K Q5_0 Q4_1 Q4_K IQ4_NL IQ4_XS Q4_0 MXFP4 Q3_K Q2_K"


def _by_ggml(W: Array, name: str) -> FrozenLinear:
    ggml = ctypes.CDLL(str(Path(llama_cpp.__file__).parent / "lib/libggml.so"))
    kind = gguf.GGMLQuantizationType[name]
    data = np.empty(gguf.quant_shape_to_byte_shape(W.shape, kind), np.uint8)
    ggml.ggml_quantize_chunk(kind, W.ctypes, data.ctypes, *map(ctypes.c_int64, (0, *W.shape)), None)
    return FrozenLinear.from_gguf(data, name)


def _by_rounding(W: Array, bits: int, group: int) -> FrozenLinear:
    groups = W.reshape(len(W), -1, group)
    offsets, scales = groups.min(axis=2), np.ptp(groups, axis=2) / (2**bits - 1)
    levels = np.round((groups - offsets[..., None]) / scales[..., None]).astype("uint8")
    return FrozenLinear.from_quantized(levels.reshape(W.shape), scales, offsets)


def _layers(W: Array) -> Iterator[tuple[str, FrozenLinear]]:
    for storage in _FROZEN:
        yield f'`freeze("{storage}")`', Linear(W).freeze(storage)
    for bits in (8, 4):
        yield f"`from_quantized`, {bits} bits, groups of 64", _by_rounding(W, bits, 64)
    for name in _KINDS.split():
        yield name, _by_ggml(W, name)


def _of_matrices() -> Iterator[Record]:
    """Only the down projections have a multiple of 256 inputs, as K types need."""
    tensors = example("pretrained").Checkpoint(example("llama").MODEL).tensors(np, "model.")
    W = np.concatenate([tensors[f"layers.{at}.mlp.down_proj.weight"] for at in (5, 15, 25)])
    for name, layer in _layers(W):
        stored = layer.state_dict()
        del stored["description"]
        yield {
            "Storage": name,
            "Bits a weight, saved": f"{8 * sum(a.nbytes for a in stored.values()) / W.size:.2f}",
            "On the kernel": f"{8 * layer.nbytes / W.size:.2f}",
            "Error": f"{np.linalg.norm(layer.thaw().weight - W) / np.linalg.norm(W):.2%}",
        }


def _perplexity(logits: Array, tokens: list[int]) -> str:
    chances = softmax(np, logits)[np.arange(len(tokens) - 1), tokens[1:]]
    return f"{np.exp(-np.log(chances).mean()):.2f}"


def _of_model(source: str, storage: Any) -> Record:
    xp, row = example("array_library").namespace("numpy"), {}
    for column, quantize_inputs in (("Perplexity", False), ("With `quantize_inputs`", True)):
        model = example("llama").Llama(xp, source, storage, quantize_inputs)
        tokens = model.vocabulary.encode(" ".join(SENTENCES))
        row["MB"] = f"{model.nbytes / 1e6:.0f}"
        row[column] = _perplexity(model.logits(model.read(tokens)), tokens)
    if source.endswith(".gguf"):
        theirs = llama_cpp.Llama(source, n_ctx=len(tokens), logits_all=True, verbose=False)
        theirs.eval(tokens)
        row["In llama.cpp"] = _perplexity(theirs.scores[: len(tokens)], tokens)
    return row


def main() -> None:
    print(table(list(_of_matrices())), end="\n\n", flush=True)
    files = {
        kind: (str(model_file("135M", kind)), None) for kind in ("F16", "Q8_0", "Q4_K_M", "Q4_0")
    }
    frozen = {f'`freeze("{each}")`': (example("llama").MODEL, each) for each in _FROZEN}
    sources = tqdm((files | frozen).items(), unit="model", leave=False)
    print(table([{"Weights": name} | _of_model(*source) for name, source in sources]))


if __name__ == "__main__":
    main()
