"""What the examples on real models share: a model's files, layer norm, and attention's heads."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
import safetensors.numpy
from array_library import Array, Namespace
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from xplinear import linear

T = TypeVar("T")

_NEEDED = ["config.json", "tokenizer.json", "model.safetensors"]
_ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh", "relu", "silu"]] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}


class Checkpoint:
    """A model in Hugging Face's format, from a folder or by its name on the hub."""

    def __init__(self, source: str) -> None:
        self.source, self.folder = source, Path(source).expanduser()
        if not self.folder.is_dir():
            wanted = [*_NEEDED, "sentence_bert_config.json", "tokenizer_config.json", "*.jinja"]
            try:
                self.folder = Path(snapshot_download(source, allow_patterns=wanted))
            except (OSError, ValueError) as error:
                sys.exit(f"The model {source} is no folder, and could not be downloaded: {error}")
        if missing := [name for name in _NEEDED if not (self.folder / name).is_file()]:
            sys.exit(f"The model {source} lacks {missing}. It needs all of {_NEEDED}.")
        self.config = self.settings("config.json")
        self.tokenizer = self._read("tokenizer.json", lambda path: Tokenizer.from_file(str(path)))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def settings(self, name: str) -> dict[str, Any]:
        if not (self.folder / name).is_file():
            return {}
        return self._read(name, lambda path: dict(json.loads(path.read_bytes())))

    def require(self, **settings: object) -> None:
        """Refuse a variant of the architecture that the example would compute wrongly."""
        for key, wanted in settings.items():
            if (found := self.config.get(key, wanted)) != wanted:
                sys.exit(f"{self.source} has {key}={found!r}, but this example needs {wanted!r}.")

    def activation(self, key: str) -> Literal["gelu", "gelu_tanh", "relu", "silu"]:
        if (name := self.config[key]) not in _ACTIVATIONS:
            sys.exit(f"{self.source} has {key}={name!r}. Valid values: {', '.join(_ACTIVATIONS)}.")
        return _ACTIVATIONS[name]

    def tensors(self, xp: Namespace, optional_prefix: str) -> dict[str, Array]:
        tensors = {}
        for key, array in self._read("model.safetensors", safetensors.numpy.load_file).items():
            name = key.removeprefix(optional_prefix)
            name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
            tensors[name] = xp.asarray(array.astype(np.float32, copy=False))
        return tensors

    def _read(self, name: str, load: Callable[[Path], T]) -> T:
        try:
            return load(self.folder / name)
        except Exception as error:  # tokenizers raises nothing narrower
            sys.exit(f"{self.folder / name} cannot be read: {error}. Fetch the file again.")


class LayerNorm:
    def __init__(self, xp: Namespace, tensors: dict[str, Array], prefix: str, epsilon: float):
        self.xp, self.epsilon = xp, epsilon
        self.weight, self.bias = tensors[prefix + "weight"], tensors[prefix + "bias"]
        # A mean is a linear map too, and a faster one than a reduction over short rows.
        self.average = xp.full_like(self.weight, 1 / self.weight.shape[0])[None, :]

    def __call__(self, X: Array) -> Array:
        Y = X - linear(X, self.average)
        Y /= self.xp.sqrt(linear(Y * Y, self.average, self.epsilon))
        Y *= self.weight
        Y += self.bias
        return Y


def split_heads(xp: Namespace, QKV: Array, heads: int) -> Array:
    """(batch, length, 3 · heads · depth) seen as (3, batch, heads, length, depth)."""
    return xp.permute_dims(xp.reshape(QKV, (*QKV.shape[:2], 3, heads, -1)), (2, 0, 3, 1, 4))


def join_heads(xp: Namespace, Y: Array) -> Array:
    """(batch, heads, length, depth) as (batch, length, heads · depth)."""
    return xp.reshape(xp.permute_dims(Y, (0, 2, 1, 3)), (Y.shape[0], Y.shape[2], -1))
