"""One line for an existing torch model: convert it in place, and save and load it compactly."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ._models.convert import conversion
from ._models.convert.report import Report
from ._models.convert.targets import check_model, find_targets
from ._models.huggingface import folders, registration
from ._models.huggingface.config import FreezeConfig
from ._models.io import loading, saved
from ._standard.formats import Storage

__all__ = ["FreezeConfig", "accelerate", "freeze", "load_state_dict", "state_dict", "thaw"]

registration.introduce()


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
    embeddings: bool = False,
) -> Report:
    """As `accelerate`, but the weights become frozen layers and their dense memory is freed.

    For inference, and for training adapters. `storage` and `quantize_inputs` are those of
    `Linear.freeze`. With `embeddings`, tables that are tied to no layer are frozen too. Each
    `.weight` can still be read but not written, and the model's own `state_dict` still holds dense
    values. If `storage` cannot hold some weight, nothing is changed.
    """
    config = FreezeConfig(
        storage, quantize_inputs=quantize_inputs, skip=skip, embeddings=embeddings
    )
    targets = find_targets(model, config.skip)
    report = conversion.freeze(model, targets, storage, quantize_inputs, embeddings)
    for each in folders.compact_models(model):
        each.config.quantization_config = each.hf_quantizer.configured(config)
    return report


def thaw(model: nn.Module) -> Report:
    """Undo `accelerate` or `freeze`. Weights that were frozen keep their rounded values."""
    report = conversion.thaw(model)
    folders.save_dense(model)
    return report


def state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Plain tensors with the frozen weights compact, for `safetensors` or `torch.save`.

    Tied weights are there once, and nothing is expanded. It is the same on every CPU.
    """
    check_model(model)
    return saved.compact(model, model.state_dict(keep_vars=True))


def load_state_dict(model: nn.Module, tensors: Mapping[str, Any]) -> Report:
    """Give `model`, which may be on meta, the weights of `state_dict`, frozen as they were saved.

    A weight's ordinary key may hold a `FrozenLinear` instead. A missing, extra or damaged tensor
    is a `ValueError` that names its key, and the model is left as it was.
    """
    return loading.load_state_dict(model, tensors)
