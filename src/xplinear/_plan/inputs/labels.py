"""Operands are matched by position, so labels that say otherwise are refused."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.calls import LinearCall
from ..._dispatch import backend_of
from . import array_likes, units
from .tables import is_from, unwrapped, vector_column

# Axes with one role are matched with each other. A role's first word is its kind: one of these,
# or "row".
FEATURE, OUTPUT = "feature", "output"


class LayerLabels(NamedTuple):
    """What a layer remembers of labelled weights. It stands for a W of shape (m, n)."""

    inputs: list[Any] | None
    outputs: list[Any] | None
    is_strict: bool  # whether the inputs came from pandas
    axes: tuple[str, str] | None = None  # xarray's names for the outputs' axis and the inputs'
    units: tuple[str, str, str] | None = None  # as `units.of_layer` gives them


_NO_LABELS = LayerLabels(None, None, False)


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
        elif is_from(column := vector_column(term.value), "pandas", "Series"):
            _check_rows(term.argument, list(column))
    for position, second in enumerate(labelled):
        for first in labelled[:position]:
            _check_pair(first, second, labelled)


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
            _check_pair(term, terms[-1]._replace(value=dY), terms)


def of_layer(W: Any, b: Any, layout: str, before: LayerLabels | None = None) -> LayerLabels | None:
    """The labels of a layer with checked arrays. What they lack stays as it was `before`."""
    roles = _matrix_roles(layout)
    check(Term("W", W, roles), Term("b", b, [OUTPUT]))
    inputs, outputs, is_strict, axes, held = before or _NO_LABELS
    if (given := along(W, roles.index(FEATURE) - 2)) is not None:
        inputs, is_strict = given, _is_strict(W)
    outputs = along(W, roles.index(OUTPUT) - 2) or outputs or along(b, -1)
    if _axis_names(W):
        named = dict(zip(roles, map(str, _axis_names(W)), strict=True))
        axes = named[OUTPUT], named[FEATURE]
    if W is None and b is None:  # the bias is dropped
        held = held and (held[0], "", "")
    held = units.of_layer(array_likes.unit_in(W), array_likes.unit_in(b), held)
    found = LayerLabels(inputs, outputs, is_strict, axes, held)
    return None if found == _NO_LABELS._replace(is_strict=is_strict) else found


def check_inputs(X: Any, layer: LayerLabels | None) -> None:
    if layer is not None and layer.units is not None:
        units.check_inputs(array_likes.unit_in(X), layer.units)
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
    if (column := vector_column(value)) is not None:
        return _along_vectors(column, axis)
    if is_from(value, "xarray", "DataArray"):
        name = _axis_name(value, axis)
        return _listed(value.coords[name].to_index()) if name in value.coords else None
    if hasattr(type(value), "axes") and hasattr(type(value), "iloc"):  # pandas, and its likes
        index = value.axes[axis] if -axis <= len(value.axes) else None
        return _listed(index) if hasattr(index, "tolist") else None  # a lazy one has none
    return _column_names(value) if axis == -1 else None


def _along_vectors(column: Any, axis: int) -> list[Any] | None:
    """A column's index labels the first axis of its matrix, and its name labels nothing."""
    if not is_from(column, "pandas", "Series"):
        return None
    first = next((row for row in column if np.ndim(row)), ())
    return _listed(column.index) if axis == -1 - np.ndim(first) else along(first, axis)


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


def _axis_names(value: Any) -> tuple[Any, ...]:
    if isinstance(value, LayerLabels):
        return value.axes or ()
    return tuple(value.dims) if is_from(value, "xarray", "DataArray", "Variable") else ()


def _axis_name(value: Any, axis: int) -> Any:
    names = _axis_names(value)
    return names[axis] if -axis <= len(names) else None


def _name_for(term: Term, role: str) -> Any:
    """None for xarray's default names, which are only positions."""
    if role not in term.roles:
        return None
    name = _axis_name(term.value, term.roles.index(role) - len(term.roles))
    return None if str(name).startswith("dim_") else name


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


def _check_pair(first: Term, second: Term, terms: Sequence[Term]) -> None:
    for role in first.roles:
        if role not in second.roles:
            continue
        axis, other = (term.roles.index(role) - len(term.roles) for term in (first, second))
        _check_axis_names(first, second, role, terms)
        _check_axis_names(second, first, role, terms)
        labels = along(second.value, other)
        if labels is not None:
            names, kind = (first.argument, second.argument), role.partition(" ")[0]
            is_strict = kind == FEATURE and _is_strict(first.value) and _is_strict(second.value)
            _compare(kind, names, along(first.value, axis), labels, is_strict=is_strict)


def _check_axis_names(first: Term, second: Term, role: str, terms: Sequence[Term]) -> None:
    """Refuse an axis of `first` whose name belongs to another axis than its partner."""
    name, partner = _name_for(first, role), _name_for(second, role)
    if name is None or partner in (None, name):
        return
    # A b that is named like X's samples meets no axis of X.
    holders = [term for term in terms if term is not first] if first.argument == "b" else [second]
    for holder in holders:
        if name not in _axis_names(holder.value) or _name_for(holder, role) == name:
            continue
        # One name may serve two roles, as "time" does for queries and keys.
        own = next((each for each in holder.roles if _name_for(holder, each) == name), role)
        rest = [term for term in terms if term is not holder and term is not first]
        if own == role or not any(_name_for(term, own) == name for term in rest):
            raise ValueError(
                f"The axis {name!r} of {first.argument} would be matched by position with "
                f"{partner!r} of {second.argument}, though {holder.argument} has the axes "
                f"{_axis_names(holder.value)}. Transpose one of them, or pass its .values to "
                "match by position."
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
    # As text, because Arrow and polars turn the labels 0 and 1 into "0" and "1", and JSON a date.
    texts = [list(map(str, labels)) for labels in (first, second)]
    if texts[0] == texts[1] and set(first) != set(second):
        return
    is_reordered = set(first) == set(second) or set(texts[0]) == set(texts[1])
    # Default labels are only positions, unless the other side has them in another order.
    if not is_reordered and any(map(_is_default, texts)):
        return
    a, b = names
    found = f"The {kind} labels differ: {a} has {_abridged(first)} and {b} has {_abridged(second)}."
    by_position = "or call .to_numpy() on one of them to match by position."
    if is_reordered:
        raise ValueError(f"{found} Put {a}'s {kind}s in {b}'s order, {by_position}")
    if is_strict or not set(texts[0]).isdisjoint(texts[1]):
        raise ValueError(f"{found} Select the same {kind}s in both, {by_position}")


def _is_default(texts: list[str]) -> bool:
    """0, 1, 2, ..., or polars' column_0, column_1, ..."""
    return all(text.removeprefix("column_") == str(place) for place, text in enumerate(texts))


def _abridged(labels: list[Any]) -> str:
    return f"{labels[:12]}" + (f" and {len(labels) - 12} more" if len(labels) > 12 else "")
