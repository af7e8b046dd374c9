"""Bring a call's operands into one library, on one device, or refuse them."""

from typing import Any, NamedTuple

import numpy as np

from ..._core import dtypes
from ..._core.library import Library
from ..._core.routes import Backend
from ..._core.typing import Array, OwnArray
from ..._dispatch import NUMPY, backend_of
from . import array_likes, units

# Operands that may be None. `b` may be a number too.
_OPTIONAL = ("b", "mask", "bias", "sinks")


class Operands(NamedTuple):
    backend: Backend
    device: Any
    arrays: list[Any]  # in the order given; None and a scalar b stay as they are


def gather(named: dict[str, Any]) -> Operands:
    """The operands as arrays of one library. `named` maps argument names to what was passed."""
    values: dict[str, Any] = {}
    owners: dict[str, Backend] = {}
    found_units: dict[str, list[Any]] = {argument: [] for argument in named}
    for argument, value in named.items():
        owner = backend_of(value)
        if owner is not None:
            owners[argument] = owner
            values[argument] = owner.library.adopt(argument, value)
            if values[argument] is not value and (unit := units.unit_of(value)) is not None:
                found_units[argument].append(unit)
        elif value is None and argument in _OPTIONAL:
            values[argument] = None
        elif argument == "b" and _is_number(value):
            values[argument] = _python_number(value)

    backend = _common_backend(owners)
    library = backend.library
    device = _common_device(library, {name: values[name] for name in owners})
    for argument in owners:
        dtypes.check_supported(argument, library.dtype_name(values[argument]))
    if len(values) < len(named):
        _convert_array_likes(named, values, found_units, library, device)
    if any(found_units.values()):
        units.check(found_units)
    return Operands(backend, device, [values[argument] for argument in named])


def result_dtype(
    library: Library, device: Any, operands: list[Any], b: Any = None, *, floating: bool = False
) -> str:
    """The table's dtype for arrays `operands` and a bias; `floating` rules out an integer."""
    strong = [library.dtype_name(operand) for operand in operands]
    weak_kinds = ["real"] if floating else []
    if is_python_number(b):
        weak_kinds.append(dtypes.number_kind(b))
    elif b is not None and library.is_weak_scalar(b):
        weak_kinds.append(dtypes.dtype_kind(library.dtype_name(b)))
    elif b is not None:
        strong.append(library.dtype_name(b))
    promoted = dtypes.promote(strong, weak_kinds, library.default_dtypes(device))
    if promoted == "int32" and "int64" in strong:  # MLX has int64, though not as its default
        promoted = "int64"
    return library.supported_dtype(promoted, device)


def is_python_number(value: object) -> bool:
    return isinstance(value, (int, float, complex))


def _is_number(value: object) -> bool:
    if isinstance(value, np.generic):
        return value.dtype.kind in "biufc" or value.dtype.name == "bfloat16"
    return is_python_number(value)


def _python_number(value: Any) -> Any:
    if not isinstance(value, np.generic):
        return value
    kind = value.dtype.kind
    number: Any = value
    return complex(number) if kind == "c" else int(number) if kind in "biu" else float(number)


def _common_backend(owners: dict[str, Backend]) -> Backend:
    chosen, chosen_for = NUMPY, ""
    for argument, owner in owners.items():
        if not chosen_for or (chosen is NUMPY and owner.library.accepts_numpy):
            chosen, chosen_for = owner, argument
        elif owner is not chosen and not (owner is NUMPY and chosen.library.accepts_numpy):
            raise TypeError(
                f"{chosen_for} is a {chosen.library.title} array and {argument} is a "
                f"{owner.library.title} array. Nothing is moved between libraries: convert one of "
                "them to the other's."
            )
    return chosen


def _common_device(library: Library, arrays: dict[str, Array]) -> Any:
    chosen, chosen_for = None, ""
    for argument, array in arrays.items():
        device = library.device(array)
        if device is None:
            continue
        if chosen is None:
            chosen, chosen_for = device, argument
        elif device != chosen:
            raise ValueError(
                f"{chosen_for} is on device {chosen} and {argument} is on device {device}. "
                "Nothing is moved between devices: move one of them to the other's."
            )
    return chosen


def _convert_array_likes(
    named: dict[str, Any],
    values: dict[str, Any],
    found_units: dict[str, list[Any]],
    library: Library,
    device: Any,
) -> None:
    """Add to `values` each operand that is not a library's array yet."""
    lists: dict[str, tuple[Any, str]] = {}
    for argument, value in named.items():
        if argument in values:
            continue
        leaf = array_likes.first_leaf(value)
        owner = backend_of(leaf)
        if owner is not None and owner is not NUMPY:
            raise TypeError(
                f"{argument} is a list of {owner.library.title} arrays. Join them into one array "
                "with that library's stack."
            )
        is_list = is_python_number(leaf) and not isinstance(leaf, np.generic)
        traced_dtype = library.traced_list_dtype(value) if is_list else None
        if traced_dtype is not None:
            lists[argument] = value, traced_dtype
            continue
        host = array_likes.to_numpy(argument, value, found_units[argument])
        dtype = NUMPY.library.dtype_name(host)
        dtypes.check_supported(argument, dtype)
        if is_list:
            lists[argument] = host, dtype
        else:
            values[argument] = _send(host, dtype, library, device)

    # Lists of Python numbers take the width of the floating arrays beside them.
    strong = [
        library.dtype_name(value)
        for argument, value in values.items()
        if argument not in ("mask", "bias", "sinks")
        and value is not None
        and not is_python_number(value)
    ]
    for argument, (host, found) in lists.items():
        dtype, kind = found, dtypes.dtype_kind(found)
        if kind != "integer":
            dtype = dtypes.promote(strong, [kind], library.default_dtypes(device))
            if argument in ("bias", "sinks") and kind == "real":
                dtype = "float64" if dtype == "float64" else "float32"  # as the scores are
        values[argument] = _send(host, dtype, library, device)


def _send(host: OwnArray, dtype: str, library: Library, device: Any) -> Array:
    supported = library.supported_dtype(dtype, device)
    if dtype == "int64" and supported != dtype and not np.array_equal(host.astype(supported), host):
        # Timestamps and identifiers would wrap around on a device with 32-bit integers.
        supported = library.default_dtypes(device)[1]
    return library.from_numpy(host, supported, device)
