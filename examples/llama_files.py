"""A Llama model's settings and weights, from a GGUF file or a Hugging Face checkpoint.

Both give tensors under GGUF's names, and with each rotary pair of outputs side by side.
"""

import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import vocabulary
from array_library import Array, Namespace
from pretrained import Checkpoint

from xplinear import FrozenLinear, Linear


class Settings(NamedTuple):
    blocks: int
    heads: int
    shared_heads: int  # of keys, and of values
    context: int
    epsilon: float
    frequencies: Array  # the angle by which each pair of a head's features turns, a position


class _Reader(gguf.GGUFReader):
    """It slices the file for each token, and a plain array slices faster than a `memmap`."""

    data = property(lambda self: self._bytes)

    @data.setter
    def data(self, memory_map: Array) -> None:
        self._bytes = np.asarray(memory_map)


class GGUFFile:
    def __init__(self, xp: Namespace, path: str, quantize_inputs: bool) -> None:
        self.xp, self.path, self.quantize_inputs = xp, path, quantize_inputs
        try:
            reader = _Reader(Path(path).expanduser())
        except (OSError, ValueError, IndexError, KeyError) as error:
            sys.exit(f"{path} cannot be read as a GGUF file: {error}")
        self.tensors = {tensor.name: tensor for tensor in reader.tensors}
        fields = {name: field.contents() for name, field in reader.fields.items()}
        own = {name.removeprefix("llama."): value for name, value in fields.items()}
        for key, valid in (
            ("general.architecture", ["llama"]),
            ("expert_count", [None, 0]),
            ("split.count", [None, 0, 1]),
            ("rope.scaling.type", [None, "none", "linear"]),
        ):
            if own.get(key) not in valid:
                sys.exit(
                    f"{path} has {key}={own.get(key)!r}, but this example needs {valid[-1]!r}."
                )
        try:
            self.settings, self.vocabulary = self._settings(own), vocabulary.from_metadata(fields)
        except KeyError as error:
            sys.exit(f"{path} lacks the setting {error}.")

    def has(self, name: str) -> bool:
        return name in self.tensors

    def floats(self, name: str) -> Array:
        tensor = self._tensor(name)
        return np.array(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)

    def layers(self, names: list[str], activation: Any = None) -> list[FrozenLinear]:
        """One for each run of these matrices that have the same type."""
        layers = []
        for kind, run in itertools.groupby(
            names, lambda n: self._tensor(f"{n}.weight").tensor_type
        ):
            matrices = {name: self.tensors[f"{name}.weight"].data for name in run}
            data, b = np.concatenate(list(matrices.values())), _biases(self, matrices)
            b = None if b is None else self.xp.asarray(b)
            try:
                layer = FrozenLinear.from_gguf(
                    self.xp.asarray(data),
                    kind.name,
                    b,
                    activation=activation,
                    quantize_inputs=self.quantize_inputs,
                )
            except ValueError:  # a type that only the gguf package decodes
                W = self.xp.asarray(gguf.dequantize(data, kind))
                layer = Linear(W, b, activation=activation)
                layer = layer.freeze("int8", quantize_inputs=self.quantize_inputs)
            layers.append(layer)
        return layers

    def _tensor(self, name: str) -> gguf.ReaderTensor:
        if name not in self.tensors:
            sys.exit(f"{self.path} lacks the tensor {name}.")
        return self.tensors[name]

    def _settings(self, own: dict[str, Any]) -> Settings:
        heads = own["attention.head_count"]
        depth = own.get("attention.key_length", own["embedding_length"] // heads)
        turned = own.get("rope.dimension_count", depth)
        frequencies = own.get("rope.freq_base", 1e4) ** -(np.arange(0, turned, 2) / turned)
        if self.has("rope_freqs.weight"):
            frequencies /= self.floats("rope_freqs.weight")
        if own.get("rope.scaling.type") != "none":
            frequencies /= own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1
        return Settings(
            own["block_count"],
            heads,
            own.get("attention.head_count_kv", heads),
            own["context_length"],
            own["attention.layer_norm_rms_epsilon"],
            np.pad(frequencies, (0, (depth - turned) // 2)),
        )


class HubModel:
    """Its floating weights are frozen in `storage`."""

    def __init__(self, xp: Namespace, source: str, storage: Any, quantize_inputs: bool) -> None:
        self.xp, self.storage = xp, storage
        self.quantize_inputs = quantize_inputs and storage in ("int8", "int8_rotated", "int4")
        checkpoint = Checkpoint(source)
        checkpoint.require(model_type="llama", hidden_act="silu", rope_scaling=None)
        config = checkpoint.config
        rotary = config.get("rope_parameters") or config
        if rotary.get("rope_type", "default") != "default":
            sys.exit(f"{source} scales its rotary positions. Convert it to a GGUF file.")
        heads = config["num_attention_heads"]
        self.depth = config.get("head_dim") or config["hidden_size"] // heads
        self.settings = Settings(
            config["num_hidden_layers"],
            heads,
            config.get("num_key_value_heads") or heads,
            config["max_position_embeddings"],
            config["rms_norm_eps"],
            rotary.get("rope_theta", 1e4) ** -(np.arange(0, self.depth, 2) / self.depth),
        )
        self.vocabulary = _vocabulary_of(checkpoint)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.settings.blocks)
        self.tensors = {
            names.get_name(key, try_suffixes=(".weight", ".bias")): array
            for key, array in checkpoint.tensors(np, "").items()
        }

    def has(self, name: str) -> bool:
        return name in self.tensors

    def floats(self, name: str) -> Array:
        array = self.tensors[name]
        if ".attn_q." not in name and ".attn_k." not in name:
            return array
        # Here a head's first half pairs with its second.
        halves = array.reshape(-1, 2, self.depth // 2, *array.shape[1:])
        return halves.swapaxes(1, 2).reshape(array.shape)

    def layers(self, names: list[str], activation: Any = None) -> list[FrozenLinear]:
        matrices = {name: self.floats(f"{name}.weight") for name in names}
        W, b = self.xp.asarray(np.concatenate(list(matrices.values()))), _biases(self, matrices)
        layer = Linear(W, None if b is None else self.xp.asarray(b), activation=activation)
        # As in GGUF files, the token tables keep more bits: they suffer most from 4.
        is_table = names[0] in ("token_embd", "output")
        storage = "int8" if is_table and self.storage == "int4" else self.storage
        return [layer.freeze(storage, quantize_inputs=self.quantize_inputs)]


Source = GGUFFile | HubModel


def open_model(xp: Namespace, source: str, storage: Any, quantize_inputs: bool) -> Source:
    if source.lower().endswith(".gguf") or Path(source).expanduser().is_file():
        return GGUFFile(xp, source, quantize_inputs)
    return HubModel(xp, source, storage, quantize_inputs)


def _biases(source: Source, matrices: dict[str, Array]) -> Array:
    if not any(source.has(f"{name}.bias") for name in matrices):
        return None
    biases = [
        source.floats(f"{name}.bias") if source.has(f"{name}.bias") else np.zeros(len(W), "float32")
        for name, W in matrices.items()
    ]
    return np.concatenate(biases)


def _vocabulary_of(checkpoint: Checkpoint) -> vocabulary.Vocabulary:
    config, path = checkpoint.config, checkpoint.folder / "chat_template.jinja"
    template = checkpoint.settings("tokenizer_config.json").get("chat_template")
    template = path.read_text(encoding="utf-8") if path.is_file() else template
    begin, ends = config.get("bos_token_id"), config.get("eos_token_id")
    ends = ends if isinstance(ends, list) else [ends]
    adds_begin = checkpoint.tokenizer.encode("").ids[:1] == [begin]
    return vocabulary.Vocabulary(checkpoint.tokenizer, template, begin, ends[0], adds_begin, ends)
