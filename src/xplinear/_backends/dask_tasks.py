"""What a Dask worker runs: each function hands its blocks to the blocks' own backend.

Calls are described anew from the blocks, whose lengths may have been unknown to the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _dtypes, _operands
from .._calls import AttentionCall, LinearCall
from .._kernel import threads
from .._typing import Array, Shape
from . import NUMPY, Backend, numpy_blas
from .weights import Compressed, Weights


class FrozenBlock:
    """Frozen NumPy weights as the one block of W. Each process arranges them for its own CPU."""

    def __init__(self, weights: Weights, token: str) -> None:
        self.weights, self.token = weights, token

    def __reduce__(self) -> tuple[Any, ...]:
        return _arranged, (self.weights.compressed(), self.token)

    def __sizeof__(self) -> int:  # what the scheduler weighs a transfer by
        return self.weights.nbytes

    def __dask_tokenize__(self) -> str:
        return self.token


def _arranged(compressed: Compressed, token: str) -> FrozenBlock:
    return FrozenBlock(NUMPY.arrange(compressed), token)


def gather_blocks(**blocks: Any) -> _operands.Operands:
    # The block of a 0-D array may be a NumPy scalar, which would pass for a number.
    return _operands.gather(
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
        call = _on_blocks(call, backend, device, X, W.weights.shape, b)
        return backend.frozen_route(call, W.weights).run(X, W.weights, b)
    backend, device, (X, W, b) = gather_blocks(X=X, W=W, b=b)
    call = _on_blocks(call, backend, device, X, W.shape, b)
    return backend.route(call._replace(w_dtype=backend.dtype_name(W))).run(X, W, b)


def total(terms: Sequence[Array]) -> Array:
    """A new array: other tasks, or a retry of this one, may read the terms again."""
    with np.errstate(all="ignore"):
        result = terms[0] + (terms[1] if len(terms) > 1 else 0)
        for term in terms[2:]:
            result += term
    return result


def finished_product(call: LinearCall, terms: Sequence[Array], b: Any) -> Array:
    """``activation(Σ terms + b)``, rounded once."""
    backend, _, (Z, b) = gather_blocks(Y=total(terms), b=b)
    wide = _dtypes.accumulator(call.dtype)
    if call.b_shape is not None:
        b = backend.astype(b, wide)
    with np.errstate(all="ignore"):
        if backend is not NUMPY:
            return backend.activated(Z if b is None else Z + b, call.activation, call.dtype)
        Y = Z if wide == call.dtype else np.empty(Z.shape, call.dtype)
        numpy_blas.epilogue(backend, call._replace(b_dtype=call.b_dtype and wide))(Z, b, Y)
    return Y


def rounded_total(dtype: str, terms: Sequence[Array], _: None) -> Array:
    return apply("astype", (dtype,), total(terms) if len(terms) > 1 else terms[0])


def apply(method: str, options: tuple[Any, ...], *blocks: Array) -> Array:
    """An elementwise method of the blocks' backend."""
    backend, _, arrays = gather_blocks(**dict(zip(("Y", "dY"), blocks, strict=False)))
    if arrays[0].shape != arrays[-1].shape:
        raise _mismatch(arrays[0].shape, arrays[-1].shape)
    return getattr(backend, method)(*arrays, *options)


def attention(call: AttentionCall, positions: Array, *operands: Array) -> Array:
    backend, call, arrays = _attention_on_blocks(call, positions, operands)
    return backend.attention(call, *arrays)


def attention_gradients(
    call: AttentionCall, wanted: Sequence[bool], positions: Array, *operands: Array
) -> tuple[Any, ...]:
    """This block's terms of dQ, dK, dV and dbias, in float32 or wider."""
    backend, call, (Q, K, V, mask, bias, dY) = _attention_on_blocks(call, positions, operands)
    wide = _dtypes.accumulator(call.dtype)
    Q, K, V, bias = (None if a is None else backend.astype(a, wide) for a in (Q, K, V, bias))
    call = call._replace(dtype=wide)
    return backend.attention_gradients(call, Q, K, V, mask, bias, dY, list(wanted))


def _on_blocks(
    call: LinearCall, backend: Backend, device: Any, X: Array, w_shape: Shape, b: Any
) -> LinearCall:
    if len(w_shape) == 1:
        n, columns = w_shape[0], w_shape[1:]
    elif call.layout == "out_in":
        n, columns = w_shape[-1], w_shape[-2:-1]
    else:
        n, columns = w_shape[-2], w_shape[-1:]
    if X.shape[-1] != n:
        raise _mismatch(X.shape, w_shape)
    return call._replace(
        x_shape=X.shape,
        w_shape=w_shape,
        b_shape=None if call.b_shape is None else b.shape,
        x_dtype=backend.dtype_name(X),
        b_dtype=None if call.b_shape is None else backend.dtype_name(b),
        n=n,
        m=columns[0] if columns else 1,
        shape=(*X.shape[:-1], *columns),
        device=device,
    )


def _attention_on_blocks(
    call: AttentionCall, positions: Array, operands: Sequence[Array]
) -> tuple[Backend, AttentionCall, list[Any]]:
    """`positions` are those of this block's queries, or None where they start at 0."""
    names = ("Q", "K", "V", "mask", "bias", "dY")
    backend, device, arrays = gather_blocks(**dict(zip(names, operands, strict=False)))
    diagonal = call.diagonal
    if diagonal is not None and positions is not None and len(positions):
        diagonal += int(positions[0])
    call = call._replace(
        leading=np.broadcast_shapes(*(array.shape[:-2] for array in arrays[:3])),
        queries=arrays[0].shape[-2],
        group=1,  # the graph has split the heads, so that they broadcast
        diagonal=diagonal,
        device=device,
    )
    return backend, call, arrays


def _mismatch(first: Shape, second: Shape) -> ValueError:
    return ValueError(
        f"Two blocks that belong together have shapes {first} and {second}: their Dask arrays are "
        "not cut alike. Call compute_chunk_sizes() on the operands first."
    )
