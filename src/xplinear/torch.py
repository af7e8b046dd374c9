"""One line for an existing torch model. Each function changes it in place and returns a report."""

from collections.abc import Iterable

from torch import nn

from ._models import conversion
from ._models.report import Report
from ._standard.formats import Storage

__all__ = ["accelerate", "freeze", "thaw"]


def accelerate(model: nn.Module, *, skip: str | Iterable[str] = ()) -> Report:
    """Compute the model's linear layers, attention and experts with xplinear.

    It keeps its parameters, its `state_dict` and its results to rounding, and it still trains.
    `skip` holds `fnmatch` patterns of the names of modules to leave alone, with all that is in
    them. A pattern that matches nothing is a `ValueError`.
    """
    return conversion.accelerate(model, skip)


def freeze(
    model: nn.Module,
    storage: Storage | None = None,
    *,
    quantize_inputs: bool = False,
    skip: str | Iterable[str] = (),
) -> Report:
    """As `accelerate`, but the weights become frozen layers and their dense memory is freed.

    For inference, and for training adapters. `storage` and `quantize_inputs` are those of
    `Linear.freeze`. Each `.weight` can still be read but not written, and `state_dict` still
    holds dense values. If `storage` cannot hold some weight, nothing is changed.
    """
    return conversion.freeze(model, storage, quantize_inputs, skip)


def thaw(model: nn.Module) -> Report:
    """Undo `accelerate` or `freeze`. Weights that were frozen keep their rounded values."""
    return conversion.thaw(model)
