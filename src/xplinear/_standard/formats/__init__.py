"""The weight formats, by `storage`."""

from typing import Literal, TypeAlias

from ..._core.weights import Format
from .halves import BFLOAT16, FLOAT16
from .int8 import INT8
from .unchanged import UNCHANGED

Storage: TypeAlias = Literal["float16", "bfloat16", "int8"]

FORMATS: dict[str | None, Format] = {
    record.name: record for record in (UNCHANGED, FLOAT16, BFLOAT16, INT8)
}
