"""Lists, pandas objects and other array-likes as NumPy arrays, or a refusal."""

import sys
from typing import Any

import numpy as np

from ._typing import Array


def to_numpy(argument: str, value: object) -> Array:
    if _is_pandas(value):
        return _from_pandas(argument, value)
    wanted = "an array, or nested lists of numbers"
    if value is None:
        raise TypeError(f"{argument} is None, but must be {wanted}.")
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


def feature_labels(value: Any, axis: int) -> list[Any] | None:
    """The names along `axis` of a pandas object; None where it has only positions."""
    if not _is_pandas(value) or not hasattr(value, "axes"):
        return None
    labels = list(value.axes[axis])
    return None if labels == list(range(len(labels))) else labels


def check_labels(x_labels: list[Any] | None, w_labels: list[Any] | None) -> None:
    if x_labels is None or w_labels is None or x_labels == w_labels:
        return
    reordered = set(x_labels) == set(w_labels)
    raise ValueError(
        f"The feature labels differ: X has {_abridged(x_labels)} and W has {_abridged(w_labels)}. "
        + ("Put X's columns in W's order" if reordered else "Select the same features in both")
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
    if nullable and np.asarray(table.isna()).any():
        return table.to_numpy(dtype=dtype if floating else np.float64, na_value=np.nan)
    return table.to_numpy(dtype=dtype)
