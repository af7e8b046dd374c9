"""Which models of transformers save compact folders, and what the configs in those say."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import distributed, nn

from .. import private
from ..convert.targets import Target, find_targets
from .config import METHOD

# Without its quantizer, transformers only warns, and `ignore_mismatched_sizes` then gives random
# weights. So each config names this for its file of weights, which is an error that shows the name.
# The quantizer takes it out again.
_FILE_KEY, _NO_FILE = "transformers_weights", "<import xplinear.torch to open this folder>"


def pretrained_models(model: nn.Module) -> list[Any]:
    """A model can hold one only if transformers is loaded."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, kind)]


def targets_to_quantize(model: nn.Module, skip: list[str]) -> list[Target]:
    """sentence-transformers saves its own small layers dense, so frozen ones would not reload."""
    targets, inner = find_targets(model, skip), pretrained_models(model)
    if inner and any(
        kind.__module__.startswith("sentence_transformers") for kind in type(model).__mro__
    ):
        compact = {id(module) for each in inner for module in each.modules()}
        for target in targets:
            if id(target.module) not in compact:
                target.why_left = "sentence-transformers saves it dense"
    return targets


def compact_models(model: nn.Module) -> list[Any]:
    quantizers = ((module, vars(module).get("hf_quantizer")) for module in model.modules())
    return [module for module, quantizer in quantizers if getattr(quantizer, "method", 0) == METHOD]


def save_dense(model: nn.Module) -> None:
    """After `thaw` the model is an ordinary one, and is saved as one."""
    for each in compact_models(model):
        each.hf_quantizer.remove_quantization_config(each)
        vars(each).pop("save_pretrained", None)
        for config in configs(each.config):
            private.forget_quantization(config)


def save_pretrained(
    model: Any,
    save_directory: Any,
    is_main_process: bool = True,
    state_dict: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """It stands in front of the model's method, which hides `state_dict` from a quantizer."""

    def lock() -> None:
        path = Path(save_directory, "config.json")
        is_spread = distributed.is_available() and distributed.is_initialized()
        is_writer = is_main_process and not (is_spread and distributed.get_rank())
        if is_writer and path.is_file() and not private.saves_only_adapters(model):
            fields = json.loads(path.read_text("utf-8"), object_hook=_locked)
            path.write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", "utf-8")

    model.hf_quantizer.given = state_dict
    try:
        with private.before_upload(model, lock):
            type(model).save_pretrained(
                model, save_directory, is_main_process, None, *args, **kwargs
            )
    finally:
        model.hf_quantizer.given = None
    lock()


def _locked(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {_FILE_KEY: _NO_FILE} if fields.get("quantization_config") else fields


def unlock(config: Any) -> Any:
    for each in configs(config):
        if vars(each).get(_FILE_KEY) == _NO_FILE:
            delattr(each, _FILE_KEY)
    return config


def configs(config: Any) -> Iterator[Any]:
    """With those of its parts, since a tower of a multimodal model is opened with its own."""
    yield config
    for name in config.sub_configs:
        if hasattr(inner := getattr(config, name, None), "sub_configs"):
            yield from configs(inner)
