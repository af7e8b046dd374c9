"""What a Dask worker runs: each function hands its blocks to the blocks' own library.

Calls are described anew from the blocks, whose lengths may have been unknown to the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._backends.numpy.blas import epilogue
from .._core import calls, dtypes
from .._core.calls import AttentionCall, AttentionOperands, LinearCall
from .._core.library import Library
from .._core.routes import Backend
from .._core.typing import OwnArray as Array
from .._core.typing import Shape
from .._dispatch import NUMPY, route
from .._kernel import threads
from .._plan.inputs.operands import Operands, gather
from .frozen_tasks import FrozenBlock


def gather_blocks(**blocks: Any) -> Operands:
    # The block of a 0-D array may be a NumPy scalar, which would pass for a number.
    return gather(
        {name: np.asarray(a) if isinstance(a, np.generic) else a for name, a in blocks.items()}
    )


def share_cpus(tasks: int, function: Callable[..., Any], *blocks: Any) -> Any:
    """Run one of `tasks` that Dask may run side by side, on no more than its share of the CPUs."""
    with threads.at_most(max(threads.usable_cpus() // tasks, 1)):
        return function(*blocks)


def product(call: LinearCall, X: Array, W: Any, b: Any) -> Array:
    """`call` on blocks: of it only the options and the result's dtype are kept."""
    if isinstance(W, FrozenBlock):
        backend, device, (X, b) = gather_blocks(X=X, b=b)
        arrangement = W.weights.arrangement
        call = _on_blocks(call, backend.library, device, X, arrangement.shape, b)
        return route(backend, calls.FrozenCall(call, arrangement)).run(X, W.weights, b)
    backend, device, (X, W, b) = gather_blocks(X=X, W=W, b=b)
    call = _on_blocks(call, backend.library, device, X, W.shape, b)
    return route(backend, call._replace(w_dtype=backend.library.dtype_name(W))).run(X, W, b)


def total(terms: Sequence[Array]) -> Array:
    """A new array: other tasks, or a retry of this one, may read the terms again."""
    with np.errstate(all="ignore"):
        result = terms[0] + (terms[1] if len(terms) > 1 else 0)
        for term in terms[2:]:
            result += term
    return result


def finished_product(call: LinearCall, terms: Sequence[Array], b: Any) -> Array:
    """``activation(Σ terms + b)``, rounded once."""
    backend, device, (Z, b) = gather_blocks(Y=total(terms), b=b)
    library, wide = backend.library, dtypes.accumulator(call.dtype)
    if call.b_shape is not None:
        b = library.astype(b, wide)
    with library.computing(device):
        if backend is NUMPY:
            Y = Z if wide == call.dtype else np.empty(Z.shape, call.dtype)
            epilogue(library, call._replace(b_dtype=call.b_dtype and wide))(Z, b, Y)
            return Y
        Z = Z if b is None else Z + b
    if call.activation is None:
        return library.astype(Z, call.dtype)
    return activation(calls.ActivationCall(call.activation, wide, call.dtype, device), Z)


def rounded_total(dtype: str, terms: Sequence[Array], _: None) -> Array:
    return primitive("astype", (dtype,), total(terms) if len(terms) > 1 else terms[0])


def primitive(name: str, options: tuple[Any, ...], block: Array) -> Array:
    """An elementwise method of the block's library."""
    backend, _, (block,) = gather_blocks(Y=block)
    return getattr(backend.library, name)(block, *options)


def checked(check: Callable[..., None], index: Array) -> Array:
    backend, _, (index,) = gather_blocks(index=index)
    check(backend.library, index)
    return index


def activation(call: calls.ActivationCall, Z: Array, dY: Array = None) -> Array:
    backend, device, (Z, dY) = gather_blocks(Y=Z, dY=Z if dY is None else dY)
    if dY.shape != Z.shape:
        raise mismatch(Z.shape, dY.shape)
    return route(backend, call._replace(device=device)).run(Z, dY if call.is_gradient else None)


def attention(call: AttentionCall, names: Sequence[str], *blocks: Array) -> Array:
    backend, call, arrays = _attention_on_blocks(call, names, *blocks)
    return route(backend, call).run(AttentionOperands(**arrays))


def attention_gradients(
    call: AttentionCall, wanted: tuple[str, ...], names: Sequence[str], *blocks: Array
) -> tuple[Array, ...]:
    """This block's terms of the `wanted` gradients, in float32 or wider."""
    backend, call, arrays = _attention_on_blocks(call, names, *blocks)
    wide, dY, mask = dtypes.accumulator(call.dtype), arrays.pop("dY"), arrays.pop("mask", None)
    library = backend.library
    # A float64 bias is left for the route to narrow, which keeps it finite.
    widened = {
        name: array if library.dtype_name(array) == "float64" else library.astype(array, wide)
        for name, array in arrays.items()
    }
    gradient_call = calls.AttentionGradientCall(call._replace(dtype=wide), wanted)
    terms = route(backend, gradient_call).run(AttentionOperands(**widened, mask=mask), dY)
    return tuple(terms[name] for name in wanted)


def _on_blocks(
    call: LinearCall, library: Library, device: Any, X: Array, w_shape: Shape, b: Any
) -> LinearCall:
    if call.b_shape is not None:
        call = call._replace(b_shape=b.shape, b_dtype=library.dtype_name(b))
    call = call._replace(x_dtype=library.dtype_name(X), device=device).on(X.shape, w_shape)
    if X.shape[-1] != call.n:
        raise mismatch(X.shape, w_shape)
    return call


def _attention_on_blocks(
    call: AttentionCall, names: Sequence[str], positions: Array, *blocks: Array
) -> tuple[Backend, AttentionCall, dict[str, Array]]:
    """`positions` are those of this block's queries, or None where they start at 0."""
    backend, device, gathered = gather_blocks(**dict(zip(names, blocks, strict=True)))
    arrays = dict(zip(names, gathered, strict=True))
    if positions is not None and len(positions):
        call = call.shifted(int(positions[0]))
    call = call._replace(
        leading=np.broadcast_shapes(*(arrays[name].shape[:-2] for name in "QKV")),
        queries=arrays["Q"].shape[-2],
        group=1,  # the graph has split the heads, so that they broadcast
        device=device,
    )
    return backend, call, arrays


def mismatch(first: Shape, second: Shape) -> ValueError:
    return ValueError(
        f"Two blocks that belong together have shapes {first} and {second}: their Dask arrays are "
        "not cut alike. Call compute_chunk_sizes() on the operands first."
    )
