"""Weights as they are."""

from typing import Any

from ..._core.library import Library
from ..._core.typing import Array
from ..._core.weights import Format, Part, Parts


def _parts(library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
    return {"values": Part(dtype, n)}


def _encode(library: Library, W: Array) -> Parts:
    return {"values": W}


def _decode(library: Library, n: int, values: Array) -> Array:
    return values


UNCHANGED = Format(None, None, _parts, _decode, _encode)
