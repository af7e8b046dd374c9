"""What `from_pretrained` does with the weights of a dense checkpoint, and of a compact one.

transformers reads what is under each weight's key, its values or its header, for `read`.
"""

import contextlib
import re
from typing import Any

import torch

from .. import heap, private
from ..convert import conversion, freezing
from ..convert.targets import find_targets
from ..convert.ties import find_ties, slots_of, weight_targets
from ..io.saved import MANIFEST, Saved
from ..weights.frozen import FrozenWeight, replace
from . import keys
from .config import FreezeConfig


class FromDense:
    def __init__(self, model: Any, config: FreezeConfig) -> None:
        self._config, self._slots = config, slots_of(model)
        targets = find_targets(model, config.skip, allows_meta=True)
        self.wanted = set(weight_targets(self._slots.values(), targets))
        self._found: set[str] = set()
        # These wait: only when both weights are read does transformers know whether they are tied.
        tied = {key for pair in model.all_tied_weights_keys.items() for key in pair}
        ties = find_ties(model, targets, config.embeddings)
        self._at_once = {slot.key: tie for tie in ties for _, slot in tie if slot.key not in tied}

    def read(self, key: str, values: torch.Tensor) -> torch.Tensor:
        """Values that do not fit stay dense, so that the error comes from where it names them."""
        if values.shape != self._slots[key].tensor.shape:
            self.wanted.remove(key)
            return values
        self._found.add(key)
        if tie := self._at_once.get(key):
            options = self._config.storage, self._config.quantize_inputs
            with contextlib.suppress(ValueError):
                values = _as_parameter(FrozenWeight.of(values, tie[0][0].is_in_out, options), key)
                heap.return_free_memory()
        return values

    def finish(self, model: Any) -> None:
        config, slots = self._config, slots_of(model)
        targets = find_targets(model, config.skip)
        found = {id(slots[key].tensor) for key in self._found}
        for key, target in weight_targets(slots.values(), targets).items():
            if id(slots[key].tensor) not in found:
                target.why_left = "the checkpoint lacks it, so it stays trainable"
        conversion.freeze(model, targets, config.storage, config.quantize_inputs, config.embeddings)
        freezing.release_files(model)


class FromCompact:
    def __init__(self, model: Any, saved: Saved, conversions: list[Any]) -> None:
        self._saved, self._slots = saved, slots_of(model)
        self._targets = find_targets(model, (), allows_meta=True)
        self._holders = weight_targets(self._slots.values(), self._targets)
        own_keys = keys.model_keys(model, saved, conversions)
        # transformers restores only the ties that the config declares, so it gets one key of each.
        by_source: dict[str, list[str]] = {}
        for key, own in own_keys.items():
            by_source.setdefault(saved.source(key), []).append(own)
        self._weights: dict[str, FrozenWeight] = {}
        self._ties = [self._tie(source, names) for source, names in by_source.items()]
        self.wanted = set(self._weights)
        firsts = {source: tie[0] for source, tie in zip(by_source, self._ties, strict=True)}
        self.renaming = keys.Renaming(firsts | dict.fromkeys(saved.parts, MANIFEST))
        tied = (f"^{re.escape(key)}$" for tie in self._ties for key in tie[1:])
        private.ignore_on_load(model, tied, f"^{MANIFEST}$")
        # A module has its name in this model from any tensor inside it.
        self._converted: set[str] = set()
        for key, own in own_keys.items():
            outer, own_outer = key, own
            while "." in outer and "." in own_outer:
                outer, own_outer = outer.rpartition(".")[0], own_outer.rpartition(".")[0]
                if outer in (saved.converted or ()):
                    self._converted.add(own_outer)

    def _tie(self, source: str, names: list[str]) -> list[str]:
        """The keys that the tensor fits. transformers reports another, as a new head may be."""
        saved, is_frozen = self._saved, self._saved.is_frozen(source)
        shape = saved.shape(source) if is_frozen else saved.tensors[source].shape
        tie = [
            key for key in names if key in self._slots and self._slots[key].tensor.shape == shape
        ]
        if tie and is_frozen:
            self._weights[tie[0]] = saved.weight(
                source, self._slots[tie[0]].tensor, saved.is_in_out(source)
            )
        return tie or names[:1]

    def read(self, key: str, header: torch.Tensor) -> torch.Tensor:
        """transformers has cast the header to the dtype that it wants for the weight."""
        weight, target = self._weights.pop(key), self._holders.get(key)
        weight.move(header.device, header.dtype)
        if target is None or target.why_left or target.is_in_out != weight.is_in_out:
            return weight.dense()
        return _as_parameter(weight, key)

    def finish(self, model: Any) -> None:
        for first, *others in self._ties:
            for slot in map(self._slots.__getitem__, others):
                slot.held[slot.attribute] = self._slots[first].tensor
        conversion.follow(model, self._targets, self._converted, 0)
        freezing.release_files(model)


def _as_parameter(weight: FrozenWeight, key: str) -> torch.Tensor:
    weight.key, parameter = key, torch.nn.Parameter(torch.empty(0))
    replace(parameter, weight)
    return parameter
