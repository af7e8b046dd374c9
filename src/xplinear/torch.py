"""One line for an existing torch model: convert it in place, and save and load it compactly."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from ._models.compare import trials
from ._models.compare.table import Comparison
from ._models.convert import conversion
from ._models.convert.report import Report
from ._models.convert.targets import check_model, find_targets, patterns
from ._models.huggingface import folders, registration
from ._models.huggingface.config import FreezeConfig
from ._models.io import loading, saved
from ._standard.formats import Storage

__all__ = [
    "FreezeConfig",
    "accelerate",
    "compare",
    "freeze",
    "load_state_dict",
    "quantize",
    "state_dict",
    "thaw",
]

ModelT = TypeVar("ModelT", bound=nn.Module)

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
    values. If `storage` cannot hold some weight, or has more bits than one was rounded to, nothing
    is changed.
    """
    config = FreezeConfig(
        storage, quantize_inputs=quantize_inputs, skip=skip, embeddings=embeddings
    )
    targets = find_targets(model, config.skip)
    report = conversion.freeze(model, targets, storage, quantize_inputs, embeddings)
    for each in folders.compact_models(model):
        each.config.quantization_config = each.hf_quantizer.configured(config)
    return report


def quantize(model: ModelT, *, skip: str | Iterable[str] = ()) -> ModelT:
    """Eight bits: ``freeze(model, "int8_rotated", quantize_inputs=True, embeddings=True)``.

    It works in place, and returns the model. `save_pretrained`, and so sentence-transformers'
    `save`, is then compact, as with a `FreezeConfig`.
    """
    config = FreezeConfig("int8_rotated", quantize_inputs=True, skip=skip, embeddings=True)
    targets = folders.targets_to_quantize(model, config.skip)
    if is_pretrained := bool(folders.pretrained_models(model)):
        from ._models.huggingface import quantizer

        quantizer.check_can_save(model)
    conversion.freeze(model, targets, config.storage, config.quantize_inputs, config.embeddings)
    if is_pretrained:
        quantizer.save_compact(model, config)
    return model


def compare(
    model: ModelT,
    run: Callable[[ModelT], Any],
    storages: Storage | Iterable[Storage | None] = ("int8_rotated", "int4"),
    *,
    skip: str | Iterable[str] = (),
) -> Comparison:
    """What each storage would cost, with the other options of `quantize`. Print it for a table.

    ``run(model)`` is your own call on your own data, and returns a tensor, an array, or a container
    of them. Each storage maps to a record of `error`, `least_cosine`, `same_top`, `speedup`,
    `nbytes` and `worst`. The model is left as it was, even if `run` raises.
    """
    listed = [storages] if storages is None or isinstance(storages, str) else list(storages)
    comparison: Comparison = trials.compare(model, run, listed, patterns(skip))
    return comparison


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
