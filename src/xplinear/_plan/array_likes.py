"""Lists, pandas objects and other array-likes as NumPy arrays, or a refusal."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core.typing import Array


def to_numpy(argument: str, value: Any) -> Array:
    if _is_pandas(value):
        return _from_pandas(argument, value)
    wanted = "an array, or nested lists of numbers"
    if value is None:
        raise TypeError(f"{argument} is None, but must be {wanted}.")
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        raise TypeError(
            f"{argument} is a lazy {type(value).__name__}, and converting it would compute it. "
            f"Pass its Dask array ({argument}.to_dask_array() or {argument}.data), or compute it."
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{argument} is ragged: its rows differ in length. Pad them to one length."
        ) from error
    if array.dtype.kind in "OSUTMm":
        found = "text" if array.dtype.kind in "SUT" else "values that are not machine numbers"
        raise TypeError(
            f"{argument} is a {type(value).__name__} that holds {found}, but must be {wanted}."
        )
    return array


def first_leaf(value: object) -> object:
    """The first element of nested lists: 0.0 if they are empty, as NumPy takes them."""
    while isinstance(value, list | tuple | range):
        if not value:
            return 0.0
        value = value[0]
    return value


def inner_arrays(value: object) -> Iterator[Array]:
    """The NumPy arrays among the rows of nested lists. Rows of numbers are not walked."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], float | int):
        for row in value:
            yield from inner_arrays(row)


def feature_labels(value: Any, axis: int) -> list[Any] | None:
    """The labels along `axis` of a pandas object; None for anything else."""
    if not _is_pandas(value) or not hasattr(value, "axes"):
        return None
    # NaN is not equal to itself, and pandas.NA cannot be compared.
    is_missing = sys.modules["pandas"].isna
    return [None if is_missing(label) is True else label for label in value.axes[axis].tolist()]


def check_labels(
    x_labels: list[Any] | None, w_labels: list[Any] | None, names: tuple[str, str] = ("X", "W")
) -> None:
    if x_labels is None or w_labels is None or x_labels == w_labels:
        return
    reordered = set(x_labels) == set(w_labels)
    # The default 0, 1, 2, ... are only positions, unless the other side has them in another order.
    if not reordered and any(labels == list(range(len(labels))) for labels in (x_labels, w_labels)):
        return
    x, w = names
    raise ValueError(
        f"The feature labels differ: {x} has {_abridged(x_labels)} and {w} has "
        f"{_abridged(w_labels)}. "
        + (f"Put {x}'s columns in {w}'s order" if reordered else "Select the same features in both")
        + ", or call .to_numpy() on one of them to match by position."
    )


def _abridged(labels: list[Any]) -> str:
    return f"{labels[:12]}" + (f" and {len(labels) - 12} more" if len(labels) > 12 else "")


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value, (pandas.DataFrame, pandas.Series, pandas.api.extensions.ExtensionArray)
    )


def _from_pandas(argument: str, table: Any) -> Array:
    name = getattr(table, "name", None) if table.ndim == 1 else None
    columns = list(table.dtypes.items()) if table.ndim == 2 else [(name, table.dtype)]
    unusable = [f"{label!r} ({dtype})" for label, dtype in columns if dtype.kind not in "biufc"]
    if unusable:
        raise TypeError(
            f"{argument} has columns that are not numeric: {', '.join(unusable)}. Drop them, "
            "convert them with pandas.to_numeric, or encode them with pandas.get_dummies."
        )
    # Nullable columns name their NumPy dtype `numpy_dtype`, and sparse ones `subtype`.
    dtypes = {getattr(d, "numpy_dtype", getattr(d, "subtype", d)) for _, d in columns}
    # Columns combine as operands do: integers beside floating columns do not widen them.
    floating = [dtype for dtype in dtypes if dtype.kind in "fc"]
    dtype = np.result_type(*(floating or dtypes or [np.float64]))
    if dtype == np.float16 and len(dtypes) > 1:
        dtype = np.dtype(np.float32)  # float16 would turn large integers into infinities
    nullable = any(not isinstance(dtype, np.dtype) for _, dtype in columns)
    if nullable and _has_missing(table):
        return table.to_numpy(dtype=dtype if floating else np.float64, na_value=np.nan)
    return table.to_numpy(dtype=dtype)


def _has_missing(table: Any) -> bool:
    # Column by column: pandas warns when it joins sparse columns with different fill values.
    columns = (column for _, column in table.items()) if table.ndim == 2 else [table]
    return any(column.isna().any() for column in columns)
