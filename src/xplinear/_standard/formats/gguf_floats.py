"""GGUF's floating types, which are held as the storages of the same precision."""

from typing import Any

from ..._core.library import Library
from ..._core.typing import Array
from ..._core.weights import Format, Part
from .bits import from_float_bytes, from_half_bytes
from .halves import BFLOAT16, FLOAT16
from .unchanged import UNCHANGED


def _float32_parts(library: Library, device: Any, dtype: str, n: int) -> dict[str, Part]:
    return {"values": Part("float32", n)}


FLOATING = {
    "f32": Format("f32", "float32", _float32_parts, UNCHANGED.decode),
    "f16": FLOAT16._replace(name="f16", encode=None),
    "bf16": BFLOAT16._replace(name="bf16", encode=None),
}


def held_values(library: Library, data: Array, dtype: str, holder: str) -> Array:
    """`data`, which is of `dtype` or is its bytes, in the library's `holder` of that dtype."""
    given = library.dtype_name(data)
    if given == holder:
        return data
    if 0 in library.shape(data):
        m, columns = library.shape(data)
        n = columns // library.itemsize(dtype) if given == "uint8" else columns
        return library.zeros((m, n), holder, library.device(data))
    if library.has_views:
        return library.reinterpret(library.copy(data), holder)
    if given != "uint8":
        return library.astype(data, holder)
    if dtype == "float16":
        return library.astype(from_half_bytes(library, data), holder)
    return library.astype(from_float_bytes(library, data, library.itemsize(dtype)), holder)
