"""`FreezeConfig` behind transformers' quantizer interface. Importing this registers it.

A dense checkpoint and a compact one are loaded alike: transformers reads what is under each
weight's key, its values or its header, and hands it to `convert`, which gives the frozen weight.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from . import conversion, freeze_config, freezing, loading, saved
from .freeze_config import METHOD
from .survey import Site, survey
from .weight import FrozenWeight


@register_quantization_config(METHOD)
class FreezeConfig(freeze_config.FreezeConfig, QuantizationConfigMixin):  # type: ignore[misc]
    """transformers wants a subclass of its own, and tells kinds of config apart by name."""

    def get(self, name: str, default: Any = None) -> Any:
        """It takes that of a loaded model's config for a dict, when given the config again."""
        return self.to_dict().get(name, default)


@register_quantizer(METHOD)
class FreezeQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(FreezeConfig.from_dict(quantization_config.to_dict()), **kwargs)
        self.pre_quantized = False  # or it would not call `convert`
        self._loading: _FromDense | _FromCompact | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if not hasattr(HfQuantizer, "get_quantize_ops"):
            raise RuntimeError("FreezeConfig needs transformers 5. Upgrade it, or call freeze.")
        places = device_map.values() if isinstance(device_map, dict) else ()
        if any(str(place) != "cpu" for place in places):
            raise ValueError(f"A frozen model runs on the CPU, but device_map is {device_map}.")

    def update_device_map(self, device_map: Any) -> None:
        """All of it goes to the CPU, also under "auto"."""

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **kwargs: Any
    ) -> None:
        files = [file for file in checkpoint_files or () if str(file).endswith(".safetensors")]
        with torch._C.DisableTorchFunction():  # whose mode makes new tensors on meta, and is slow
            # These map the files, and read nothing yet.
            tensors = {key: value for file in files for key, value in load_file(file).items()}
            if saved.is_compact(tensors):
                self._loading = _FromCompact(model, saved.Saved(tensors))
            else:
                self._loading = _FromDense(model, self.quantization_config)

    def update_weight_conversions(self, conversions: list[Any], *args: Any, **kwargs: Any) -> Any:
        """A compact folder has the model's own keys and layouts."""
        return [] if isinstance(self._loading, _FromCompact) else conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._loading is not None and param_name in self._loading.weights

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, tensors: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        assert self._loading is not None
        converted = dict(tensors)
        for key in tensors.keys() & self._loading.weights.keys():
            values = tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            converted[key] = self._loading.frozen(key, values)
        return converted

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self._loading is not None:
            self._loading.finish(model)
            self._loading = None
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *args: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
            return None, {}
        model._weight_conversions = []  # which would rename and split what they take for weights
        # What a model computes for itself, such as sinusoids, has other values once it is frozen.
        held = model.named_parameters(remove_duplicate=False)
        frozen = {key for key, weight in held if type(weight) is FrozenWeight}
        model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()) - frozen
        return saved.state_dict(model, model._keys_to_ignore_on_save), {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        conversion.thaw(model)
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # as saving leaves it
        return model if dtype is None else model.to(dtype)

    def forget(self, model: Any) -> None:
        """After `thaw` the model is an ordinary one, and is saved as one."""
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(getattr(module, "config", self)).pop("_is_quantized", None)


class _FromDense:
    def __init__(self, model: Any, config: FreezeConfig) -> None:
        self._config = config
        with _tied(model):
            sites = survey(model, config.skip, allows_meta=True)
            ties = freezing.ties(model, sites, config.embeddings)
        planned = {(id(site), attribute) for tie in ties for site, attribute in tie}
        self.weights = {
            key: (site, attribute)
            for key, (site, attribute) in loading.weight_holders(model, sites).items()
            if (id(site), attribute) in planned
        }

    def frozen(self, key: str, values: torch.Tensor) -> torch.Tensor:
        """Values that do not fit stay dense, so that the error comes from where it names them."""
        site, attribute = self.weights[key]
        options = self._config.storage, self._config.quantize_inputs
        with contextlib.suppress(ValueError):
            if values.shape == getattr(site.module, attribute).shape:
                weight = FrozenWeight.of(nn.Parameter(values), site.is_in_out, *options)
                freezing.return_free_memory()
                return weight
        del self.weights[key]
        return values

    def finish(self, model: Any) -> None:
        warned: set[str] = set()
        for site, attribute in reversed(self.weights.values()):  # so a tie has its first name
            if type(weight := site.module._parameters[attribute]) is FrozenWeight:
                freezing.install([(site, attribute)], weight, warned)
        config = self._config
        options = config.storage, config.quantize_inputs, config.skip, config.embeddings
        conversion.freeze(model, *options)


class _FromCompact:
    def __init__(self, model: Any, found: saved.Saved) -> None:
        self._sites, self._prefix = survey(model, (), allows_meta=True), model.base_model_prefix
        self.weights: dict[str, FrozenWeight] = {}
        self._ties: dict[str, tuple[list[tuple[Site, str]], FrozenWeight]] = {}
        keys = set(found.keys())
        for key, (site, attribute) in loading.weight_holders(model, self._sites).items():
            source, like = found.source(self._as_saved(key, keys)), getattr(site.module, attribute)
            # transformers reports any other as a mismatch, which a new head may be.
            if found.is_frozen(source) and not site.obstacle and found.shape(source) == like.shape:
                if source not in self._ties:
                    self._ties[source] = [], found.weight(source, like, site.is_in_out)
                self._ties[source][0].append((site, attribute))
                self.weights[key] = self._ties[source][1]
        # transformers restores only the ties that the config declares.
        own_keys = {self._as_saved(key, keys): key for key in loading.slots_of(model)}
        self._dense_ties = {
            own_keys[key]: own_keys[source]
            for key, source in found.ties.items()
            if {key, source} <= own_keys.keys() and not found.is_frozen(source)
        }
        converted = found.converted or set()
        names = (site.name for site in self._sites)
        self._converted = {name for name in names if self._as_saved(name, converted) in converted}
        ours = {f"^{re.escape(key)}\\." for key in found.headers} | {f"^{saved.MANIFEST}$"}
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, *ours}
        tied = {f"^{re.escape(key)}$" for key in (*self.weights, *self._dense_ties)}
        model._keys_to_ignore_on_load_missing = tied.union(
            model._keys_to_ignore_on_load_missing or ()
        )

    def _as_saved(self, name: str, names: set[str]) -> str:
        """A base model may be opened with a head, and one with a head without it."""
        spellings = name, name.removeprefix(f"{self._prefix}."), f"{self._prefix}.{name}"
        return next((each for each in spellings if each in names), name)

    def frozen(self, key: str, header: torch.Tensor) -> torch.Tensor:
        """transformers has cast the header to the dtype that it wants for the weight."""
        self.weights[key].move(header.device, header.dtype)
        return self.weights[key]

    def finish(self, model: Any) -> None:
        warned: set[str] = set()
        for tie, weight in self._ties.values():
            freezing.install(tie, weight, warned)
        slots = loading.slots_of(model)
        for key, first in self._dense_ties.items():
            (group, name), (first_group, first_name) = slots[key], slots[first]
            if group[name].shape == first_group[first_name].shape:
                group[name] = first_group[first_name]
        conversion.follow(model, self._sites, self._converted, 0)


@contextlib.contextmanager
def _tied(model: Any) -> Iterator[None]:
    """transformers ties weights only after it has read them."""
    untied = []
    for target, source in model.all_tied_weights_keys.items():
        name, _, attribute = target.rpartition(".")
        held = model.get_submodule(name)._parameters
        if attribute in held:
            untied.append((held, attribute, held[attribute]))
            held[attribute] = model.get_parameter_or_buffer(source)
    try:
        yield
    finally:
        for held, attribute, parameter in untied:
            held[attribute] = parameter
