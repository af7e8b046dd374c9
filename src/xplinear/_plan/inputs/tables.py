"""The columns of pandas, polars, Arrow and other tables: numbers, or a refusal by name.

Only libraries that are already imported are looked at. Missing values become NaN.
"""

import math
import sys
from typing import Any

import numpy as np

from ..._core.typing import OwnArray as Array

# The dataframe interchange protocol's DtypeKind, for the columns that hold no numbers.
_PROTOCOL_KINDS = {21: "text", 22: "datetime", 23: "categorical"}
_EXTENSION_ARRAY = "pandas.api.extensions", "ExtensionArray"


def is_from(value: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(value, getattr(loaded, c, ())) for c in classes)


def unwrapped(value: Any) -> Any:
    """The table behind a narwhals wrapper or a polars column of structs; else `value`."""
    if is_from(value, "narwhals", "DataFrame", "Series"):
        value = value.to_native()
    if is_from(value, "polars", "Series") and is_from(value.dtype, "polars", "Struct"):
        return value.struct.unnest()
    return value


def is_missing(cell: object) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or is_from(cell, "pandas.api.typing", "NAType")


def holds_vectors(column: Any) -> bool:
    """Whether this is a 1-D NumPy or pandas column of objects that are lists or arrays."""
    if column.ndim != 1 or column.dtype.kind != "O":
        return False
    first = next((cell for cell in column if not is_missing(cell)), None)
    return isinstance(first, list | tuple) or bool(getattr(first, "ndim", 0))


def vector_column(value: Any) -> Any:
    """A column with a vector in each row, such as an embedding, or a table's only one; or None."""
    if is_from(value, "pandas", "DataFrame") and value.shape[1] == 1:
        value = value.iloc[:, 0]
    elif is_from(value, "polars", "DataFrame") and value.width == 1:
        value = value.to_series()
    elif is_from(value, "pyarrow", "Table", "RecordBatch") and value.num_columns == 1:
        value = value.column(0)
    if is_from(value, "pandas", "Series") or is_from(value, *_EXTENSION_ARRAY):
        return value if holds_vectors(value) else None
    if is_from(value, "polars", "Series"):
        return value if is_from(value.dtype, "polars", "List", "Array") else None
    if is_from(value, "pyarrow", "Array", "ChunkedArray"):
        lists = (
            "ListType",
            "LargeListType",
            "FixedSizeListType",
            "ListViewType",
            "FixedShapeTensorType",
        )
        return value if is_from(value.type, "pyarrow", *lists) else None
    return None


def numeric(argument: str, value: Any) -> Any:
    """A table or a column in a form that NumPy converts rightly; any other value as it is."""
    value = unwrapped(value)
    column = vector_column(value)
    if is_from(column, "polars", "Series"):
        return _from_polars(argument, column)
    if is_from(getattr(column, "type", None), "pyarrow", "FixedShapeTensorType"):
        whole = column.combine_chunks() if hasattr(column, "chunks") else column
        return _tensors(whole)
    if column is not None:
        return column
    if is_from(value, "pandas", "DataFrame", "Series", "Index") or is_from(
        value, *_EXTENSION_ARRAY
    ):
        return _from_pandas(argument, value)
    if is_from(value, "polars", "DataFrame", "Series"):
        return _from_polars(argument, value)
    if is_from(value, "pyarrow", "Table", "RecordBatch"):
        columns = _from_arrow(argument, value.column_names, value.columns)
        return np.stack(columns, axis=1) if columns else np.empty((value.num_rows, 0))
    if is_from(value, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(argument, [None], [value])[0]
    if hasattr(type(value), "__dataframe__"):
        _check_interchange(argument, value.__dataframe__())
    return value


def _tensors(column: Any) -> Array:
    """Arrow's own conversion would read a missing tensor as whatever lies in its place."""
    is_there, found = np.asarray(column.is_valid()), column.drop_null().to_numpy_ndarray()
    if is_there.all():
        return found
    array = np.full((len(column), *found.shape[1:]), np.nan, np.result_type(found, np.float32))
    array[is_there] = found
    return array


def _refuse(argument: str, unusable: list[tuple[Any, Any]], convert: str, encode: str) -> None:
    if unusable:
        named = ", ".join(f"{label!r} ({dtype})" for label, dtype in unusable)
        raise TypeError(
            f"{argument} has columns that are not numeric: {named}. Drop them, convert them with "
            f"{convert}, or encode them with {encode}. Pass a column of vectors by itself."
        )


def _from_pandas(argument: str, table: Any) -> Array:
    kinds = _pandas_dtypes(table)
    if any(dtype.kind not in "biufc" for dtype in kinds):
        name = getattr(table, "name", None) if table.ndim == 1 else None
        columns = table.dtypes.items() if table.ndim == 2 else [(name, table.dtype)]
        unusable = [(label, dtype) for label, dtype in columns if dtype.kind not in "biufc"]
        _refuse(argument, unusable, "pandas.to_numeric", "pandas.get_dummies")
    # Nullable columns name their NumPy dtype `numpy_dtype`, and sparse ones `subtype`.
    dtypes = {getattr(d, "numpy_dtype", getattr(d, "subtype", d)) for d in kinds}
    # Columns combine as operands do: integers beside floating columns do not widen them.
    floating = [dtype for dtype in dtypes if dtype.kind in "fc"]
    dtype = np.result_type(*(floating or dtypes or [np.float64]))
    if dtype == np.float16 and len(dtypes) > 1:
        dtype = np.dtype(np.float32)  # float16 would turn large integers into infinities
    nullable = any(not isinstance(dtype, np.dtype) for dtype in kinds)
    if nullable and _has_missing(table):
        return table.to_numpy(dtype=dtype if floating else np.float64, na_value=np.nan)
    return table.to_numpy(dtype=dtype)


def _pandas_dtypes(table: Any) -> set[Any]:
    if table.ndim == 1:
        return {table.dtype}
    # `dtypes` makes a Series with an entry for each column, which takes longer than a product.
    blocks = getattr(getattr(table, "_mgr", None), "blocks", None)
    return set(table.dtypes) if blocks is None else {block.dtype for block in blocks}


def _has_missing(table: Any) -> bool:
    # Column by column: pandas warns when it joins sparse columns with different fill values.
    columns = (column for _, column in table.items()) if table.ndim == 2 else [table]
    return any(column.isna().any() for column in columns)


def _from_polars(argument: str, table: Any) -> Any:
    polars = sys.modules["polars"]

    def is_usable(dtype: Any) -> bool:
        if is_column and isinstance(dtype, polars.Array | polars.List):
            return is_usable(dtype.inner)
        return bool(dtype.is_numeric()) or dtype in (polars.Boolean, polars.Null)

    def would_be_objects(column: Any) -> bool:
        is_nullable = column.dtype == polars.Boolean and column.null_count() > 0
        return bool(is_nullable or column.dtype.is_decimal())

    is_column = isinstance(table, polars.Series)
    columns = [table] if is_column else table.get_columns()
    unusable = [(column.name, column.dtype) for column in columns if not is_usable(column.dtype)]
    _refuse(argument, unusable, "cast, in a unit of your choice", "to_dummies")
    if not any(map(would_be_objects, columns)):
        return table
    if not is_column and any(column.dtype.is_float() for column in columns):
        return table  # polars gives all columns a floating dtype by itself
    return table.cast(polars.Float64)


def _from_arrow(argument: str, names: list[Any], columns: list[Any]) -> list[Array]:
    types = sys.modules["pyarrow"].types

    def is_usable(kind: Any) -> bool:
        if types.is_run_end_encoded(kind):
            return is_usable(kind.value_type)
        if hasattr(kind, "storage_type"):  # an extension, which may stand for a date or a period
            return bool(kind.extension_name == "arrow.bool8")
        tests = types.is_integer, types.is_floating, types.is_boolean, types.is_null
        return any(test(kind) for test in tests)

    pairs = zip(names, columns, strict=True)
    unusable = [(name, column.type) for name, column in pairs if not is_usable(column.type)]
    _refuse(argument, unusable, "cast, in a unit of your choice", "one column for each category")
    arrays = [np.asarray(column) for column in columns]
    # Booleans with nulls come as objects, whose None becomes NaN.
    return [array.astype(np.float64) if array.dtype == object else array for array in arrays]


def _check_interchange(argument: str, frame: Any) -> None:
    if not hasattr(frame, "get_column_by_name"):
        return
    kinds = {name: int(frame.get_column_by_name(name).dtype[0]) for name in frame.column_names()}
    unusable = [(name, _PROTOCOL_KINDS[k]) for name, k in kinds.items() if k in _PROTOCOL_KINDS]
    _refuse(argument, unusable, "a cast", "one column for each category")
