"""What a frozen layer's state dict holds. A change needs a new version and a migration."""

import contextlib
import importlib
import json
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.library import Library
from .._core.typing import Array
from .._core.weights import Format, Parts, joined, row_blocks
from .._plan.frozen.plan import FrozenState, arranged, arrangement_of, check_quantize_inputs
from .._plan.inputs.operands import gather
from .._plan.inputs.options import check_activation
from . import saved, saved_labels
from .checkpoints import check_is_mapping, missing

VERSION = 3  # which added the activation, the labels and `per_input`

_DESCRIPTION = "description"  # JSON, as an array of bytes: safetensors stores nothing else
_LABELS = "labels"  # JSON too, but of any length
_FIELDS: tuple[str, ...] = ("storage", "parameters", "in_features", "out_features", "dtype", "bias")
_FIELDS += ("activation", "labels", "per_input")  # since version 3
_LONGEST_DESCRIPTION = 4096


def of_frozen(layer: FrozenState, prefix: str) -> dict[str, Array]:
    held = layer.weights.arrangement
    library, (m, n) = held.backend.library, held.shape
    blocks = map(layer.weights.parts, row_blocks(library, layer.like, held.shape, 1 << 22))
    tensors = joined(library, blocks, m)
    if held.format.kernel_name == "bfloat16" and library.has_views:
        # Every library can load the bits.
        tensors["values"] = library.reinterpret(tensors["values"], "uint16")
    tensors |= {name: library.copy(vector) for name, vector in layer.weights.per_input.items()}
    if layer.bias is not None:
        tensors["bias"] = library.copy(layer.bias)
    version = 3 if layer.activation or layer.labels else saved.lowest_version(held)
    description: dict[str, Any] = {
        "version": version,
        "storage": held.format.name,
        "parameters": held.format.parameters,
        "in_features": n,
        "out_features": m,
        "dtype": library.dtype_name(layer.like),
        "bias": layer.bias is not None,
    }
    if version >= 3:
        description |= {
            "activation": layer.activation,
            "labels": layer.labels is not None,
            "per_input": held.per_input,
        }
    texts = {_LABELS: saved_labels.as_json(layer.labels)} if layer.labels else {}
    for name, text in (texts | {_DESCRIPTION: json.dumps(description)}).items():
        data = np.array(bytearray(text.encode()), np.uint8)
        tensors[name] = library.from_numpy(data, "uint8", held.device)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def to_frozen(
    tensors: Mapping[str, Any], prefix: str, activation: Any, quantize_inputs: Any
) -> FrozenState:
    check_activation(activation)
    check_is_mapping(tensors)
    if prefix + _DESCRIPTION not in tensors:
        mend = " Load dense weights with Linear.from_state_dict, and freeze that."
        raise missing(tensors, prefix + _DESCRIPTION, mend * (prefix + "weight" in tensors))
    source = f"This state dict under {prefix!r}" if prefix else "This state dict"
    with saved.reporting_damage(source):
        known = _DESCRIPTION, *saved.PARTS, *saved.PER_INPUT, "bias", _LABELS
        names = [name for name in known if prefix + name in tensors]
        arrays = saved.arrays_of_one_kind({name: tensors[prefix + name] for name in names})
        operands = gather({_DESCRIPTION: arrays[_DESCRIPTION]})
        library = operands.backend.library
        encoded = {name: arrays[name] for name in (_DESCRIPTION, _LABELS) if name in arrays}
        for name, array in encoded.items():
            _check_is_text(library, name, array)
    texts = {name: _read(library, prefix + name, array) for name, array in encoded.items()}
    with saved.reporting_damage(source):
        fields = _parsed(_DESCRIPTION, texts[_DESCRIPTION])
    saved.check_number(source, "version", fields.get("version"), VERSION)
    with saved.reporting_damage(source):
        fields = _checked_fields(fields, arrays)
        shape = fields["out_features"], fields["in_features"]
        record = saved.saved_format(fields["storage"], fields["parameters"], shape[1])
        labels = None
        if fields["labels"]:
            labels = saved_labels.from_json(_parsed(_LABELS, texts[_LABELS]), *shape[::-1])
    # A layer that was saved with none may be given one, since earlier versions never held it.
    if activation is not None and fields["activation"] not in (None, activation):
        raise ValueError(
            f"activation is {activation!r}, but the layer was saved with "
            f"{fields['activation']!r}. Leave it out."
        )
    check_quantize_inputs(quantize_inputs, record)
    like = _like(library, fields["dtype"], operands.device)
    with saved.reporting_damage(source):
        arrangement = arrangement_of(like, record, shape, quantize_inputs)
        is_bits = "values" in arrays and library.dtype_name(arrays["values"]) == "uint16"
        if is_bits and arrangement.parts[0][1].dtype == record.kernel_name == "bfloat16":
            arrays["values"] = library.reinterpret(arrays["values"], "bfloat16")
        parts, per_input, bias = saved.checked_arrays(arrangement, fields["per_input"], arrays)
    convert, sources = partial(_checked_rows, source, record, tuple(parts)), list(parts.values())
    weights = arranged(arrangement, operands, convert, sources, 1 << 22, per_input=per_input)
    return FrozenState(weights, like, bias, activation or fields["activation"], labels)


def _checked_rows(
    source: str, record: Format, names: tuple[str, ...], library: Library, *rows: Array
) -> Parts:
    parts = dict(zip(names, rows, strict=True))
    with saved.reporting_damage(source):
        saved.check_factors(record, library, parts)
    return parts


def _check_is_text(library: Library, name: str, array: Array) -> None:
    dtype, shape = library.dtype_name(array), library.shape(array)
    longest = _LONGEST_DESCRIPTION if name == _DESCRIPTION else math.inf
    if dtype != "uint8" or len(shape) != 1 or not 0 < (shape[0] or 0) <= longest:
        raise ValueError(f"{name} is {dtype} of shape {shape}, but must be a line of uint8.")


def _read(library: Library, key: str, array: Array) -> bytes:
    try:
        return bytes(library.integers(array))
    except (TypeError, RuntimeError) as error:
        if library.can_read(array) or not library.is_dense_in_memory:
            raise
        raise TypeError(
            f"{key!r} has no values here, as under jax.jit or on torch's meta device, and the "
            "layer is described by them. Make the layer outside the traced function, "
            "or let that function close over this tensor and take the others as arguments."
        ) from error


def _parsed(name: str, text: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON ({error}).") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{name} is not a JSON object.")
    return fields


def _checked_fields(fields: dict[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
    """With those that an earlier version lacks."""
    if fields["version"] < 3:
        fields = fields | {"activation": None, "labels": False, "per_input": ()}
    if absent := [name for name in _FIELDS if name not in fields]:
        raise ValueError(f"description lacks {', '.join(absent)}.")
    saved.check_count("out_features", fields["out_features"])
    check_activation(fields["activation"])
    if fields["dtype"] not in dtypes.SUPPORTED:
        raise ValueError(f"dtype is {fields['dtype']!r}, which is not supported.")
    for name in ("bias", _LABELS):
        if fields[name] is not (name in arrays):
            found = "present" if name in arrays else "missing"
            raise ValueError(f"{name} is {found}, but the description has {name}={fields[name]!r}.")
    return fields


def _like(library: Library, dtype: str, device: Any) -> Array:
    if dtype == "bfloat16" and library.name != "torch":  # the import may take a second
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")  # which teaches NumPy and CuPy the name
    try:
        return library.zeros((1, 1), library.supported_dtype(dtype, device), device)
    except (AttributeError, TypeError):
        raise TypeError(
            f"The layer was frozen from {dtype} weights, and {library.name} has no such dtype. "
            "Load it in another library; for NumPy's bfloat16, install ml_dtypes."
        ) from None
