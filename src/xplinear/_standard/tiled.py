"""Many rows that choose their weights, at about twice the work of one expert's product.

The rows are sorted by expert, and each expert's are padded with zeros to whole tiles. With E
experts and tiles of rows / E, that takes fewer than 2 E tiles, however the rows have chosen.
"""

import math
from collections.abc import Callable
from typing import Any

from .._core.calls import LinearCall
from .._core.indexed import IndexedCall
from .._core.library import Library
from .._core.routes import Find
from .._core.typing import Array

# From flat keys of 0 to E to their stable order, and each one's place in it.
Sort = Callable[[Array], tuple[Array, Array]]

# Copying two matrices for each expert takes about as long as multiplying this many rows.
_ROWS_FOR_THE_COPIES = 96
_LEAST_TILE = 4
# The weights that are copied at a time, unless one matrix has more.
_MOST_WEIGHTS = 1 << 24


def is_possible(library: Library, call: IndexedCall) -> bool:
    product = call.product
    if call.frozen is not None or not all(map(library.is_static, product.shape)):
        return False
    return call.rows >= _LEAST_TILE * call.experts and product.n * product.m > 0


def is_cheaper(library: Library, call: IndexedCall) -> bool:
    """Than every expert's product with all of X."""
    if not (is_possible(library, call) and hasattr(library.xp, "argsort")):
        return False
    inputs: int = math.prod(call.product.x_shape[:-1])
    return inputs * call.experts > 2 * call.rows + _ROWS_FOR_THE_COPIES * call.experts


def product(
    library: Library, call: IndexedCall, find: Find, sort: Sort | None = None
) -> Callable[..., Array]:
    """``run(X, W, index, b)``, which gives anything for the rows that are out of range."""
    xp, plain, rows, experts = library.xp, call.product, call.rows, call.experts
    height = -(-rows // experts)
    tiles = (rows + experts * (height - 1)) // height
    step = max(_MOST_WEIGHTS // (plain.n * plain.m), 1)
    runs = [(start, min(start + step, tiles)) for start in range(0, tiles, step)]
    multiplies = [find(_batched(plain, stop - start, height)).run for start, stop in runs]
    inputs = math.prod(plain.x_shape[:-1])

    def flat(array: Array) -> Array:
        return library.reshape(xp.broadcast_to(array, call.leading), (rows,))

    def run(X: Array, W: Array, index: Array, b: Any) -> Array:
        def count(length: int) -> Array:
            return library.astype(library.arange(length, plain.device), library.dtype_name(index))

        keys, numbers = flat(index), count(experts)
        is_valid = xp.logical_and(keys >= 0, keys < experts)
        keys = xp.where(is_valid, keys, xp.full_like(keys, experts))
        order, places = (sort or _sorter(library))(keys)
        sizes = _sum_rows(library, keys[None, :] == numbers[:, None], index)
        heights = (sizes + (height - 1)) // height
        is_before = library.astype(numbers[None, :] < numbers[:, None], library.dtype_name(index))
        first_row = _sum_rows(library, is_before * sizes[None, :], index)
        first_tile = _sum_rows(library, is_before * heights[None, :], index)
        shift = first_tile * height - first_row  # from a place in the order to a padded one

        owner = _sum_rows(library, first_tile[None, :] <= count(tiles)[:, None], index) - 1
        place = library.reshape(count(tiles * height), (tiles, height))
        place = place - xp.take(shift, owner)[:, None]
        is_filled = place < xp.take(first_row + sizes, owner)[:, None]
        place = library.reshape(xp.where(is_filled, place, xp.zeros_like(place)), (tiles * height,))
        sources = flat(library.reshape(count(inputs), plain.x_shape[:-1]))
        sources = xp.take(sources, xp.take(order, place))
        X = xp.take(library.reshape(X, (inputs, plain.n)), sources, axis=0)
        X = library.reshape(X, (tiles, height, plain.n))
        X = xp.where(is_filled[..., None], X, xp.zeros_like(X))

        pieces = []
        for (start, stop), multiply in zip(runs, multiplies, strict=True):
            own = owner[start:stop]
            bias = None if b is None else xp.take(b, own, axis=0)[:, None, :]
            pieces.append(multiply(X[start:stop, ...], xp.take(W, own, axis=0), bias))
        Y = pieces[0] if len(pieces) == 1 else xp.concat(pieces, axis=0)
        zeros = xp.zeros_like(keys)
        slots = xp.where(is_valid, places + xp.take(shift, xp.where(is_valid, keys, zeros)), zeros)
        Y = xp.take(library.reshape(Y, (tiles * height, plain.m)), slots, axis=0)
        return library.reshape(Y, plain.shape)

    return run


def _batched(call: LinearCall, tiles: int, height: int) -> LinearCall:
    if call.b_shape is not None:
        call = call._replace(bias="residual", b_shape=(tiles, 1, call.m))
    return call.on((tiles, height, call.n), (tiles, *call.w_shape))


def _sorter(library: Library) -> Sort:
    def sort(keys: Array) -> tuple[Array, Array]:
        order = library.xp.argsort(keys)
        dtype = library.dtype_name(keys)
        return library.astype(order, dtype), library.astype(library.xp.argsort(order), dtype)

    return sort


def _sum_rows(library: Library, matrix: Array, like: Array) -> Array:
    dtype = library.dtype_name(like)
    return library.astype(library.xp.sum(library.astype(matrix, dtype), axis=1), dtype)
