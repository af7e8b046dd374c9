"""The rules for frozen weights that were saved, in a pickle or a state dict."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._core.library import Library
from .._core.typing import Array, OptionalArray, Shape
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


@contextlib.contextmanager
def reporting_damage(source: str) -> Iterator[None]:
    """`source` begins the message of any refusal inside."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{source} is damaged. {error} Load an intact copy, with no tensor cast or cut, or "
            "make the layer again from its weights."
        ) from error


def check_number(source: str, name: str, number: Any, latest: int) -> None:
    """Of a pickle's format, or a state dict's version."""
    with reporting_damage(source):
        if type(number) is not int or number < 1:
            raise ValueError(f"{name} is {number!r}, but must be a whole number from 1 up.")
    if number > latest:
        raise ValueError(
            f"{source} is of {name} {number}, and this release of xplinear reads {name}s up to "
            f"{latest}. Upgrade xplinear."
        )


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


def checked_arrays(
    arrangement: Arrangement, per_input: Any, arrays: Mapping[str, Array]
) -> tuple[Parts, PerInput, OptionalArray]:
    """The parts, and copies of the vectors that `per_input` names and of the bias."""
    library, record, (m, n) = arrangement.backend.library, arrangement.format, arrangement.shape
    valid: list[tuple[str, ...]] = [(), BALANCE] if record.balanced_range else [()]
    valid += [ORDER] if record.name in STORED_RANGES else []
    if not isinstance(per_input, (list, tuple)) or tuple(per_input) not in valid:
        raise ValueError(f"per_input is {per_input!r}, which does not fit storage {record.name!r}.")
    wanted: dict[str, tuple[str, Shape]]
    wanted = {name: (part.dtype, (m, part.columns)) for name, part in arrangement.parts}
    wanted |= {name: ("int32" if name in ORDER else "float32", (n,)) for name in per_input}
    for name in (*PARTS, *PER_INPUT):
        if (name in arrays) != (name in wanted):
            found = "present" if name in arrays else "None" if name in PARTS else "missing"
            fit = f"storage {record.name!r}" if name in PARTS else f"per_input {per_input!r}"
            raise ValueError(f"{name} is {found}, which does not fit {fit}.")
    for name, (dtype, shape) in wanted.items():
        if (found := library.dtype_name(arrays[name])) != dtype:
            raise ValueError(
                f"{name} has dtype {found}, but storage {record.name!r} needs {dtype}."
            )
        check_shape(name, arrays[name], shape)
        if name in per_input:
            _check_vector(library, name, arrays[name])
    if "bias" in arrays:
        check_shape("bias", arrays["bias"], (m,))
    return (
        {name: arrays[name] for name, _ in arrangement.parts},
        {name: library.copy(arrays[name]) for name in per_input},
        library.copy(arrays["bias"]) if "bias" in arrays else None,
    )


def check_factors(record: Format, library: Library, parts: Parts) -> None:
    """For any rows. Where they have no values yet, as under a tracer, nothing is checked."""
    with library.computing(library.device(parts["values"])):
        if record.kernel_name in BLOCKS:
            gguf_scales.check_finite(library, "values", record.kernel_name, parts["values"])
        for name in parts.keys() - {"values"}:
            is_finite = library.xp.isfinite(parts[name])
            if library.can_read(is_finite) and not bool(library.xp.all(is_finite)):
                raise ValueError(f"{name} has NaN or infinite values.")


def _check_vector(library: Library, name: str, vector: Array) -> None:
    if library.is_dense_in_memory and not library.can_read(vector):
        return
    values = library.to_numpy(vector)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} has NaN or infinite values.")
    if name == "multipliers" and not np.isin(np.frexp(values)[0], (0, 0.5)).all():
        raise ValueError("multipliers has values that are neither a power of two nor 0.")
    if name == "order" and not np.array_equal(np.sort(values), np.arange(len(values))):
        raise ValueError("order does not name each input once.")


def check_count(name: str, value: Any) -> None:
    if type(value) is not int or not 0 <= value < 2**48:
        raise ValueError(f"{name} is {value!r}, but must be a count from 0 up.")


def check_is_array(name: str, value: Any) -> None:
    if backend_of(value) is None:
        raise ValueError(f"{name} is a {type(value).__name__}, but must be an array.")


def check_shape(name: str, array: Array, wanted: Shape) -> None:
    if tuple(array.shape) != wanted:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have shape {wanted}.")
