"""Time examples/embed.py and examples/generate.py on NumPy beside transformers, on the CPU.

Also reports what each storage does to distilgpt2's memory and perplexity. Needs the examples extra,
torch and transformers, and downloads the two models. The exit status is 1 if a contender fails or
gives a wrong result. A missed target is only reported.
"""

import argparse
import importlib.metadata
import json
import math
import os
import sys
from pathlib import Path

import numpy as np
from huggingface_hub.utils.tqdm import disable_progress_bars
from tabulate import tabulate
from tqdm import tqdm

from . import model_cases
from .comparison import Comparison, Target
from .contenders import Contender
from .formulas import Array
from .measure import Effort, measure
from .model_cases import SENTENCES, Embedding, Generation, StoringContender, generate, namespace
from .report import present
from .summary import Record, summarize

_EFFORT = Effort(turn_seconds=0.25, seconds_a_contender=4, fewest_rounds=5)
_GENERATION = Generation(50)
# Each storage, and the least speed that it should reach beside transformers in float32.
_STORAGES: dict[generate.Storage, float | None] = {None: 2, "bfloat16": 3, "int8": None}


def _comparisons() -> list[Comparison]:
    embedding = Comparison(
        "embed",
        Contender("embed.py", model_cases.example_embed),
        [Contender("transformers", model_cases.transformers_embed)],
        {"single": [Embedding(1)], "batch": [Embedding(32)]},
        [Target("lowest", 1.5, group="single"), Target("lowest", 1.2, group="batch")],
    )
    return [embedding] + [
        Comparison(
            f"generate-{storage or 'float32'}",
            StoringContender("generate.py", model_cases.example_generate, storage=storage),
            [Contender("transformers in float32", model_cases.transformers_generate)],
            {"greedy": [_GENERATION]},
            [] if bound is None else [Target("lowest", bound)],
        )
        for storage, bound in _STORAGES.items()
    ]


def _perplexity(logits: Array, tokens: list[int]) -> float:
    """Of every token after the first."""
    logits = logits[:-1] - logits[:-1].max(axis=1, keepdims=True)
    log_p = logits[np.arange(len(logits)), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))
    return math.exp(-log_p.mean(dtype="float64"))


def _storages(run: Record) -> list[Record]:
    import torch

    timed = {c["name"]: c["groups"][0]["cases"] for c in run["comparisons"]}

    def rate(storage: str, column: str) -> float | None:
        cases = timed[f"generate-{storage}"]
        return _GENERATION.tokens * 1e6 / cases[0][column] if cases else None

    rows = []
    for storage in _STORAGES:
        model = generate.GPT2(namespace("numpy"), storage=storage)
        tokens = model.tokenizer.encode(" ".join(SENTENCES)).ids
        logits = model.head(model.read(tokens, model.new_caches(len(tokens))))
        tables = model.words.nbytes + model.positions.nbytes
        rows.append(
            {
                "contender": f"generate.py, {storage or 'float32'}",
                "tokens/s": rate(storage or "float32", "µs"),
                "layers, MB": model.frozen_bytes / 1e6,
                "with the float32 token tables, MB": (model.frozen_bytes + tables) / 1e6,
                "perplexity": _perplexity(logits, tokens),
            }
        )
    peer = model_cases.transformers_gpt2()
    with torch.inference_mode():
        logits = peer(torch.tensor([tokens])).logits[0].numpy()
    # Its output layer is the token table itself, where generate.py freezes a copy.
    megabytes = sum(parameter.nbytes for parameter in peer.parameters()) / 1e6
    values = "transformers, float32", rate("float32", "peer µs"), None, megabytes
    run["perplexity tokens"] = len(tokens)
    return [*rows, dict(zip(rows[0], [*values, _perplexity(logits, tokens)], strict=True))]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    # Loading, here and in the contenders' processes, would bury the one progress bar.
    disable_progress_bars()
    os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}

    comparisons = _comparisons()
    measured = measure(comparisons, _EFFORT, lambda heats: tqdm(heats, unit="case", leave=False))
    measured.software["transformers"] = importlib.metadata.version("transformers")
    run = summarize("numpy", comparisons, measured)
    run["storages"] = _storages(run)
    path = options.out / "models.json"
    path.write_text(json.dumps(run, indent=1, ensure_ascii=False), encoding="utf-8")
    present(run, path.with_suffix(""))
    table = tabulate(run["storages"], "keys", "github", floatfmt=("", ".0f", ".0f", ".0f", ".2f"))
    section = f"\n## distilgpt2, with perplexity on {run['perplexity tokens']} tokens\n\n{table}\n"
    print(section)
    with path.with_suffix(".md").open("a", encoding="utf-8") as file:
        file.write(section)
    return 1 if measured.failures else 0


if __name__ == "__main__":
    sys.exit(main())
