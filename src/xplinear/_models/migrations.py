"""What the pickles of earlier releases name, and what stands for each now. It imports nothing."""

import pkgutil
import sys
import weakref
from types import ModuleType
from typing import Any

_KINDS = "Linear", "Conv1D", "Table", "Experts"
# By each old module: its names, and where they are now.
_MOVED = {
    "attention": {"ConfigView": "convert.attention:ConfigView"},
    "compact": {"Compact": "migrations:Compact"},
    "freeze_config": {"FreezeConfig": "huggingface.config:FreezeConfig"},
    "fusion": {"_blank": "migrations:unfused"},
    "modules": {
        "_blank": "convert.modules:_blank",
        **{f"Converted{kind}": f"convert.modules:Converted{kind}" for kind in _KINDS},
    },
    "quantizer": {
        name: f"huggingface.quantizer:{name}" for name in ("FreezeConfig", "FreezeQuantizer")
    },
    "report": {"Report": "convert.report:Report"},
    "weight": {"_restored": "migrations:weight", "_restored_once": "migrations:weight"},
}
_BY_MARK: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if (place := _MOVED[self.__name__.rpartition(".")[2]].get(name)) is None:
            raise AttributeError(name)
        return pkgutil.resolve_name(f"{__package__}.{place}")


def answer_to_old_names() -> None:
    sys.modules.update(
        {f"{__package__}.{old}": _OldModule(f"{__package__}.{old}") for old in _MOVED}
    )


class Compact:
    """It held a weight's `layers` and `dtype`."""


def unfused(original: type, pairs: Any) -> Any:
    """The parents of layers had classes that fused activations."""
    return object.__new__(original)


def weight(shape: tuple[int, ...], state: dict[str, Any], mark: str = "") -> Any:
    """In an exported program, only the first name of a tied weight came with its layers."""
    restored = pkgutil.resolve_name(f"{__package__}.weights.frozen:restored")
    kept = {name: state[name] for name in state.keys() - {"compact", "warned", "is_loading"}}
    source = state["compact"] or _BY_MARK[mark]
    found = _BY_MARK[mark] = restored(source.layers, shape, None, source.dtype, kept)
    return found
