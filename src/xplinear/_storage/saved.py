"""The rules for frozen weights that were saved, in a pickle or a state dict."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._core.library import Library
from .._core.typing import Array, OptionalArray
from .._core.weights import BALANCE, ORDER, Arrangement, Format, Parts, PerInput
from .._dispatch import backend_of
from .._plan.inputs.operands import gather
from .._standard.formats import FORMATS, GGUF_FORMATS
from .._standard.formats.affine import GROUP_STEP, STORED_RANGES, affine
from .._standard.formats.gguf import BLOCKS
from . import gguf_scales

PARTS = ("values", "scales", "offsets")
PER_INPUT = (*BALANCE, *ORDER)
_NAMED = FORMATS | GGUF_FORMATS
# What `from_quantized` may add to the levels.
_ZEROS = {"affine4": range(-255, 129), "affine8": (0, -128)}


def saved_format(storage: Any, parameters: Any, n: Any) -> Format:
    """The format that these describe, for `n` inputs."""
    valid = [*_NAMED, *STORED_RANGES]
    if not (storage is None or isinstance(storage, str)) or storage not in valid:
        raise ValueError(f"storage is {storage!r}. Valid values: {', '.join(map(repr, valid))}.")
    check_count("in_features", n)
    if storage in BLOCKS and n % BLOCKS[storage].weights:
        raise ValueError(f"in_features is {n}, which cuts a block of storage {storage!r}.")
    if isinstance(parameters, (list, tuple)) and all(type(each) is int for each in parameters):
        if storage in _NAMED and not parameters:
            return _NAMED[storage]
        if storage in _ZEROS and len(parameters) == 3:
            group, zero, has_offsets = parameters
            is_group = group == n or (0 < group < n and group % GROUP_STEP == 0)
            if is_group and zero in _ZEROS[storage] and has_offsets in (0, 1):
                return affine(storage, group, zero, has_offsets)
    raise ValueError(
        f"parameters is {parameters!r}, which does not fit storage {storage!r} with {n} inputs."
    )


def lowest_version(arrangement: Arrangement) -> int:
    """Of a state dict that holds these weights, so that earlier releases read what they can."""
    if arrangement.per_input:
        return 3
    record, n = arrangement.format, arrangement.shape[1]
    has_short_group = record.name in STORED_RANGES and n > 0 and n % record.parameters[0] > 0
    return 2 if has_short_group or record.name == "int8_rotated" else 1


def arrays_of_one_kind(named: Mapping[str, Any]) -> dict[str, Array]:
    """`named` as the routes take them, if all are of the first one's library and device."""
    first = next(iter(named))
    for name, value in named.items():
        check_is_array(name, value)
        if backend_of(value) is not backend_of(named[first]):
            raise ValueError(f"{name} and {first} are arrays of different libraries.")
    return dict(zip(named, gather(dict(named)).arrays, strict=True))


def checked_parts(arrangement: Arrangement, arrays: Mapping[str, Array]) -> Parts:
    wanted, storage = dict(arrangement.parts), arrangement.format.name
    for name in PARTS:
        if (name in arrays) != (name in wanted):
            found = "present" if name in arrays else "None"
            raise ValueError(f"{name} is {found}, which does not fit storage {storage!r}.")
    for name, part in wanted.items():
        dtype = arrangement.backend.library.dtype_name(arrays[name])
        if dtype != part.dtype:
            raise ValueError(
                f"{name} has dtype {dtype}, but storage {storage!r} needs {part.dtype}."
            )
        check_shape(name, arrays[name], (arrangement.shape[0], part.columns))
    return {name: arrays[name] for name in wanted}


def check_factors(record: Format, library: Library, parts: Parts) -> None:
    """For any rows. Where they have no values yet, as under a tracer, nothing is checked."""
    with library.computing(library.device(parts["values"])):
        if record.kernel_name in BLOCKS:
            gguf_scales.check_finite(library, "values", record.kernel_name, parts["values"])
        for name in parts.keys() - {"values"}:
            is_finite = library.xp.isfinite(parts[name])
            if library.can_read(is_finite) and not bool(library.xp.all(is_finite)):
                raise ValueError(f"{name} has NaN or infinite values.")


def own_per_input(arrangement: Arrangement, names: Any, arrays: Mapping[str, Array]) -> PerInput:
    """Checked copies of the vectors that were saved under `names`."""
    library, record = arrangement.backend.library, arrangement.format
    valid: list[tuple[str, ...]] = [(), BALANCE] if record.balanced_range else [()]
    valid += [ORDER] if record.name in STORED_RANGES else []
    if not isinstance(names, (list, tuple)) or tuple(names) not in valid:
        raise ValueError(f"per_input is {names!r}, which does not fit storage {record.name!r}.")
    for name in PER_INPUT:
        if (name in arrays) != (name in names):
            found = "present" if name in arrays else "missing"
            raise ValueError(f"{name} is {found}, but per_input is {names!r}.")
    for name in names:
        _check_vector(library, name, arrays[name], arrangement.shape[1])
    return {name: library.copy(arrays[name]) for name in names}


def _check_vector(library: Library, name: str, vector: Array, n: int) -> None:
    dtype, wanted = library.dtype_name(vector), "int32" if name in ORDER else "float32"
    if dtype != wanted:
        raise ValueError(f"{name} has dtype {dtype}, but must have {wanted}.")
    check_shape(name, vector, (n,))
    if library.is_dense_in_memory and not library.can_read(vector):
        return
    values = library.to_numpy(vector)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has NaN or infinite values.")
    if name == "multipliers" and not np.isin(np.frexp(values)[0], (0, 0.5)).all():
        raise ValueError("multipliers has values that are neither a power of two nor 0.")
    if name == "order" and not np.array_equal(np.sort(values), np.arange(n)):
        raise ValueError("order does not name each input once.")


def own_bias(arrangement: Arrangement, arrays: Mapping[str, Array]) -> OptionalArray:
    if "bias" not in arrays:
        return None
    check_shape("bias", arrays["bias"], arrangement.shape[:1])
    return arrangement.backend.library.copy(arrays["bias"])


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError(f"{name} is {value!r}, but must be a count from 0 up.")


def check_is_array(name: str, value: Any) -> None:
    if backend_of(value) is None:
        raise ValueError(f"{name} is a {type(value).__name__}, but must be an array.")


def check_shape(name: str, array: Array, wanted: tuple[int, ...]) -> None:
    if tuple(array.shape) != wanted:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have shape {wanted}.")
