"""Load the compiled CPU kernel, and say which calls it takes. It knows no array library."""

import importlib
import os
from typing import Any

from .. import _dtypes
from .._calls import AttentionCall, LinearCall
from . import threads

# These three mirror cpp/types.hpp.
PANEL = 64
TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 3, "int8": 4, "bool": 5}
_ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")

_INSTRUCTION_SETS = ("avx512", "avx2", "neon")
# Beyond this many rows a float64 product is bound by arithmetic, and BLAS is as fast.
_MOST_FLOAT64_ROWS = 32
# With one output the kernel pays a few nanoseconds a row, which short rows do not cover.
_LEAST_INPUTS_FOR_ONE_OUTPUT = 64
_MOST_SHORT_ROWS = 4096
# Keeps the attention kernel's buffers within a few MiB.
_MOST_ATTENTION_DEPTH = 2048


def _load() -> tuple[Any, str | None, str]:
    """(module, instruction set, reason for there being none)."""
    wanted = os.environ.get("XPLINEAR_KERNEL", "").strip().lower()
    if wanted not in ("", "off", *_INSTRUCTION_SETS):
        raise ValueError(
            f"XPLINEAR_KERNEL is {wanted!r}. Valid values: off, avx2, avx512, neon; unset it to "
            "take the best that the CPU has."
        )
    if wanted == "off":
        return None, None, "XPLINEAR_KERNEL=off switches the kernel off"
    try:
        module = importlib.import_module("._xplinear_kernel", __name__)
        usable = module.instruction_sets()
        absence = "the kernel needs AVX2 with FMA and F16C, AVX-512 or NEON, and this CPU has none"
    except ImportError as error:
        module, usable = None, ()
        absence = f"the kernel failed to load ({error})"
        if isinstance(error, ModuleNotFoundError):
            absence = (
                "the kernel was not built: installing found no C++17 compiler (GCC or Clang) and "
                "Python headers for x86-64 or 64-bit Arm. Install them and reinstall xplinear"
            )
    if wanted and wanted not in usable:
        cause = f"this CPU lacks {wanted} (it has {', '.join(usable)})" if usable else absence
        raise ValueError(f"XPLINEAR_KERNEL={wanted} cannot be used: {cause}. Unset the variable.")
    if module is None or not usable:
        return None, None, absence
    module.select(wanted or usable[0])
    threads.configure(module)
    return module, wanted or usable[0], ""


native, ISA, ABSENCE = _load()
CPU_MULTIPLIES_BFLOAT16: bool = ISA is not None and native.cpu_multiplies_bfloat16()


def reason() -> str:
    return f"the {ISA} kernel reads these operands in place, with bias and activation fused"


def obstacle(call: LinearCall) -> str | None:
    """Why BLAS should take this floating call, or None where the kernel wins."""
    if ISA is None:
        return ABSENCE
    if call.dtype not in _dtypes.REALS:
        return "the kernel has no complex arithmetic"
    if call.dtype == call.w_dtype == "float64" and (call.rows or 0) > _MOST_FLOAT64_ROWS:
        return "BLAS is as fast as the kernel for float64 with many rows"
    short_rows = call.n < _LEAST_INPUTS_FOR_ONE_OUTPUT and (call.rows or 0) > _MOST_SHORT_ROWS
    if (
        call.m == 1
        and short_rows
        and call.dtype == call.x_dtype == "float32"
        and not call.batch_ndim
    ):
        return "BLAS's matrix-vector product wins on many short rows"
    return None


def takes_attention(call: AttentionCall) -> bool:
    return ISA is not None and max(call.depth, call.value_depth) <= _MOST_ATTENTION_DEPTH


def spec(
    x: str,
    w: str | None,
    b: str | None,
    y: str,
    activation: str | None,
    layout: str = "out_in",
    batch_ndim: int = 0,
    may_pair: bool = False,
) -> bytes:
    """What the kernel cannot see in a buffer: the operands' dtypes, and the options.

    `may_pair` allows the CPU's bfloat16 instructions, which take subnormal numbers as zero.
    """
    types = [TYPES[dtype or "float32"] for dtype in (x, w, b, y)]
    return bytes([*types, _ACTIVATIONS.index(activation), layout == "in_out", batch_ndim, may_pair])


def product_spec(
    call: LinearCall, packed_dtype: str | None = None, may_pair: bool = False
) -> bytes:
    """The spec of `call`, for operands whose integers are cast to its accumulator first."""
    wide = _dtypes.accumulator(call.dtype)
    x, w = (wide if dtype in _dtypes.INTEGERS else dtype for dtype in (call.x_dtype, call.w_dtype))
    b = wide if call.b_dtype in _dtypes.INTEGERS else call.b_dtype
    options = call.activation, call.layout, call.batch_ndim, may_pair
    return spec(x, packed_dtype or w, b, call.dtype, *options)
