"""Operands are matched by position, so labels that say otherwise are refused."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.calls import LinearCall
from ..._core.warning import warn
from ..._dispatch import backend_of
from .tables import is_from, unwrapped

# Axes with one role are matched with each other. A role's first word is its kind: one of these,
# or "row".
FEATURE, OUTPUT = "feature", "output"


class LayerLabels(NamedTuple):
    """What a layer remembers of labelled weights. It stands for a W of shape (m, n)."""

    inputs: list[Any] | None
    outputs: list[Any] | None
    is_strict: bool  # whether the inputs came from pandas


class Term(NamedTuple):
    """An operand as the caller gave it, and the roles of its last axes."""

    argument: str
    value: Any
    roles: Sequence[str]


def may_have_labels(value: Any) -> bool:
    while isinstance(value, list | tuple) and value and not hasattr(value, "_fields"):
        value = value[0]
    if value is None or isinstance(value, (int, float, complex, np.generic)):
        return False
    return backend_of(value) is None


def leading(count: int) -> list[str]:
    """The roles of axes that broadcast, which are counted from the last."""
    return [f"row {axis}" for axis in range(-count, 0)]


def check(*terms: Term) -> None:
    """Compare the labels of all axes that have one role. The operands' shapes must fit."""
    labelled = [term for term in terms if may_have_labels(term.value)]
    for term in labelled:
        if isinstance(term.value, list | tuple):
            _check_rows(term.argument, term.value)
    for position, second in enumerate(labelled):
        for first in labelled[:position]:
            _check_pair(first, second)


def linear_terms(call: LinearCall, X: Any, W: Any, b: Any) -> list[Term]:
    """The last one is for the result, and has no value."""
    rows, is_vector = leading(len(call.x_shape) - 1), len(call.w_shape) == 1
    result = rows if is_vector else [*rows, OUTPUT]
    return [
        Term("X", X, [*rows, FEATURE]),
        Term("W", W, [FEATURE] if is_vector else _matrix_roles(call.layout)),
        Term("b", b, result),
        Term("dY", None, result),
    ]


def attention_terms(given: Mapping[str, Any], ndim: int) -> list[Term]:
    """For a result of `ndim` axes. The last one is for that result, and has no value."""
    last = {"Q": ["row", FEATURE], "K": ["row of K", FEATURE], "V": ["row of K", OUTPUT]}
    last |= {"mask": ["row", "row of K"], "bias": ["row", "row of K"]}
    last |= {"sinks": [], "dY": ["row", OUTPUT]}
    return [Term(name, given.get(name), leading(ndim - 2) + roles) for name, roles in last.items()]


def check_cotangent(terms: Sequence[Term], dY: Any) -> None:
    """`terms` are a checked call's, and end with its result's."""
    for term in terms[:-1]:
        if may_have_labels(term.value):
            _check_pair(term, terms[-1]._replace(value=dY))


def of_layer(W: Any, b: Any, layout: str, before: LayerLabels | None = None) -> LayerLabels | None:
    """The labels of a layer with checked arrays. What they lack stays as it was `before`."""
    roles = _matrix_roles(layout)
    check(Term("W", W, roles), Term("b", b, [OUTPUT]))
    inputs, outputs, is_strict = before or (None, None, False)
    if (given := along(W, roles.index(FEATURE) - 2)) is not None:
        inputs, is_strict = given, _is_strict(W)
    outputs = along(W, roles.index(OUTPUT) - 2) or outputs or along(b, -1)
    return None if inputs is None and outputs is None else LayerLabels(inputs, outputs, is_strict)


def check_inputs(X: Any, layer: LayerLabels | None) -> None:
    if layer is not None and may_have_labels(X):
        check(Term("X", X, [FEATURE]), Term("W", layer, [OUTPUT, FEATURE]))


def check_outputs(argument: str, value: Any, axis: int, layer: LayerLabels | None) -> None:
    """`value` has one entry for each of the layer's outputs, along a negative `axis`."""
    if layer is not None:
        roles = [OUTPUT, *leading(-1 - axis)]
        check(Term("the layer", layer, [OUTPUT, FEATURE]), Term(argument, value, roles))


def along(value: Any, axis: int) -> list[Any] | None:
    """The labels along a negative `axis`; None where there are none, or there is no such axis."""
    if not may_have_labels(value):
        return None
    if isinstance(value, LayerLabels):
        return {-1: value.inputs, -2: value.outputs}.get(axis)
    if isinstance(value, list | tuple):
        if value and may_have_labels(value[0]):
            return along(value[0], axis)
        is_record = axis == -1 and hasattr(value, "_fields") and np.ndim(value) == 1
        return list(value._fields) if is_record else None  # type: ignore[union-attr]
    value = unwrapped(value)
    if is_from(value, "xarray", "DataArray"):
        name = _axis_name(value, axis)
        return _listed(value.coords[name].to_index()) if name in value.coords else None
    if hasattr(type(value), "axes") and hasattr(type(value), "iloc"):  # pandas, and its likes
        index = value.axes[axis] if -axis <= len(value.axes) else None
        return _listed(index) if hasattr(index, "tolist") else None  # a lazy one has none
    return _column_names(value) if axis == -1 else None


def _column_names(table: Any) -> list[Any] | None:
    for attribute in ("column_names", "columns"):  # Arrow's `columns` are the values
        names = getattr(table, attribute, None)
        names = names() if callable(names) else names
        if isinstance(names, Collection) and all(isinstance(name, str | int) for name in names):
            return list(names)
    if hasattr(type(table), "__dataframe__"):
        return list(table.__dataframe__().column_names())
    return None


def _listed(index: Any) -> list[Any]:
    labels = index.tolist()
    if index.nlevels > 1 or not index.hasnans:
        return list(labels)
    # NaN is not equal to itself, and pandas.NA cannot be compared.
    return [None if absent else label for label, absent in zip(labels, index.isna(), strict=True)]


def _matrix_roles(layout: str) -> list[str]:
    return [OUTPUT, FEATURE] if layout == "out_in" else [FEATURE, OUTPUT]


def _is_strict(value: Any) -> bool:
    """Between two pandas objects, feature labels must be equal and not only in no other order."""
    if isinstance(value, LayerLabels):
        return value.is_strict
    return is_from(value, "pandas", "DataFrame", "Series")


def _axis_name(value: Any, axis: int) -> Any:
    has_it = is_from(value, "xarray", "DataArray", "Variable") and -axis <= value.ndim
    return value.dims[axis] if has_it else None


def _check_rows(argument: str, rows: Sequence[Any]) -> None:
    """The labelled rows of a list must agree with each other."""
    if isinstance(rows, LayerLabels) or not rows or not may_have_labels(rows[0]):
        return
    first = along(rows[0], -1)
    for position, row in enumerate(rows):
        if isinstance(row, list | tuple):
            _check_rows(f"{argument}[{position}]", row)
        if first is not None:
            names = f"{argument}[0]", f"{argument}[{position}]"
            _compare(FEATURE, names, first, along(row, -1), is_strict=False)


def _check_pair(first: Term, second: Term) -> None:
    for role in first.roles:
        if role not in second.roles:
            continue
        axis, other = (term.roles.index(role) - len(term.roles) for term in (first, second))
        _check_axis_names(first, axis, second, other)
        labels = along(second.value, other)
        if labels is not None:
            names, kind = (first.argument, second.argument), role.partition(" ")[0]
            is_strict = kind == FEATURE and _is_strict(first.value) and _is_strict(second.value)
            _compare(kind, names, along(first.value, axis), labels, is_strict=is_strict)


def _check_axis_names(first: Term, axis: int, second: Term, other: int) -> None:
    name, partner = _axis_name(first.value, axis), _axis_name(second.value, other)
    if name is None or partner in (None, name) or str(name).startswith("dim_"):
        return
    if name in second.value.dims:
        warn(
            f"The axis {name!r} of {first.argument} is matched by position with {partner!r} of "
            f"{second.argument}, whose axes are {second.value.dims}. Transpose one of them, or "
            "pass its .values if that is meant."
        )


def _compare(
    kind: str,
    names: tuple[str, str],
    first: list[Any] | None,
    second: list[Any] | None,
    *,
    is_strict: bool,
) -> None:
    if first is None or second is None or len(first) != len(second) or first == second:
        return
    # As text, because Arrow and polars turn the labels 0 and 1 into "0" and "1".
    texts = [list(map(str, labels)) for labels in (first, second)]
    is_reordered = set(first) == set(second) or (
        texts[0] != texts[1] and set(texts[0]) == set(texts[1])
    )
    # The default 0, 1, 2, ... are only positions, unless the other side has them in another order.
    has_default = list(range(len(first))) in (first, second)
    if has_default and not is_reordered:
        return
    a, b = names
    found = f"The {kind} labels differ: {a} has {_abridged(first)} and {b} has {_abridged(second)}."
    by_position = "or call .to_numpy() on one of them to match by position."
    # Shuffled samples keep their numbers, and a table that is made from them gets new ones.
    if is_reordered and not (has_default and kind == "row"):
        raise ValueError(f"{found} Put {a}'s {kind}s in {b}'s order, {by_position}")
    if is_strict:
        raise ValueError(f"{found} Select the same features in both, {by_position}")
    shared = set(texts[0]) & set(texts[1])
    if any(x != y and (x in shared or y in shared) for x, y in zip(*texts, strict=True)):
        warn(
            f"{found} They are matched by position, though some are in both at different places. "
            f"Select the same {kind}s in one order, {by_position}"
        )


def _abridged(labels: list[Any]) -> str:
    return f"{labels[:12]}" + (f" and {len(labels) - 12} more" if len(labels) > 12 else "")
