"""The CUDA kernels of `kernels.cu`: their sources, and how each is launched.

Callers enter the operands' device first. Launches go to that device's current stream.
"""

import functools
from typing import Any

import cupy

from ..._core.typing import OwnArray as Array
from . import sources

THREADS = 256  # in a block
WARP = 32
PACK_BYTES = 16  # what one thread of `finish` updates

ELEMENTS = sources.read("elements.cu")
_TEXT = ELEMENTS + sources.read("kernels.cu")


def source(dtype: str, activation: str | None) -> str:
    """The CUDA source of all kernels, for elements of a real floating `dtype`."""
    return defined({"ELEMENT": dtype, "ACTIVATION": _struct(activation or "identity")}) + _TEXT


def defined(macros: dict[str, Any]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def has_activation(activation: str) -> bool:
    return f"struct {_struct(activation)} {{" in _TEXT


@functools.cache
def kernel(name: str, dtype: str = "float32", activation: str | None = None) -> Any:
    """CuPy compiles it at its first launch on each device."""
    return cupy.RawKernel(source(dtype, activation), name)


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


def _struct(activation: str) -> str:
    return activation.title().replace("_", "")
