"""The rules of the options that several functions take."""

import operator
from typing import Any

import numpy as np

from ..._core.calls import TURNED
from ..._standard.activations import ACTIVATIONS


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        valid = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise ValueError(f"activation is {activation!r}. Valid values: None, {valid}.")


def check_layout(layout: object) -> None:
    if not (isinstance(layout, str) and layout in TURNED):
        raise ValueError(
            f'layout is {layout!r}. Valid values: "out_in" for a W of shape (outputs, inputs), '
            '"in_out" for (inputs, outputs).'
        )


def checked_flag(argument: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{argument} is {value!r}, but must be True or False.")
    return bool(value)


def checked_count(argument: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} is {value!r}, but must be an integer.") from None
    if count < 0:
        raise ValueError(f"{argument} is {count}, but must be 0 or more.")
    return count
