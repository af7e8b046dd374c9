"""`FreezeConfig` behind transformers' quantizer interface. Importing this registers it."""

import functools
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import private
from ..convert import conversion
from ..io import saved
from ..weights.frozen import frozen_source
from . import config, folders
from .config import METHOD


@register_quantization_config(METHOD)
class FreezeConfig(config.FreezeConfig, QuantizationConfigMixin):  # type: ignore[misc]
    """transformers wants a subclass of its own, and tells kinds of config apart by name."""

    def get(self, name: str, default: Any = None) -> Any:
        """It takes that of a loaded model's config for a dict, when given the config again."""
        return self.to_dict().get(name, default)


@register_quantizer(METHOD)
class FreezeQuantizer(HfQuantizer):  # type: ignore[misc]
    method = METHOD
    is_trainable = is_compileable = True
    given: Any = None  # the `state_dict` of the `save_pretrained` that is running

    def __init__(self, quantization_config: Any, pre_quantized: bool = False) -> None:
        # With `pre_quantized`, transformers would not call `convert`.
        super().__init__(self.configured(quantization_config), pre_quantized=False)
        self._is_from_folder = pre_quantized
        self._reader: Any = None

    def configured(self, options: config.FreezeConfig) -> FreezeConfig:
        self.quantization_config = FreezeConfig.from_dict(options.to_dict())
        return self.quantization_config

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        _check_version()
        places = device_map.values() if isinstance(device_map, dict) else ()
        if any(str(place) != "cpu" for place in places):
            raise ValueError(f"A frozen model runs on the CPU, but device_map is {device_map}.")

    def update_device_map(self, device_map: Any) -> None:
        """All of it goes to the CPU, also under "auto"."""

    # The hook that gets the config before the files are found, by release of transformers.
    update_attn_implementation = update_tp_plan = staticmethod(folders.unlock)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        files = [file for file in checkpoint_files or () if str(file).endswith(".safetensors")]
        self._source = model, files

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        from .reading import FromCompact, FromDense  # which need transformers 5

        if "_source" not in vars(self):  # an adapter is being loaded
            return conversions
        model, files = self.__dict__.pop("_source")
        # These map the files, and read nothing yet.
        tensors = {key: value for file in files for key, value in load_file(file).items()}
        if saved.is_compact(tensors):
            self._reader = FromCompact(model, saved.Saved(tensors), conversions)
            return [self._reader.renaming]
        if not self._is_from_folder:  # else dense values were saved beside a frozen model's config
            self._reader = FromDense(model, self.quantization_config)
        return conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._reader is not None and param_name in self._reader.wanted

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, tensors: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        converted = dict(tensors)
        for key in tensors.keys() & self._reader.wanted:
            values = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            converted[key] = self._reader.read(key, values)
        return converted

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        reader, self._reader = self._reader, None
        if reader is None:
            folders.save_dense(model)
        else:
            reader.finish(model)
            save_compact(model, self.quantization_config)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any) -> tuple[Any, dict[str, str]]:
        from .keys import checkpoint_keys

        if private.saves_only_adapters(model):
            return self.given, {}
        for each in folders.configs(model.config):
            each.quantization_config = self.quantization_config
        values = model.state_dict(keep_vars=True) if self.given is None else self.given
        # What a model computes for itself, such as sinusoids, has other values once it is frozen.
        frozen = {key for key, value in values.items() if frozen_source(value) is not None}
        dropped = private.prepare_to_save(model, frozen)
        values = {key: value for key, value in values.items() if key not in dropped}
        return saved.compact(model, values, checkpoint_keys=checkpoint_keys(model, values)), {}

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        dtype = dtype or model.config.dtype
        conversion.thaw(model)
        folders.save_dense(model)
        return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def save_compact(model: torch.nn.Module, options: config.FreezeConfig) -> None:
    """Give a quantizer to each model of transformers in it, since any may be saved alone."""
    for each in folders.pretrained_models(model):
        each.hf_quantizer = FreezeQuantizer(options)
        each.config.quantization_config = each.hf_quantizer.quantization_config
        each.save_pretrained = functools.partial(folders.save_pretrained, each)


def check_can_save(model: torch.nn.Module) -> None:
    _check_version()
    for each in folders.pretrained_models(model):
        if not isinstance(getattr(each, "hf_quantizer", None), FreezeQuantizer | None):
            raise ValueError("Another library has quantized this model. Load its dense weights.")


def _check_version() -> None:
    if not hasattr(HfQuantizer, "get_quantize_ops"):
        raise RuntimeError("A compact folder needs transformers 5. Upgrade it, or call freeze.")
