"""`FreezeConfig`, which needs no import of transformers."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ..._standard.formats import Storage
from ..convert import freezing, targets

METHOD = "xplinear"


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
        self.skip = targets.patterns(skip)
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
