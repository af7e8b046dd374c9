"""The weight formats, by `storage`."""

from typing import Literal, TypeAlias

from ..._core.weights import Format
from .gguf import QUANTIZED
from .gguf_floats import FLOATING
from .halves import BFLOAT16, FLOAT16
from .int4 import INT4
from .int8 import INT8
from .rotated import INT8_ROTATED
from .unchanged import UNCHANGED

Storage: TypeAlias = Literal["float16", "bfloat16", "int8", "int8_rotated", "int4"]

# Those that `freeze` makes.
FORMATS: dict[str | None, Format] = {
    record.name: record for record in (UNCHANGED, FLOAT16, BFLOAT16, INT8, INT8_ROTATED, INT4)
}
# Those that `from_gguf` reads.
GGUF_FORMATS: dict[str, Format] = FLOATING | QUANTIZED
