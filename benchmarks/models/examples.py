"""The examples' modules, pretrained models, and the text that models are measured on."""

import functools
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

# Written by a language model for these benchmarks, so no measured model was trained on it.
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
