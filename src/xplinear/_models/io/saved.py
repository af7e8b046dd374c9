"""What a model's compact state dict holds. A change needs a new version and a migration.

A dense tensor has its ordinary key. A frozen weight has there a header, and its layer's own state
dict under "KEY.", or each expert's under "KEY.0." and so on. No weight has the header's one axis,
so a loader that knows nothing of this raises, and does not take the weight for missing. The
manifest lists every tensor, the keys that are tied to others, and the converted modules. In a
folder of transformers it also has the keys that a dense checkpoint would spell otherwise.
"""

import json
from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ... import FrozenLinear
from ..._api.external_bias import dtype_of
from ..convert.conversion import is_converted
from ..convert.ties import identity
from ..weights.frozen import DTYPES, FrozenWeight, frozen_source
from ..weights.wrapper import DenseView

VERSION = 1
MANIFEST = "_xplinear"

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def compact(model: nn.Module, values: Mapping[str, Any], **notes: Any) -> dict[str, torch.Tensor]:
    """`values` are those of a state dict of `model`. `notes` go into the manifest."""
    tensors: dict[str, torch.Tensor] = {}
    ties: dict[str, str] = {}
    first_keys: dict[Hashable, str] = {}
    for key, given in values.items():
        value = given
        if type(given) is DenseView:
            source = frozen_source(given)
            value = source if source is not None and source.dtype == given.dtype else given.dense()
        _check_can_be_saved(key, value)
        if (first := first_keys.setdefault(identity(value), key)) != key:
            ties[key] = first
        elif type(value) is FrozenWeight:
            tensors.update(_of_weight(key, value))
        else:  # savers refuse a view of a larger tensor, or write all of that
            is_whole = value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
            value = value.detach()
            tensors[key] = value if is_whole else value.clone(memory_format=torch.contiguous_format)
    converted = [name for name, module in model.named_modules() if is_converted(module)]
    listed = {key: _described(tensor) for key, tensor in tensors.items()}
    manifest = {"version": VERSION, "tensors": listed, "ties": ties, "converted": converted}
    return tensors | {MANIFEST: _encoded(manifest | notes)}


def _check_can_be_saved(key: str, value: Any) -> None:
    is_plain = type(value) in (torch.Tensor, nn.Parameter) and value.layout == torch.strided
    if type(value) is not FrozenWeight and (not is_plain or value.is_meta or value.is_quantized):
        raise TypeError(
            f"{key} is not a plain tensor with values, so a compact state dict cannot hold it. "
            "Save the whole model with torch.save."
        )


def _of_weight(key: str, weight: FrozenWeight) -> Iterator[tuple[str, torch.Tensor]]:
    header = {
        "shape": list(weight.shape),
        "dtype": _described(weight)[0],
        "in_out": weight.is_in_out,
        "quantize_inputs": weight.options[1],
    }
    yield key, _encoded(header)
    for prefix, layer in zip(_prefixes(key, weight.shape), weight.layers, strict=True):
        yield from layer.state_dict(prefix).items()


class Saved:
    """A checked state dict. One with no manifest has dense tensors and `FrozenLinear`s alone."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping):
            raise TypeError(
                f"tensors is a {type(tensors).__name__}, but must map names to tensors, as the "
                "result of safetensors.torch.load_file does."
            )
        self.tensors = dict(tensors)
        self.ties: dict[str, str] = {}
        self.converted: set[str] | None = None  # unknown without a manifest
        self.headers: set[str] = set()
        self.parts: set[str] = set()  # the keys under a frozen weight's
        self.checkpoint_keys: dict[str, str] | None = None
        for key, value in self.tensors.items():
            if not isinstance(key, str) or not (isinstance(value, torch.Tensor) or layers(value)):
                raise damaged(key, f"is a {type(value).__name__}, not a tensor or a FrozenLinear")
        if is_compact(self.tensors):
            self._read_manifest()

    def keys(self) -> list[str]:
        """Those that a model would have."""
        return [key for key in self.tensors | self.ties if key not in self.parts]

    def source(self, key: str) -> str:
        """The key under which the values of `key` are."""
        return key if key in self.tensors else self.ties.get(key, key)

    def is_frozen(self, source: str) -> bool:
        return source in self.headers or bool(layers(self.tensors.get(source)))

    def shape(self, source: str) -> Any:
        return tuple(self._header(source)["shape"])

    def is_in_out(self, source: str) -> bool:
        return bool(self._header(source)["in_out"])

    def weight(self, source: str, like: torch.Tensor, is_in_out: bool) -> FrozenWeight:
        """The frozen weight that takes the place of `like`."""
        found, dtype = layers(self.tensors[source]), like.dtype
        if found:
            found = [_for_torch(source, layer) for layer in found]
        else:
            header = self._header(source)
            if (self.shape(source), header["in_out"]) != (like.shape, is_in_out):
                raise misfit(source, self.shape(source), like.shape)
            rounds, dtype = header["quantize_inputs"], _DTYPES[header["dtype"]]
            found = [self._layer(prefix, rounds) for prefix in _prefixes(source, like.shape)]
        for layer in found:
            matrix = (layer.out_features, layer.in_features)[:: -1 if is_in_out else 1]
            shape = (len(found), *matrix) if like.ndim == 3 or len(found) > 1 else matrix
            if shape != like.shape:
                raise misfit(source, shape, like.shape)
            if layer._bias is not None or layer.activation is not None:
                raise ValueError(
                    f"{source!r} holds a layer with a bias or an activation. Make it without, and "
                    "give the bias under its own key."
                )
        kinds = {(layer.storage, layer.quantize_inputs, dtype_of(layer)) for layer in found}
        if len(kinds) > 1 or dtype_of(found[0]) not in DTYPES:
            raise ValueError(f"The layers of {source!r} must be real, and all frozen alike.")
        weight = FrozenWeight.over(tuple(found), like.shape, is_in_out)
        weight.move(weight.device, dtype)
        return weight

    def _read_manifest(self) -> None:
        if MANIFEST not in self.tensors:
            raise damaged(MANIFEST, "is missing")
        manifest = _decoded(MANIFEST, self.tensors.pop(MANIFEST))
        version = manifest.get("version")
        if type(version) is int and version > VERSION:
            raise ValueError(
                f"{MANIFEST!r} says that this state dict is of version {version}, and this release "
                f"of xplinear reads versions up to {VERSION}. Upgrade xplinear."
            )
        listed, ties, converted = map(manifest.get, ("tensors", "ties", "converted"))
        self.checkpoint_keys = manifest.get("checkpoint_keys")
        if not (
            version == VERSION
            and isinstance(listed, dict)
            and isinstance(ties, dict)
            and isinstance(converted, list)
            and isinstance(self.checkpoint_keys or {}, dict)
            and all(isinstance(name, str) for name in (*ties.values(), *converted))
            and all(first in listed for first in ties.values())
        ):
            raise damaged(MANIFEST, "is no manifest")
        self.ties, self.converted = ties, set(converted)
        owners = {key: _owner(key, listed) for key in listed}
        self.parts = {key for key, owner in owners.items() if owner}
        replaced = {key for key, value in self.tensors.items() if layers(value)} - self.parts
        self.headers = {owner for owner in owners.values() if owner} - replaced
        for key in self.tensors.keys() - listed.keys() - replaced:
            raise damaged(key, "is extra")
        for key, wanted in listed.items():
            if key not in replaced and owners[key] not in replaced:
                self._check_tensor(key, wanted)

    def _check_tensor(self, key: str, wanted: Any) -> None:
        tensor = self.tensors.get(key)
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
            raise damaged(key, "is missing")
        if _described(tensor) != wanted:
            raise damaged(key, f"has dtype and shape {_described(tensor)}, but had {wanted}")
        # With a stride of 0, a few bytes of a file could stand for any number.
        if tensor.layout != torch.strided or tensor.nbytes > tensor.untyped_storage().nbytes():
            raise damaged(key, "has fewer values than its shape says")

    def _header(self, key: str) -> dict[str, Any]:
        header = _decoded(key, self.tensors[key])
        kinds = {"shape": list, "dtype": str, "in_out": bool, "quantize_inputs": bool}
        is_whole = all(type(header.get(name)) is kind for name, kind in kinds.items())
        if not is_whole or header["dtype"] not in _DTYPES:
            raise damaged(key, "is no header of a frozen weight")
        return header

    def _layer(self, prefix: str, quantize_inputs: bool) -> FrozenLinear:
        try:
            return FrozenLinear.from_state_dict(
                self.tensors, prefix, quantize_inputs=quantize_inputs
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}description: {error}") from None


def is_compact(keys: Collection[str]) -> bool:
    return MANIFEST in keys or any(
        key.endswith(".description") and _owner(key, keys) for key in keys
    )


def layers(value: Any) -> list[FrozenLinear]:
    """One, or one for each expert; none if `value` is anything else."""
    found = list(value) if isinstance(value, (list, tuple)) else [value]
    return found if all(isinstance(each, FrozenLinear) for each in found) else []


def damaged(key: str, problem: str) -> ValueError:
    return ValueError(
        f"The state dict is damaged: {key!r} {problem}. Load an intact copy, with no tensor "
        "renamed, cast or cut."
    )


def misfit(key: str, shape: Any, wanted: Any) -> ValueError:
    return ValueError(
        f"{key!r} has shape {tuple(shape)}, which does not fit the model's {tuple(wanted)}, or is "
        "for another kind of module. Build the model as it was when it was saved."
    )


def _owner(key: str, keys: Collection[str]) -> str:
    """The frozen weight that `key` is a part of, or nothing. No tensor has others under it."""
    outer = key.rpartition(".")[0]
    return next((each for each in (outer, outer.rpartition(".")[0]) if each in keys), "")


def _prefixes(key: str, shape: Any) -> list[str]:
    return [f"{key}.{expert}." for expert in range(shape[0])] if len(shape) == 3 else [f"{key}."]


def _for_torch(key: str, layer: FrozenLinear) -> FrozenLinear:
    """`from_gguf` makes a layer of NumPy's from what `gguf` reads."""
    like = layer._state.like
    if isinstance(like, torch.Tensor) and like.is_cpu:
        return layer
    try:
        tensors = {name: torch.from_dlpack(part).cpu() for name, part in layer.state_dict().items()}
    except (AttributeError, BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"{key!r} holds a layer whose arrays torch cannot take: {error}") from None
    options = {"activation": layer.activation, "quantize_inputs": layer.quantize_inputs}
    return FrozenLinear.from_state_dict(tensors, **options)  # type: ignore[arg-type]


def _described(tensor: torch.Tensor) -> list[Any]:
    return [str(tensor.dtype).removeprefix("torch."), *tensor.shape]


def _encoded(fields: dict[str, Any]) -> torch.Tensor:
    text = json.dumps(fields, separators=(",", ":")).encode()
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).clone()


def _decoded(key: str, tensor: Any) -> dict[str, Any]:
    is_text = isinstance(tensor, torch.Tensor) and (tensor.dtype, tensor.ndim) == (torch.uint8, 1)
    try:
        text = tensor.numpy(force=True).tobytes() if is_text and tensor.is_contiguous() else b""
        fields = json.loads(text)
    except (ValueError, RuntimeError):
        fields = None
    if not isinstance(fields, dict):
        raise damaged(key, "is not the text that was saved")
    return fields
