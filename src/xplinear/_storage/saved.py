"""The rules for frozen weights that were saved, in a pickle or a state dict."""

from collections.abc import Mapping
from typing import Any

from .._core.typing import Array, OptionalArray
from .._core.weights import Arrangement, Format, Parts
from .._dispatch import backend_of
from .._plan.inputs.operands import gather
from .._standard.formats import FORMATS, GGUF_FORMATS
from .._standard.formats.affine import GROUP_STEP, STORED_RANGES, affine
from .._standard.formats.gguf import BLOCKS

PARTS = ("values", "scales", "offsets")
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


def needs_newest_reader(arrangement: Arrangement) -> bool:
    """Other weights are saved under the number before, so that earlier releases still read them."""
    record, n = arrangement.format, arrangement.shape[1]
    has_short_group = record.name in STORED_RANGES and n > 0 and n % record.parameters[0] > 0
    return has_short_group or record.name == "int8_rotated"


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
