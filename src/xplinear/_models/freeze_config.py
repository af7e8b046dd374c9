"""`FreezeConfig`, and telling transformers of it without importing transformers."""

import importlib
import importlib.util
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import ModuleSpec
from typing import Any, Self

from .._standard.formats import Storage
from . import freezing, survey

METHOD = "xplinear"
_REGISTRY = "transformers.quantizers.auto"


class FreezeConfig:
    """transformers' `quantization_config`, with the options of `freeze`.

    `from_pretrained` then freezes each weight as it is read, so the dense model is never in memory.
    That model's `save_pretrained` is compact, and `from_pretrained` opens the folder with no
    argument in any process that has imported `xplinear.torch`.
    """

    def __init__(
        self,
        storage: Storage | None = None,
        *,
        quantize_inputs: bool = False,
        skip: str | Iterable[str] = (),
        embeddings: bool = False,
    ) -> None:
        freezing.check_options(storage, quantize_inputs, embeddings)
        self.quant_method = METHOD
        self.storage = storage
        self.quantize_inputs = bool(quantize_inputs)
        self.skip = survey.patterns(skip)
        self.embeddings = bool(embeddings)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        names = "storage", "quantize_inputs", "skip", "embeddings"
        return cls(**{name: fields[name] for name in names if name in fields})

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"skip": list(self.skip)}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FreezeConfig) and self.to_dict() == other.to_dict()

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return (
            f"FreezeConfig({self.storage!r}, quantize_inputs={self.quantize_inputs}, "
            f"skip={json.dumps(self.skip)}, embeddings={self.embeddings})"
        )


def introduce() -> None:
    """Now, or else when transformers first loads its quantizers, which takes seconds."""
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
