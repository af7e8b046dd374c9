"""Rows that choose their weights, where the index can be read: one product for each expert."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core import dtypes
from .._core.indexed import ExpertGradientCall, IndexedCall, check_index
from .._core.library import Library
from .._core.routes import Composed, Find, Route
from .._core.runs import ExpertGradientRoute, IndexedRoute
from .._core.typing import Array, OptionalArray, OwnArray
from .._standard.indexed import each_expert, stacked

_REASON = "the rows are sorted by expert on the host"
_MOST_ROUTES = 256


class _Groups(NamedTuple):
    """Its arrays are on the host."""

    order: OwnArray  # the flat rows, sorted by expert
    sources: OwnArray  # the row of X for each of those
    experts: list[int]  # those that have rows
    sizes: list[int]


def _indexed(library: Library, call: IndexedCall, find: Find) -> IndexedRoute | str:
    if declined := _why_not(library, call):
        return declined
    product = call.product
    runs: dict[tuple[int, int], Callable[..., Array]] = {}  # groups of one size come again

    def multiply(expert: int, size: int) -> Callable[..., Array]:
        key = 0 if call.frozen is None else expert, size
        if (run := runs.get(key)) is None:
            if len(runs) >= _MOST_ROUTES:
                runs.clear()
            run = runs[key] = find(call.of_expert(expert, (size,))).run
        return run

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
        groups, operands = _sorted(library, call, index), each_expert(library, call, W, b)
        inputs = library.split(_taken(library, call, X, groups.sources), groups.sizes)
        pieces = [
            multiply(expert, size)(rows, *operands[expert])
            for expert, size, rows in zip(groups.experts, groups.sizes, inputs, strict=True)
        ]
        places = np.empty_like(groups.order)
        places[groups.order] = np.arange(len(places))
        Y = _taken(library, call, library.xp.concat(pieces, axis=0), places)
        return library.reshape(Y, product.shape)

    return Route("grouped", run, _REASON, lambda X, W, index, b: _guard(library, index))


def _gradients(library: Library, call: ExpertGradientCall, find: Find) -> ExpertGradientRoute | str:
    forward, product = call.forward, call.forward.product
    if declined := _why_not(library, forward):
        return declined
    wide = dtypes.accumulator(product.dtype)

    def run(X: Array, dZ: Array, index: Array) -> tuple[OptionalArray, OptionalArray]:
        groups = _sorted(library, forward, index)
        inputs = library.split(_taken(library, forward, X, groups.sources), groups.sizes)
        cotangents = library.split(_taken(library, forward, dZ, groups.order), groups.sizes)
        dW = [library.zeros(product.w_shape, wide, product.device)] * forward.experts
        db = [library.zeros((product.m,), wide, product.device)] * forward.experts
        for expert, rows, own in zip(groups.experts, inputs, cotangents, strict=True):
            if call.dw_dtype is not None:
                left, right = call.factors(rows, own)
                multiply = find(call.of_rows(rows.shape[0])).run
                dW[expert] = library.astype(multiply(library.transposed(left), right, None), wide)
            if call.db_dtype is not None:
                db[expert] = library.astype(library.sum(own, (0,)), wide)
        return stacked(library, dW, call.dw_dtype), stacked(library, db, call.db_dtype)

    return Route("grouped", run, _REASON, lambda X, dZ, index: _guard(library, index))


INDEXED, GRADIENTS = Composed(_indexed), Composed(_gradients)


def _why_not(library: Library, call: IndexedCall) -> str:
    if not all(map(library.is_static, call.leading)):
        return "a length is symbolic"
    return "" if call.rows else "there are no rows"


def _guard(library: Library, index: Array) -> str | None:
    return None if library.is_at_hand(index) else "the index cannot be read now"


def _sorted(library: Library, call: IndexedCall, index: Array) -> _Groups:
    shape, inputs = library.shape(index), call.product.x_shape[:-1]
    values = np.array(library.integers(library.reshape(index, (math.prod(shape),))))
    if values.min() < 0 or values.max() >= call.experts:
        check_index(library, index, call.experts)
    keys = np.broadcast_to(values.reshape(shape), call.leading).ravel()
    order, sizes = np.argsort(keys, kind="stable"), np.bincount(keys)
    sources = np.broadcast_to(np.arange(math.prod(inputs)).reshape(inputs), call.leading).ravel()
    return _Groups(order, sources[order], sizes.nonzero()[0].tolist(), sizes[sizes > 0].tolist())


def _taken(library: Library, call: IndexedCall, array: Array, rows: OwnArray) -> Array:
    *leading, columns = library.shape(array)
    matrix = library.reshape(array, (math.prod(leading), columns))
    return library.xp.take(matrix, library.from_numpy(rows, "int64", call.product.device), axis=0)
