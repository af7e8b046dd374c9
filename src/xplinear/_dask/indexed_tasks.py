"""What a Dask worker runs for `indexed_linear`. A row whose index is out of range is NaN."""

from typing import Any

import numpy as np

from .._core import dtypes
from .._core.indexed import ExpertGradientCall, FrozenExpert, IndexedCall
from .._core.library import Library
from .._core.typing import OwnArray as Array
from .._dispatch import route
from .._standard.indexed import is_in_range, marked
from .tasks import gather_blocks, mismatch


def product(call: IndexedCall, is_frozen: bool, X: Array, index: Array, *held: Any) -> Array:
    """`held` is W and b, or else each expert's `FrozenBlock` and then each one's bias."""
    if is_frozen:
        backend, device, (X, index) = gather_blocks(X=X, index=index)
        W, b = tuple(block.weights for block in held[: call.experts]), held[call.experts :]
        b_dtypes = [None if bias is None else backend.library.dtype_name(bias) for bias in b]
        frozen = tuple(map(FrozenExpert, [weights.arrangement for weights in W], b_dtypes))
        call = _on_blocks(call._replace(frozen=frozen), device, X, index, call.product.m)
    else:
        backend, device, (X, index, W, b) = gather_blocks(X=X, index=index, W=held[0], b=held[1])
        m = held[0].shape[1 if call.product.layout == "out_in" else 2]
        call = _on_blocks(call, device, X, index, m)
    library, run = backend.library, route(backend, call).run
    try:
        return run(X, W, index, b)
    except IndexError:
        if call.product.dtype in dtypes.INTEGERS:  # which have no NaN
            raise
        is_valid, index = _replacing_invalid(library, index, call.experts, 0)
        return marked(library, run(X, W, index, b), is_valid)


def sums(call: ExpertGradientCall, X: Array, index: Array, dZ: Array) -> Array:
    """This block's term of the one gradient that `call` wants."""
    backend, device, (X, index, dZ) = gather_blocks(X=X, index=index, dY=dZ)
    experts = call.forward.experts
    # The rows that are out of range go to one more expert, which is dropped.
    _, index = _replacing_invalid(backend.library, index, experts, experts)
    forward = _on_blocks(call.forward._replace(experts=experts + 1), device, X, index, dZ.shape[-1])
    if dZ.shape != forward.product.shape:
        raise mismatch(dZ.shape, index.shape)
    dW, db = route(backend, call._replace(forward=forward)).run(X, dZ, index)
    wanted: Array = db if dW is None else dW
    return wanted[:experts]


def _replacing_invalid(
    library: Library, index: Array, experts: int, other: int
) -> tuple[Array, Array]:
    index = library.astype(index, "int64")
    is_valid = is_in_range(library.xp, index, experts)
    return is_valid, library.xp.where(is_valid, index, other)


def _on_blocks(call: IndexedCall, device: Any, X: Array, index: Array, m: int) -> IndexedCall:
    try:
        leading = np.broadcast_shapes(X.shape[:-1], index.shape)
    except ValueError:
        raise mismatch(X.shape, index.shape) from None
    plain = call.product
    w_shape = (m, plain.n) if plain.layout == "out_in" else (plain.n, m)
    product = plain.on(X.shape, w_shape)._replace(shape=(*leading, m), device=device)
    return call._replace(product=product)
