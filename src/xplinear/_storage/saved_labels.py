"""A layer's labels as plain values for a pickle, and as JSON for a state dict."""

import json
from typing import Any

from .._plan.inputs.labels import LayerLabels

# The optional tuples of texts, by their lengths.
_TEXTS = {"axes": 2, "units": 3}


def of_labels(labels: LayerLabels | None) -> dict[str, Any]:
    """`labels` are pandas' alone, which have a stricter rule. The other keys are optional."""
    if labels is None:
        return {"labels": None}
    optional = {
        "input_labels": None if labels.is_strict else labels.inputs,
        "output_labels": labels.outputs,
        "axes": labels.axes,
        "units": labels.units,
    }
    present = {key: value for key, value in optional.items() if value is not None}
    return {"labels": labels.inputs if labels.is_strict else None, **present}


def to_labels(state: dict[str, Any], n: int, m: int) -> LayerLabels | None:
    for key, count in (("labels", n), ("input_labels", n), ("output_labels", m)):
        labels, axis = state.get(key), "outputs" if key == "output_labels" else "inputs"
        if labels is not None and not (isinstance(labels, list) and len(labels) == count):
            raise ValueError(f"{key} must be None, or a list with one for each of {count} {axis}.")
    for key, count in _TEXTS.items():
        texts = state.get(key)
        if texts is not None and not (isinstance(texts, (list, tuple)) and len(texts) == count):
            raise ValueError(f"{key} must be None, or {count} texts.")
    is_strict, outputs = state.get("labels") is not None, state.get("output_labels")
    inputs = state["labels"] if is_strict else state.get("input_labels")
    axes, units = (state.get(key) and tuple(state[key]) for key in _TEXTS)
    if all(each is None for each in (inputs, outputs, axes, units)):
        return None
    return LayerLabels(inputs, outputs, is_strict, axes, units)


def as_json(labels: LayerLabels) -> str:
    """A label that JSON lacks, such as a date, is kept as its text."""
    return json.dumps(
        {
            key: value and [each if _is_plain(each) else str(each) for each in value]
            for key, value in of_labels(labels).items()
        }
    )


def from_json(state: dict[str, Any], n: int, m: int) -> LayerLabels | None:
    return to_labels(
        {
            key: list(map(_hashable, value)) if isinstance(value, list) else value
            for key, value in state.items()
        },
        n,
        m,
    )


def _is_plain(label: Any) -> bool:
    if type(label) is tuple:  # of an index with several levels
        return all(map(_is_plain, label))
    return label is None or type(label) in (str, int, float, bool)


def _hashable(label: Any) -> Any:
    if isinstance(label, dict):
        raise ValueError(f"{label!r} is no label.")
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
