"""Lists, tables and other array-likes as NumPy arrays, or a refusal."""

from typing import Any

import numpy as np

from ..._core.typing import OwnArray as Array
from ..._dispatch import NUMPY, backend_of
from . import tables, units

_WANTED = "an array, or nested lists of numbers"
_NUMBERS = frozenset([bool, int, float, complex, *np.sctypeDict.values()])


def to_numpy(argument: str, value: Any, found_units: list[Any]) -> Array:
    """The units of the quantities in `value` are added to `found_units`."""
    if value is None:
        raise TypeError(f"{argument} is None, but must be {_WANTED}.")
    plain = _plain(argument, value, found_units)
    try:
        array = np.asarray(plain)
    except ValueError as error:
        raise _ragged(argument) from error
    if array.dtype.kind in "OSUTMm" and array is not value:  # whose dtype is refused by name
        _refuse_layer(argument, first_leaf(value))
        found = "text" if array.dtype.kind in "SUT" else "values that are not machine numbers"
        raise TypeError(
            f"{argument} is a {type(value).__name__} that holds {found}, but must be {_WANTED}."
        )
    return NUMPY.library.adopt(argument, array)


def unit_in(value: Any) -> Any:
    """The unit of a quantity, however it is wrapped or listed; else None."""
    if value is None or backend_of(value) is not None:
        return units.unit_of(value) if isinstance(value, np.ndarray) else None
    if isinstance(value, list | tuple):
        if _NUMBERS.issuperset(map(type, value)):
            return None
        return next((unit for unit in map(unit_in, value) if unit is not None), None)
    if tables.is_from(value, "xarray", "DataArray", "Variable"):
        return unit_in(value.data)
    is_wrapper = hasattr(type(value), "__array__") and not hasattr(type(value), "__len__")
    unit = units.unit_of(value)
    return units.unit_of(np.asanyarray(value)) if unit is None and is_wrapper else unit


def first_leaf(value: object) -> object:
    """The first element of nested lists: 0.0 if they are empty, as NumPy takes them."""
    while isinstance(value, list | tuple | range):
        if not value:
            return 0.0
        value = value[0]
    return value


def _plain(argument: str, value: Any, found_units: list[Any]) -> Any:
    """Nested lists of numbers and plain arrays: joining any others would drop masks and units."""
    if isinstance(value, list | tuple):
        if _NUMBERS.issuperset(map(type, value)):
            return value
        return [_plain(argument, item, found_units) for item in value]
    if isinstance(value, np.ndarray) and tables.holds_vectors(value):
        return _rows(argument, value, found_units)
    if type(value) is np.ndarray or type(value) in _NUMBERS:
        return value
    if _is_lazy(value):
        raise TypeError(
            f"{argument} is a lazy {type(value).__name__}, and converting it would compute it. "
            f"Pass its Dask array ({argument}.to_dask_array() or {argument}.data), or compute it."
        )
    if tables.is_from(value, "xarray", "DataArray", "Variable"):
        value = value.data
    unit = units.unit_of(value)
    if not isinstance(value, np.ndarray):
        value = _as_array(argument, tables.numeric(argument, units.magnitude(value)))
        unit = units.unit_of(value) if unit is None else unit
    if unit is not None:
        found_units.append(unit)
    if tables.holds_vectors(value):
        return _rows(argument, value, found_units)
    return NUMPY.library.adopt(argument, value)


def _rows(argument: str, column: Array, found_units: list[Any]) -> list[Any]:
    """The vectors of a column, with NaN for each that is missing."""
    rows = [
        None if tables.is_missing(row) else _plain(argument, _with_nan(row), found_units)
        for row in column
    ]
    first = _as_array(argument, next(row for row in rows if row is not None))
    missing = np.full(first.shape, np.nan, first.dtype if first.dtype.kind == "f" else None)
    return [missing if row is None else row for row in rows]


def _with_nan(row: Any) -> Any:
    if not isinstance(row, list) or _NUMBERS.issuperset(map(type, row)):
        return row
    return [np.nan if tables.is_missing(cell) else cell for cell in row]


def _as_array(argument: str, value: Any) -> Array:
    """With the subclass that its `__array__` gives."""
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise _ragged(argument) from error
    if not isinstance(array, np.ma.MaskedArray):
        return array
    # Readers of netCDF files give masked arrays even where nothing is missing.
    if array.dtype.names is None and np.ma.getmask(array).any():
        raise TypeError(
            f"{argument} converts to a masked array, and the product would ignore its mask. Say "
            f"what masked entries count as: np.asanyarray({argument}).filled(0) or .filled(np.nan)."
        )
    return array.data


def _refuse_layer(argument: str, value: object) -> None:
    """The layers' classes stand above this module, so they are known by their members."""
    if not (callable(value) and hasattr(value, "in_features")):
        return
    name = "frozen" if hasattr(value, "thaw") else "layer"
    weights = "frozen.thaw().weight" if name == "frozen" else "layer.weight"
    raise TypeError(
        f"{argument} holds a {type(value).__name__}, which is a layer, but must be an array. Call "
        f"it as {name}(X), or pass {weights}."
    )


def _ragged(argument: str) -> ValueError:
    return ValueError(f"{argument} is ragged: its rows differ in length. Pad them to one length.")


def _is_lazy(value: Any) -> bool:
    value = units.magnitude(value)  # without Dask, a quantity's own method fails
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None
