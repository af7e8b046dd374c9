"""Bring a call's operands into one library, on one device, or refuse them."""

from typing import Any, NamedTuple

import numpy as np

from . import _array_likes, _dtypes
from ._backends import NUMPY, Backend, backend_of
from ._typing import Array

# Operands that may be None. `b` may be a number too.
_OPTIONAL = ("b", "mask", "bias")


class Operands(NamedTuple):
    backend: Backend
    device: Any
    arrays: list[Any]  # in the order given; None and a scalar b stay as they are


def gather(named: dict[str, Any]) -> Operands:
    """The operands as arrays of one backend. `named` maps argument names to what was passed."""
    values: dict[str, Any] = {}
    owners: dict[str, Backend] = {}
    for argument, value in named.items():
        owner = backend_of(value)
        if owner is not None:
            owners[argument] = owner
            values[argument] = owner.adopt(argument, value)
        elif value is None and argument in _OPTIONAL:
            values[argument] = None
        elif argument == "b" and _is_number(value):
            values[argument] = _python_number(value)

    backend = _common_backend(owners)
    device = _common_device(backend, {name: values[name] for name in owners})
    for argument in owners:
        _dtypes.check_supported(argument, backend.dtype_name(values[argument]))
    if len(values) < len(named):
        _convert_array_likes(named, values, backend, device)
    return Operands(backend, device, [values[argument] for argument in named])


def result_dtype(
    backend: Backend, device: Any, operands: list[Any], b: Any = None, *, floating: bool = False
) -> str:
    """The table's dtype for arrays `operands` and a bias; `floating` rules out an integer."""
    dtypes = [backend.dtype_name(operand) for operand in operands]
    weak_kinds = ["real"] if floating else []
    if is_python_number(b):
        weak_kinds.append(_dtypes.number_kind(b))
    elif b is not None and backend.is_weak_scalar(b):
        weak_kinds.append(_dtypes.dtype_kind(backend.dtype_name(b)))
    elif b is not None:
        dtypes.append(backend.dtype_name(b))
    promoted = _dtypes.promote(dtypes, weak_kinds, backend.default_dtypes(device))
    return backend.offered(promoted, device)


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
        if not chosen_for or (chosen is NUMPY and owner.accepts_numpy):
            chosen, chosen_for = owner, argument
        elif owner is not chosen and not (owner is NUMPY and chosen.accepts_numpy):
            raise TypeError(
                f"{chosen_for} is a {chosen.library} array and {argument} is a {owner.library} "
                "array. Nothing is moved between libraries: convert one of them to the other's."
            )
    return chosen


def _common_device(backend: Backend, arrays: dict[str, Array]) -> Any:
    chosen, chosen_for = None, ""
    for argument, array in arrays.items():
        device = backend.device(array)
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
    named: dict[str, Any], values: dict[str, Any], backend: Backend, device: Any
) -> None:
    """Add to `values` each operand that is not a library's array yet."""
    lists: dict[str, tuple[Any, str]] = {}
    for argument, value in named.items():
        if argument in values:
            continue
        leaf = _array_likes.first_leaf(value)
        owner = backend_of(leaf)
        if owner is not None and owner is not NUMPY:
            raise TypeError(
                f"{argument} is a list of {owner.library} arrays. Join them into one array with "
                "that library's stack."
            )
        is_list = is_python_number(leaf) and not isinstance(leaf, np.generic)
        traced_dtype = backend.traced_list_dtype(value) if is_list else None
        if traced_dtype is not None:
            lists[argument] = value, traced_dtype
            continue
        for row in _array_likes.inner_arrays(value):
            NUMPY.adopt(argument, row)  # joining masked rows would drop their masks
        host = NUMPY.adopt(argument, _array_likes.to_numpy(argument, value))
        dtype = NUMPY.dtype_name(host)
        _dtypes.check_supported(argument, dtype)
        if is_list:
            lists[argument] = host, dtype
        else:
            values[argument] = _send(host, dtype, backend, device)

    # Lists of Python numbers take the width of the floating arrays beside them.
    strong = [
        backend.dtype_name(value)
        for argument, value in values.items()
        if argument not in ("mask", "bias") and value is not None and not is_python_number(value)
    ]
    for argument, (host, found) in lists.items():
        dtype, kind = found, _dtypes.dtype_kind(found)
        if kind != "integer":
            dtype = _dtypes.promote(strong, [kind], backend.default_dtypes(device))
            if argument == "bias" and kind == "real":
                dtype = "float64" if dtype == "float64" else "float32"  # as the scores are
        values[argument] = _send(host, dtype, backend, device)


def _send(host: Array, dtype: str, backend: Backend, device: Any) -> Array:
    offered = backend.offered(dtype, device)
    if dtype == "int64" and offered != dtype and not np.array_equal(host.astype(offered), host):
        # Timestamps and identifiers would wrap around on a device with 32-bit integers.
        offered = backend.default_dtypes(device)[1]
    return backend.from_numpy(host, offered, device)
