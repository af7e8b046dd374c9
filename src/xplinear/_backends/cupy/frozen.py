"""CuPy's routes on frozen weights, whose kernels are in `frozen.cu`."""

import functools
from collections.abc import Iterator
from typing import Any

import cupy

from ..._core import dtypes
from ..._core.calls import DecodeCall, FrozenCall, LinearCall
from ..._core.indexed import IndexedCall
from ..._core.library import Library
from ..._core.routes import Find, Route
from ..._core.runs import DecodeRoute, FrozenRoute, IndexedRoute
from ..._core.typing import OwnArray as Array
from ..._core.weights import BALANCE, Arrangement, Parts, Weights, row_runs
from ..._standard.formats import gguf, int8
from . import blas, indexed, kernels
from .routes import linear_route, operand_dtype

# Up to this many rows of X, reading the weights takes longer than the arithmetic.
MOST_FUSED_ROWS = 8

_OCTET = 8
_MOST_INPUTS = 2**30  # the kernels count them in 32 bits
_MOST_CHOICES = 65535  # along a grid's second axis
_MOST_TABLES = 1024


def widening_route(library: Library, frozen_call: FrozenCall, find: Find) -> FrozenRoute | str:
    """A half storage may stand for float32 weights, and then its product is no step to a half."""
    call, held = frozen_call
    is_half = held.format.name is not None and held.kernel_name == call.x_dtype in dtypes.HALVES
    if not is_half or call.dtype != "float32" or frozen_call.is_gradient:
        return ""
    if not isinstance(fused := fused_route(library, frozen_call), str):
        return fused
    route = find(frozen_call._replace(product=call._replace(x_dtype="float32")))
    return route._replace(run=lambda X, *more: route.run(library.astype(X, "float32"), *more))


def in_place_route(library: Library, frozen_call: FrozenCall) -> Route | str:
    """Where the stored array is the weights in the product's dtype, nothing is decoded."""
    call, dtype = frozen_call.product, frozen_call.weights.kernel_name
    if dtype not in dtypes.SUPPORTED or len(frozen_call.weights.parts) > 1:
        return ""
    call = call._replace(w_dtype=dtype)
    if operand_dtype(call) != dtype:
        return ""
    route: Route = linear_route(library, call)
    is_bits = frozen_call.weights.parts[0][1].dtype != dtype

    def run(X: Array, weights: Weights, b: Any) -> Array:
        values: Array = weights.parts()["values"]
        return route.run(X, values.view(dtype) if is_bits else values, b)

    return route._replace(run=run)


def fused_route(library: Library, frozen_call: FrozenCall) -> FrozenRoute | str:
    call, held = frozen_call
    if (call.rows or 0) > MOST_FUSED_ROWS:
        return f"cuBLAS is faster beyond {MOST_FUSED_ROWS} rows"
    if (declined := "" if frozen_call.is_gradient else _why_not(call, held)) is not None:
        return declined
    function, sizes = _kernel_for("multiply", call, held), _sizes(library, held)

    def run(X: Array, weights: Weights, b: Any) -> Array:
        with call.device:
            Y = cupy.empty(call.shape, call.dtype)
            operands = Y, cupy.ascontiguousarray(X), b, call.rows, *_held_arrays(weights)
            kernels.run(function, call.m * kernels.WARP, *operands, *sizes, call.m)
            return Y

    return Route("fused", run, "one kernel reads the compact weights and finishes the result")


def half_route(library: Library, frozen_call: FrozenCall) -> FrozenRoute | str:
    """Only a half-precision result hides the rounding of the weights to its dtype.

    In float16 each row of weights needs its own factor, which dX's sum over the rows rules out.
    """
    call, held = frozen_call
    half = "bfloat16" if frozen_call.is_gradient else call.dtype
    fits = call.x_dtype == half and max(call.rows or 0, *held.shape) <= blas.MOST_LENGTH
    if not (fits and blas.multiplies(half, call.device)) or _why_not(call, held) is not None:
        return ""
    expand = _kernel("expand_to_half", held.kernel_name, half)
    b_dtype = call.b_dtype or call.dtype
    finish = kernels.kernel("finish_rounded", call.dtype, call.activation, BIAS=b_dtype)

    def run(X: Array, weights: Weights, b: Any) -> Array:
        with call.device:
            X, Z = blas.readable(X.reshape(-1, call.n)), cupy.empty((call.rows, call.m), "float32")
            factors = cupy.empty(call.m, "float32") if call.dtype == "float16" else None
            for rows, W in _in_halves(library, expand, weights, X.dtype, factors):
                blas.multiply(X, W.T, Z[:, rows])
            Y = cupy.empty(call.shape, X.dtype)
            return kernels.launch(finish, Y, Z, factors, b, 0.0, call.m)

    def gradient(dZ: Array, weights: Weights, b: Any) -> Array:
        with call.device:
            dZ, dX = blas.readable(dZ.reshape(-1, call.n)), cupy.empty(call.shape, call.dtype)
            for rows, W in _in_halves(library, expand, weights, dZ.dtype, None):
                blas.multiply(dZ[:, rows], W, dX.reshape(-1, call.m), adds=rows.start > 0)
            return dX

    reason = f"the weights are decoded to {half} for cuBLAS"
    return Route("dot", gradient if frozen_call.is_gradient else run, reason)


def experts_route(library: Library, call: IndexedCall) -> IndexedRoute | str:
    if call.frozen is None or call.product.layout != "out_in":
        return ""
    if call.rows > min(indexed.MOST_FUSED_ROWS_AN_EXPERT * call.experts, _MOST_CHOICES):
        return f"cuBLAS is faster beyond {indexed.MOST_FUSED_ROWS_AN_EXPERT} rows an expert"
    held, b_dtypes = call.frozen[0].weights, {each.b_dtype for each in call.frozen} - {None}
    storages = {(each.weights.format, each.weights.parts) for each in call.frozen}
    if len(storages) > 1 or len(b_dtypes) > 1:
        return "the fused kernel needs experts of one storage, with biases of one dtype"
    if any(each.weights.is_reordered for each in call.frozen):
        return "an expert's inputs are reordered"
    plain = call.product._replace(w_dtype=held.decoded_dtype, b_dtype=next(iter(b_dtypes), None))
    if (declined := _why_not(plain, held) if call.rows else "") is not None:
        return declined
    function, sizes = _kernel_for("multiply_experts", plain, held), _sizes(library, held)
    grid = -(-plain.m * kernels.WARP // kernels.THREADS), call.rows

    def run(X: Array, W: tuple[Weights, ...], index: Array, b: tuple[Array, ...]) -> Array:
        with plain.device:
            X, index, repeats = indexed.flat_operands(call, X, index)
            arrays = [a for own, bias in zip(W, b, strict=True) for a in (*_held_arrays(own), bias)]
            addresses = tuple([0 if array is None else array.data.ptr for array in arrays])
            table = _table(addresses, plain.device.id, cupy.cuda.get_current_stream().ptr)
            Y = cupy.empty(plain.shape, plain.dtype)
            arguments = Y, X, index, table, call.experts, repeats, *sizes, plain.m
            function(grid, (kernels.THREADS,), arguments)
            return Y

    return Route("fused", run, "one kernel reads the chosen weights and finishes the result")


def decode_route(library: Library, call: DecodeCall) -> DecodeRoute | str:
    held = call.weights
    if held.parts[0][1].dtype == held.decoded_dtype:
        return "the weights need no decoding"
    if not _has_decoder(held):
        return f"there is no CUDA kernel for {held.format.name} weights"
    function, n, sizes = _kernel("expand", held.kernel_name), held.shape[1], _sizes(library, held)

    def run(**parts: Array) -> Array:
        with held.device:
            W = cupy.empty((len(parts["values"]), n), "float32")
            if W.size:
                kernels.run(function, len(W) * -(-n // _OCTET), W, *_arrays(parts), *sizes, len(W))
            return W

    return Route("fused", run)


def _in_halves(
    library: Library, expand: Any, weights: Weights, dtype: Any, factors: Array
) -> Iterator[tuple[slice, Array]]:
    """Each run of rows, and its decoded weights, which the next overwrite."""
    held = weights.arrangement
    (m, n), sizes = held.shape, _sizes(library, held)
    most = 2 * library.expanded_at_once(held.device)  # as many bytes as in float32
    runs = [rows or slice(0, m) for rows in row_runs(held.shape, most)]
    W = cupy.empty((runs[0].stop, n + -n % _OCTET), dtype)
    for rows in runs:
        count, own = rows.stop - rows.start, None if factors is None else factors[rows]
        arguments = W, own, *_held_arrays(weights, rows), *sizes, count
        kernels.run(expand, count * kernels.THREADS, *arguments)
        yield rows, W[:count, :n]


@functools.lru_cache(_MOST_TABLES)
def _table(addresses: tuple[int, ...], device: int, stream: int) -> Array:
    """Uploaded once for each stream, since another could overtake the copy."""
    return cupy.array(addresses, "uint64")


def _why_not(call: LinearCall, held: Arrangement) -> str | None:
    """None if the kernels take the call."""
    names = call.x_dtype, call.w_dtype, call.b_dtype or call.dtype
    is_real = all(name in dtypes.REALS for name in names)
    if not (call.rows and call.m and call.n and is_real and _has_decoder(held)):
        return ""
    if call.activation is not None and not kernels.has_activation(call.activation):
        return f"there is no CUDA kernel for {call.activation}"
    return None


def _has_decoder(held: Arrangement) -> bool:
    # Integer weights that are kept as they are have no scales, though "int8" names a format too.
    is_known = f"struct from_{held.kernel_name} " in kernels.source("weights")
    return is_known and held.decoded_dtype in dtypes.REALS and held.shape[1] <= _MOST_INPUTS


def _sizes(library: Library, held: Arrangement) -> tuple[int, ...]:
    """A row's bytes of values and its scales; n, the inputs in a group, and the level for 0."""
    group, zero, *_ = held.format.parameters or (int8.GROUP, 0)
    parts = dict(held.parts)
    row_bytes = parts["values"].columns * library.itemsize(parts["values"].dtype)
    row_scales = parts["scales"].columns if "scales" in parts else 0
    return row_bytes, row_scales, held.shape[1], min(group, _MOST_INPUTS), zero


def _arrays(parts: Parts) -> list[Array]:
    found = (parts.get(name) for name in ("values", "scales", "offsets", *BALANCE))
    return [part if part is None else cupy.ascontiguousarray(part) for part in found]


def _held_arrays(weights: Weights, rows: slice | None = None) -> list[Array]:
    return _arrays(weights.parts(rows) | weights.per_input)


def _kernel_for(name: str, call: LinearCall, held: Arrangement) -> Any:
    types = call.dtype, call.x_dtype, call.b_dtype or call.dtype
    return _kernel(name, held.kernel_name, *types, call.activation)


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
        f"KERNEL_{name}": "",
        "THREADS": kernels.THREADS,
        "MOST_ROWS": MOST_FUSED_ROWS,
        "IQ4_LEVELS": _two_words(gguf.IQ4_LEVELS),
        "MXFP4_LEVELS": _two_words(gguf.MXFP4_LEVELS),
    }
    return kernels.kernel(name, dtype, activation, ("kernels", "weights", "frozen"), **macros)


def _two_words(levels: tuple[int, ...]) -> str:
    data = bytes(level & 255 for level in levels)
    return ", ".join(f"{int.from_bytes(data[at : at + 8], 'little'):#x}ull" for at in (0, 8))
