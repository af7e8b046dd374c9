"""What pickled layers hold. A change of state needs a new format number and a migration."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._core.calls import features
from .._core.typing import Array
from .._dispatch import backend_of
from .._plan.frozen.plan import FrozenState, arrangement_of, loaded_weights
from .._plan.inputs.labels import LayerLabels
from .._plan.inputs.options import check_activation, check_layout
from .._plan.linear.layer import checked_arrays
from . import saved, saved_labels

FORMAT = 4  # which added `per_input` with its vectors, `axes`, `units` and `as_bits`

_LINEAR_KEYS = ("W", "b", "layout", "attributes")
_FROZEN_KEYS = ("values", "scales", "storage", "like", "bias")
_KEYS_SINCE_FORMAT_2 = ("offsets", "in_features", "parameters", "quantize_inputs")


def stamped(labels: LayerLabels | None, number: int = 2, /, **state: Any) -> dict[str, Any]:
    """`number` is the lowest format that holds the rest of the state."""
    bits = {
        key: found.library.reinterpret(value, "uint64")
        for key, value in state.items()
        if (found := backend_of(value)) is not None
        and not found.library.pickles_float64
        and found.library.dtype_name(value) == "float64"
    }
    state |= {**bits, "as_bits": list(bits)} if bits else {}
    number = 4 if bits or (labels and (labels.axes or labels.units)) else number
    return {"format": number, **state, **saved_labels.of_labels(labels)}


def to_linear(given: dict[str, Any]) -> tuple[dict[str, Any], LayerLabels | None]:
    """The checked state, and its labels."""
    with _loading(given, _LINEAR_KEYS) as state:
        check_layout(state["layout"])
        saved.check_is_array("W", state["W"])
        library, W, _ = checked_arrays(state["W"], state["b"], state["layout"])
        attributes = state["attributes"]
        if not isinstance(attributes, dict) or not all(isinstance(key, str) for key in attributes):
            raise ValueError(f"attributes is {attributes!r}, but must map names to values.")
        return state, saved_labels.to_labels(state, *features(library.shape(W), state["layout"]))


def of_frozen(layer: FrozenState) -> dict[str, Any]:
    held = layer.weights.arrangement
    per_input = {"per_input": held.per_input, **layer.weights.per_input} if held.per_input else {}
    # Plain arrays with a row for each output: the loading process arranges them for its own CPU.
    return stamped(
        layer.labels,
        saved.lowest_version(held) + 1,
        **(dict.fromkeys(saved.PARTS) | layer.weights.parts()),
        storage=held.format.name,
        parameters=held.format.parameters,
        in_features=held.shape[1],
        quantize_inputs=held.quantize_inputs,
        like=layer.like,  # not a name: unpickling a bfloat16 array imports ml_dtypes
        bias=layer.bias,
        activation=layer.activation,
        **per_input,
    )


def to_frozen(given: dict[str, Any]) -> FrozenState:
    with _loading(given, _FROZEN_KEYS) as state:
        if state["format"] > 1:
            _check_has(state, _KEYS_SINCE_FORMAT_2)
        optional = "scales", "offsets", *saved.PER_INPUT, "bias"
        present = [name for name in optional if state.get(name) is not None]
        arrays = saved.arrays_of_one_kind({key: state[key] for key in ("like", "values", *present)})
        like, shape = arrays["like"], tuple(arrays["values"].shape)
        if len(shape) != 2 or not all(isinstance(length, int) for length in shape):
            raise ValueError(f"values has shape {shape}, but must have 2 axes of known length.")
        if state["format"] == 1:  # which had a column of values for each input
            state.update({"in_features": shape[1], "parameters": (), "quantize_inputs": False})
        n = state["in_features"]
        record = saved.saved_format(state["storage"], state["parameters"], n)
        arrangement = arrangement_of(like, record, (shape[0], n), state["quantize_inputs"])
        parts, per_input, bias = saved.checked_arrays(
            arrangement, state.get("per_input", ()), arrays
        )
        saved.check_factors(record, arrangement.backend.library, parts)
        saved.check_shape("like", like, (1, 1))
        labels = saved_labels.to_labels(state, n, shape[0])
    weights = loaded_weights(arrangement, parts, per_input)
    return FrozenState(weights, like, bias, state["activation"], labels)


@contextlib.contextmanager
def _loading(state: Any, own_keys: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """Check what both kinds of layer hold, and report any refusal inside as damage."""
    source, number = "This pickled layer", state.get("format") if isinstance(state, dict) else None
    saved.check_number(source, "format", number, FORMAT)
    with saved.reporting_damage(source):
        _check_has(state, ("activation", "labels", *own_keys))
        check_activation(state["activation"])
        yield state | {key: _from_bits(key, state.get(key)) for key in state.get("as_bits", ())}


def _from_bits(key: str, bits: Any) -> Array:
    backend = backend_of(bits)
    if backend is None or backend.library.dtype_name(bits) != "uint64":
        raise ValueError(f"{key} must hold the bits of float64 numbers, as uint64.")
    return backend.library.reinterpret(bits, "float64")


def _check_has(state: dict[str, Any], keys: tuple[str, ...]) -> None:
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"It lacks {', '.join(missing)}.")
