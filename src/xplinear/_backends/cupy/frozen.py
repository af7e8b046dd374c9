"""CuPy's routes on frozen weights, whose kernels are in `weights.cu`."""

import functools
from pathlib import Path
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import DecodeCall, FrozenCall, FrozenGradientCall
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.typing import Array
from ..._core.weights import Arrangement, Parts, Weights
from ..._standard.formats import gguf, int8
from . import kernels
from .routes import linear_route, working_dtype

# Up to this many rows of X, reading the weights takes longer than the arithmetic.
MOST_FUSED_ROWS = 8

_TEXT = Path(__file__).with_name("weights.cu").read_text("ascii")
_WARP, _OCTET = 32, 8


def in_place_route(library: Library, frozen_call: FrozenCall | FrozenGradientCall) -> Route | str:
    """Where the stored array is the weights in the product's dtype, nothing is decoded."""
    call, dtype = frozen_call.product, _kernel_name(frozen_call.weights)
    if dtype not in dtypes.SUPPORTED or len(frozen_call.weights.parts) > 1:
        return ""
    call = call._replace(w_dtype=dtype)
    if working_dtype(call) != dtype:
        return ""
    route, is_bits = linear_route(library, call), frozen_call.weights.parts[0][1].dtype != dtype

    def run(X: Array, weights: Weights, b: Any = None) -> Array:
        values = weights.parts()["values"]
        return route.run(X, values.view(dtype) if is_bits else values, b)

    return route._replace(run=run)


def fused_route(library: Library, frozen_call: FrozenCall) -> Route | str:
    call, held = frozen_call
    rows, m, b_dtype = call.rows or 0, call.m, call.b_dtype or call.dtype
    if rows > MOST_FUSED_ROWS:
        return f"cuBLAS is faster beyond {MOST_FUSED_ROWS} rows"
    is_real = all(dtype in dtypes.REALS for dtype in (call.x_dtype, call.w_dtype, b_dtype))
    if 0 in (rows, m, call.n) or not (is_real and _has_decoder(held)):
        return ""
    if call.activation is not None and not kernels.has_activation(call.activation):
        return f"there is no CUDA kernel for {call.activation}"
    types = call.dtype, call.x_dtype, b_dtype
    function = _kernel("multiply", _kernel_name(held), *types, call.activation)
    grid, sizes = (-(-m * _WARP // kernels.THREADS),), _sizes(held)

    def run(X: Array, weights: Weights, b: Any) -> Array:
        with call.device:
            Y = cupy.empty(call.shape, call.dtype)
            operands = Y, cupy.ascontiguousarray(X), b, rows, *_arrays(weights.parts())
            function(grid, (kernels.THREADS,), (*operands, *sizes, m))
            return Y

    return Route("fused", run, "one kernel reads the compact weights and finishes the result")


def decode_route(library: Library, call: DecodeCall) -> Route | str:
    held = call.weights
    if held.parts[0][1].dtype == held.decoded_dtype:
        return "the weights need no decoding"
    if not _has_decoder(held):
        return f"there is no CUDA kernel for {held.format.name} weights"
    function, n, sizes = _kernel("expand", _kernel_name(held)), held.shape[1], _sizes(held)

    def run(**parts: Array) -> Array:
        with held.device:
            W = cupy.empty((len(parts["values"]), n), "float32")
            if W.size:
                grid = (-(-len(W) * -(-n // _OCTET) // kernels.THREADS),)
                function(grid, (kernels.THREADS,), (W, *_arrays(parts), *sizes, len(W)))
            return W

    return Route("fused", run)


def _kernel_name(held: Arrangement) -> str:
    return held.format.kernel_name or held.decoded_dtype


def _has_decoder(held: Arrangement) -> bool:
    # Integer weights that are kept as they are have no scales, though "int8" names a format too.
    return held.decoded_dtype in dtypes.REALS and f"struct from_{_kernel_name(held)} " in _TEXT


def _sizes(held: Arrangement) -> tuple[int, int, int]:
    """n, the inputs in a group, and the stored level that stands for 0."""
    group, zero, *_ = held.format.parameters or (int8.GROUP, 0)
    return held.shape[1], group, zero


def _arrays(parts: Parts) -> list[Array]:
    found = (parts.get(name) for name in ("values", "scales", "offsets"))
    return [part if part is None else cupy.ascontiguousarray(part) for part in found]


@functools.cache
def _kernel(
    name: str,
    storage: str,
    dtype: str = "float32",
    x_dtype: str = "float32",
    b_dtype: str = "float32",
    activation: str | None = None,
) -> Any:
    macros = {
        "FORMAT": f"from_{storage}",
        "INPUT": x_dtype,
        "BIAS": b_dtype,
        "MOST_ROWS": MOST_FUSED_ROWS,
        "IQ4_LEVELS": _two_words(gguf.IQ4_LEVELS),
        "MXFP4_LEVELS": _two_words(gguf.MXFP4_LEVELS),
    }
    return cupy.RawKernel(kernels.defined(macros) + kernels.source(dtype, activation) + _TEXT, name)


def _two_words(levels: tuple[int, ...]) -> str:
    data = bytes(level & 255 for level in levels)
    return ", ".join(f"{int.from_bytes(data[at : at + 8], 'little'):#x}ull" for at in (0, 8))
