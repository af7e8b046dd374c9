"""Quantized weights on CUDA, where each operation is a launch: few of them, on large runs of rows.

The weights are decoded to the product's dtype, so half precision runs on the tensor cores.
"""

from collections.abc import Callable

import torch

from ..._core import dtypes
from ..._core.calls import FrozenCall
from ..._core.library import Library
from ..._core.routes import Find, Route
from ..._core.runs import FrozenRoute
from ..._core.typing import OwnArray as Array
from ..._core.weights import Arrangement, Weights, row_runs
from ..._standard import frozen
from ..._standard.formats import gguf, int8
from . import tracing
from .library import PLAIN

# The bytes of a run that is decoded directly. The definitions hold several float32 arrays of the
# run's size, and so take fewer weights.
_MOST_BYTES, _MOST_WEIGHTS_BY_DEFINITION = 1 << 27, 1 << 24
_Q4_0 = gguf.BLOCKS["q4_0"]


def route(library: Library, frozen_call: FrozenCall, find: Find) -> FrozenRoute | str:
    call, held = frozen_call
    is_quantized = held.format.name is not None and held.parts[0][1].dtype in ("int8", "uint8")
    is_real = call.x_dtype in dtypes.REALS and call.dtype in dtypes.REALS
    if not (call.device.type == "cuda" and is_quantized and is_real) or 0 in held.shape:
        return ""
    is_uniform = call.x_dtype == (call.b_dtype or call.dtype) == call.dtype
    work = call.dtype if is_uniform else dtypes.accumulator(call.dtype)
    each = call._replace(w_dtype=work)
    if frozen_call.is_gradient and call.x_dtype in dtypes.HALVES:
        each = call._replace(w_dtype=call.x_dtype, dtype=call.x_dtype)
    runs, decode = _decoder(library, held, each.w_dtype, find)
    found = frozen.on_decoded(library, each, call.dtype, runs, decode, find)
    return Route(found.name, found.run, f"the weights are decoded to {each.w_dtype}")


def _decoder(
    library: Library, held: Arrangement, work: str, find: Find
) -> tuple[list[slice | None], frozen.Decode]:
    """The runs of rows, and the function that decodes one."""
    m, n = held.shape
    is_direct = not (held.per_input or tracing.is_compiling())
    direct = _DIRECT.get(held.format.kernel_name or "") if is_direct else None
    most = _MOST_BYTES // library.itemsize(work) if direct else _MOST_WEIGHTS_BY_DEFINITION
    definition = frozen.decoder(library, held, find)

    def decode(weights: Weights, rows: slice | None) -> Array:
        parts, dtype = weights.parts(rows), library.product_dtype(work, held.device)
        if direct is None or not _may_write_in_place(parts["values"]):
            return library.astype(definition(weights, rows), dtype)
        return direct(library, n, library.dtype(dtype), **parts)

    return [None] if m * n <= most else row_runs((m, n), most), decode


def _may_write_in_place(values: Array) -> bool:
    is_followed = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    return type(values) in PLAIN and values.is_contiguous() and not is_followed


def _scaled(levels: Array, scales: Array, dtype: torch.dtype) -> Array:
    """In float32 or wider, and rounded once, with no array between."""
    return torch.mul(levels, scales, out=levels.new_empty(levels.shape, dtype=dtype))


def _int8(library: Library, n: int, dtype: torch.dtype, values: Array, scales: Array) -> Array:
    if n % int8.GROUP:
        values = torch.nn.functional.pad(values, (0, -n % int8.GROUP))
    W = _scaled(values.view(len(values), -1, int8.GROUP), scales.unsqueeze(-1), dtype)
    return _first_inputs(W, n)


def _q4_0(library: Library, n: int, dtype: torch.dtype, values: Array) -> Array:
    blocks = values.view(len(values), -1, 1, _Q4_0.nbytes)
    scales = blocks[..., :2].view(torch.float16).float()
    shifts = library.constant(((0,), (4,)), "uint8", values)
    levels = (blocks[..., 2:] >> shifts).bitwise_and_(15).view(torch.int8).sub_(8)
    return _first_inputs(_scaled(levels, scales, dtype), n)


def _first_inputs(groups: Array, n: int) -> Array:
    return groups.as_strided((len(groups), n), (groups.stride(0), 1))


_DIRECT: dict[str, Callable[..., Array]] = {"int8": _int8, "q4_0": _q4_0}
