"""What a frozen layer's state dict holds. A change needs a new version and a migration."""

import contextlib
import difflib
import importlib
import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from .._core import dtypes
from .._core.library import Library
from .._core.typing import Array
from .._core.weights import Parts, joined, row_blocks
from .._plan.frozen.plan import FrozenState, arranged, arrangement_of, check_quantize_inputs
from .._plan.inputs.operands import gather
from .._plan.linear.plan import check_activation
from . import saved
from .checkpoints import check_is_mapping

VERSION = 2  # which added short last groups and "int8_rotated", and no field

_DESCRIPTION = "description"  # JSON, as an array of bytes: safetensors stores nothing else
_FIELDS = ("storage", "parameters", "in_features", "out_features", "dtype", "bias")
_LONGEST_DESCRIPTION = 4096


class _NotFoundError(KeyError, ValueError):
    """A missing key is a wrong prefix, as for `Linear`, or else damage."""


def of_frozen(layer: FrozenState, prefix: str) -> dict[str, Array]:
    held = layer.weights.arrangement
    library, (m, n) = held.backend.library, held.shape
    blocks = map(layer.weights.parts, row_blocks(library, layer.like, held.shape, 1 << 22))
    tensors = joined(library, blocks, m)
    if held.format.kernel_name == "bfloat16" and library.has_views:
        # Every library can load the bits.
        tensors["values"] = library.reinterpret(tensors["values"], "uint16")
    if layer.bias is not None:
        tensors["bias"] = library.copy(layer.bias)
    description = {
        "version": 2 if saved.needs_newest_reader(held) else 1,
        "storage": held.format.name,
        "parameters": held.format.parameters,
        "in_features": n,
        "out_features": m,
        "dtype": library.dtype_name(layer.like),
        "bias": layer.bias is not None,
    }
    text = np.array(list(json.dumps(description).encode()), np.uint8)
    tensors[_DESCRIPTION] = library.from_numpy(text, "uint8", held.device)
    return {prefix + name: tensor for name, tensor in tensors.items()}


def to_frozen(
    tensors: Mapping[str, Any], prefix: str, activation: Any, quantize_inputs: Any
) -> FrozenState:
    check_activation(activation)
    check_is_mapping(tensors)
    _check_has_description(tensors, prefix)
    with _reporting_damage(prefix):
        names = [name for name in (_DESCRIPTION, *saved.PARTS, "bias") if prefix + name in tensors]
        arrays = saved.arrays_of_one_kind({name: tensors[prefix + name] for name in names})
        operands = gather({_DESCRIPTION: arrays[_DESCRIPTION]})
        library = operands.backend.library
        _check_is_text(library, arrays[_DESCRIPTION])
    text = _read(library, prefix + _DESCRIPTION, arrays[_DESCRIPTION])
    with _reporting_damage(prefix):
        fields = _parsed(text)
    if fields["version"] > VERSION:
        raise ValueError(
            f"This state dict is of version {fields['version']}, and this release of xplinear "
            f"reads versions up to {VERSION}. Upgrade xplinear."
        )
    with _reporting_damage(prefix):
        _check_fields(fields, "bias" in arrays)
        shape = fields["out_features"], fields["in_features"]
        record = saved.saved_format(fields["storage"], fields["parameters"], shape[1])
    check_quantize_inputs(quantize_inputs, record)
    like = _like(library, fields["dtype"], operands.device)
    with _reporting_damage(prefix):
        arrangement = arrangement_of(like, record, shape, quantize_inputs)
        is_bits = "values" in arrays and library.dtype_name(arrays["values"]) == "uint16"
        if is_bits and arrangement.parts[0][1].dtype == record.kernel_name == "bfloat16":
            arrays["values"] = library.reinterpret(arrays["values"], "bfloat16")
        parts, bias = saved.checked_parts(arrangement, arrays), saved.own_bias(arrangement, arrays)
    convert = partial(_named, tuple(parts))
    weights = arranged(arrangement, operands, convert, list(parts.values()), 1 << 22)
    return FrozenState(weights, like, bias, activation, None)


def _named(names: tuple[str, ...], library: Library, *parts: Array) -> Parts:
    return dict(zip(names, parts, strict=True))


def _check_has_description(tensors: Mapping[str, Any], prefix: str) -> None:
    key = prefix + _DESCRIPTION
    if key in tensors:
        return
    nearest = difflib.get_close_matches(key, [str(name) for name in tensors], n=5, cutoff=0)
    mend = " Load dense weights with Linear.from_state_dict, and freeze that."
    raise _NotFoundError(
        f"There is no tensor {key!r}. The nearest keys are {nearest}."
        + (mend if prefix + "weight" in tensors else "")
    )


@contextlib.contextmanager
def _reporting_damage(prefix: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The state dict is damaged{f' under {prefix!r}' if prefix else ''}. {error} Load an "
            "intact copy, with no tensor cast or cut."
        ) from error


def _check_is_text(library: Library, array: Array) -> None:
    dtype, shape = library.dtype_name(array), library.shape(array)
    if dtype != "uint8" or len(shape) != 1 or not 0 < (shape[0] or 0) <= _LONGEST_DESCRIPTION:
        raise ValueError(f"description is {dtype} of shape {shape}, but must be a line of uint8.")


def _read(library: Library, key: str, array: Array) -> bytes:
    try:
        return bytes(library.integers(array))
    except (TypeError, RuntimeError) as error:
        if library.can_read(array) or not library.is_dense_in_memory:
            raise
        raise TypeError(
            f"{key!r} has no values here, as under jax.jit or on torch's meta device, and the "
            "layer's storage and shape are in them. Make the layer outside the traced function, "
            "or let that function close over this one tensor and take the others as arguments."
        ) from error


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(text.decode())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"description is not JSON ({error}).") from None
    version = fields.get("version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"version is {version!r}, but must be a whole number from 1 up.")
    return dict(fields)


def _check_fields(fields: dict[str, Any], has_bias: bool) -> None:
    if missing := [name for name in _FIELDS if name not in fields]:
        raise ValueError(f"description lacks {', '.join(missing)}.")
    saved.check_count("out_features", fields["out_features"])
    if fields["dtype"] not in dtypes.SUPPORTED:
        raise ValueError(f"dtype is {fields['dtype']!r}, which is not supported.")
    if fields["bias"] is not has_bias:
        found = "present" if has_bias else "missing"
        raise ValueError(f"bias is {found}, but the description has bias={fields['bias']!r}.")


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
