"""Telling transformers of the quantizer. It has no entry points, and takes seconds to import."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def introduce() -> None:
    """Now, or else when transformers first loads its quantizers."""
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Waiting())


def _register() -> None:
    if hasattr(sys.modules[_REGISTRY], "register_quantizer"):
        importlib.import_module(".quantizer", __package__)


class _Waiting:
    """A finder that finds nothing itself, and leaves once the registry has been loaded."""

    _is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            self._loader, spec.loader = spec.loader, self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        _register()
