"""What pickled layers hold. A change of state needs a new format number and a migration."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._core.typing import Array
from .._core.weights import Arrangement, Parts
from .._dispatch import backend_of
from .._plan import shapes
from .._plan.frozen import FrozenState, arrangement_of, format_of, loaded_weights
from .._plan.labels import LayerLabels
from .._plan.layer import checked_arrays
from .._plan.linear import check_activation
from .._plan.operands import gather

FORMAT = 1

_LINEAR_KEYS = ("W", "b", "layout", "attributes")
_PARTS = ("values", "scales")
_FROZEN_KEYS = (*_PARTS, "storage", "like", "bias")


def stamped(**state: Any) -> dict[str, Any]:
    return {"format": FORMAT, **state}


def check_linear(state: dict[str, Any]) -> None:
    with _loading(state, _LINEAR_KEYS):
        shapes.check_layout(state["layout"])
        _check_is_array("W", state["W"])
        library, W, _ = checked_arrays(state["W"], state["b"], state["layout"])
        _check_labels(state, *shapes.features(library.shape(W), state["layout"]))
        attributes = state["attributes"]
        if not isinstance(attributes, dict) or not all(isinstance(key, str) for key in attributes):
            raise ValueError(f"attributes is {attributes!r}, but must map names to values.")


def of_frozen(layer: FrozenState) -> dict[str, Any]:
    # Plain (m, n) arrays: the loading process arranges them for its own CPU.
    return stamped(
        **(dict.fromkeys(_PARTS) | layer.weights.parts()),
        storage=layer.weights.arrangement.format.name,
        like=layer.like,  # not a name: unpickling a bfloat16 array imports ml_dtypes
        bias=layer.bias,
        activation=layer.activation,
        **of_labels(layer.labels),
    )


def to_frozen(state: dict[str, Any]) -> FrozenState:
    with _loading(state, _FROZEN_KEYS):
        arrays = _arrays_of_one_kind(state)
        like, bias = arrays["like"], arrays.get("bias")
        shape = tuple(arrays["values"].shape)
        if len(shape) != 2 or not all(isinstance(length, int) for length in shape):
            raise ValueError(f"values has shape {shape}, but must have 2 axes of known length.")
        arrangement = arrangement_of(like, format_of(state["storage"]), (shape[0], shape[1]))
        parts = _checked_parts(arrangement, arrays)
        _check_shape("like", like, (1, 1))
        if bias is not None:
            _check_shape("bias", bias, shape[:1])
            bias = arrangement.backend.library.copy(bias)
        _check_labels(state, shape[1], shape[0])
    weights = loaded_weights(arrangement, parts)
    return FrozenState(weights, like, bias, state["activation"], to_labels(state))


def of_labels(labels: LayerLabels | None) -> dict[str, Any]:
    """`labels` are pandas' alone, which have a stricter rule. The other keys are optional."""
    inputs, outputs, is_strict = labels or (None, None, True)
    optional = {"input_labels": None if is_strict else inputs, "output_labels": outputs}
    present = {key: value for key, value in optional.items() if value is not None}
    return {"labels": inputs if is_strict else None, **present}


def to_labels(state: dict[str, Any]) -> LayerLabels | None:
    is_strict, outputs = state["labels"] is not None, state.get("output_labels")
    inputs = state["labels"] if is_strict else state.get("input_labels")
    return None if inputs is None and outputs is None else LayerLabels(inputs, outputs, is_strict)


@contextlib.contextmanager
def _loading(state: Any, own_keys: tuple[str, ...]) -> Iterator[None]:
    """Check what both kinds of layer hold, and report any refusal inside as damage."""
    version = state.get("format") if isinstance(state, dict) else None
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"This layer was pickled in format {version}, and this release of xplinear "
            f"reads formats up to {FORMAT}. Upgrade xplinear."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"format is {version!r}, but must be a whole number from 1 up.")
        missing = [key for key in ("activation", "labels", *own_keys) if key not in state]
        if missing:
            raise ValueError(f"It lacks {', '.join(missing)}.")
        check_activation(state["activation"])
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The stored layer is damaged. {error} Load an intact copy, or make the layer again "
            "from its weights."
        ) from error


def _arrays_of_one_kind(state: dict[str, Any]) -> dict[str, Array]:
    names = ["like", "values"] + [name for name in ("scales", "bias") if state[name] is not None]
    for name in names:
        _check_is_array(name, state[name])
        if backend_of(state[name]) is not backend_of(state["like"]):
            raise ValueError(f"{name} and like are arrays of different libraries.")
    return dict(zip(names, gather({name: state[name] for name in names}).arrays, strict=True))


def _checked_parts(arrangement: Arrangement, arrays: dict[str, Array]) -> Parts:
    wanted, storage = dict(arrangement.parts), arrangement.format.name
    for name in _PARTS:
        if (name in arrays) != (name in wanted):
            found = "present" if name in arrays else "None"
            raise ValueError(f"{name} is {found}, which does not fit storage {storage!r}.")
    for name, part in wanted.items():
        dtype = arrangement.backend.library.dtype_name(arrays[name])
        if dtype != part.dtype:
            raise ValueError(
                f"{name} has dtype {dtype}, but storage {storage!r} needs {part.dtype}."
            )
        _check_shape(name, arrays[name], (arrangement.shape[0], part.columns))
    return {name: arrays[name] for name in wanted}


def _check_is_array(name: str, value: Any) -> None:
    if backend_of(value) is None:
        raise ValueError(f"{name} is a {type(value).__name__}, but must be an array.")


def _check_shape(name: str, array: Array, wanted: tuple[int, ...]) -> None:
    if tuple(array.shape) != wanted:
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but must have shape {wanted}.")


def _check_labels(state: dict[str, Any], n: int, m: int) -> None:
    for key, count in (("labels", n), ("input_labels", n), ("output_labels", m)):
        labels, axis = state.get(key), "outputs" if key == "output_labels" else "inputs"
        if labels is not None and not (isinstance(labels, list) and len(labels) == count):
            raise ValueError(f"{key} must be None, or a list with one for each of {count} {axis}.")
