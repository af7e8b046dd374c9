"""Keys go through transformers' renamings, but not its converters, which take dense weights."""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..io.saved import Saved


class Renaming(WeightRenaming):  # type: ignore[misc]
    """By a table, where a pattern for each key would take time in the square of their number."""

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__("unused", "unused")
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return self.table.get(source_key, source_key), None


def checkpoint_keys(model: Any, keys: Iterable[str]) -> dict[str, str]:
    """Those that a dense checkpoint spells otherwise. Other classes know only that spelling."""
    forward = _renamings(get_model_conversion_mapping(model, add_legacy=False))
    backward = [each.reverse_transform() for each in forward if not isinstance(each, PrefixChange)]
    renamed = {key: rename_source_key(key, backward[::-1], [])[0] for key in _in_order(keys)}
    return {key: other for key, other in renamed.items() if other != key}


def model_keys(model: Any, saved: Saved, conversions: list[Any]) -> dict[str, str]:
    """The model's key for each saved one that it has a place for."""
    own, renamings, found = model.state_dict(), _renamings(conversions), {}
    for key in _in_order(saved.keys()):
        spelled = (saved.checkpoint_keys or {}).get(key, key)
        names = [
            rename_source_key(name, rules, [], model.base_model_prefix, own)[0]
            for name, rules in ((spelled, renamings), (key, []))
        ]
        if saved.checkpoint_keys is None:  # an earlier release saved the model's own keys alone
            names.reverse()
        if name := next((name for name in names if name in own), None):
            found[key] = name
    return found


def _renamings(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, WeightRenaming)]


def _in_order(keys: Iterable[str]) -> list[str]:
    """Some renamings depend on the keys that came before."""
    return sorted(keys, key=dot_natural_key)
