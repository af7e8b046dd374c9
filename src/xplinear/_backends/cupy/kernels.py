"""The CUDA kernels in `sources/`: how each is compiled and launched.

Callers enter the operands' device first. Launches go to that device's current stream.
"""

import functools
from pathlib import Path
from typing import Any

import cupy

from ..._core.typing import OwnArray as Array

THREADS = 256  # in a block
WARP = 32
PACK_BYTES = 16  # what one thread of `finish` updates


@functools.cache
def source(file: str) -> str:
    return (Path(__file__).with_name("sources") / f"{file}.cu").read_text("ascii")


def has_activation(activation: str) -> bool:
    return f"struct {_struct(activation)} {{" in source("kernels")


@functools.cache
def kernel(
    name: str,
    dtype: str = "float32",
    activation: str | None = None,
    files: tuple[str, ...] = ("kernels",),
    **macros: object,
) -> Any:
    """For elements of a real floating `dtype`. CuPy compiles it at each device's first launch."""
    macros = {"ELEMENT": dtype, "BIAS": dtype, "ACTIVATION": _struct(activation), **macros}
    defined = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
    return cupy.RawKernel(defined + "".join(map(source, ("elements", *files))), name)


def run(function: Any, threads: int, *arguments: Any) -> None:
    """On at least so many threads."""
    function((-(-threads // THREADS),), (THREADS,), arguments)


def launch(function: Any, out: Array, *arguments: Any, per_thread: int = 1) -> Array:
    """Fill `out`. A kernel sees no strides, and takes Python numbers as 64-bit values."""
    size = out.size
    if size:
        run(function, -(-size // per_thread), out, *arguments, size)
    return out


def finish(function: Any, Y: Array, b: Array, number: float) -> Array:
    """Run a `finish` kernel on a newly allocated `Y`, which is aligned as the kernel needs."""
    period = 1 if b is None else b.size
    return launch(function, Y, b, number, period, per_thread=PACK_BYTES // Y.itemsize)


def _struct(activation: str | None) -> str:
    return (activation or "identity").title().replace("_", "")
