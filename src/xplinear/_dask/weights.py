"""Frozen weights in graphs. They stay compact, and are cut only between rows."""

import functools
import itertools
import math
import operator
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np

from .._core.calls import DecodeCall, EncodeCall, RowsCall
from .._core.typing import OwnArray as Array
from .._core.weights import Arrangement, Parts, Weights
from .._dispatch import NUMPY
from . import frozen_tasks, tasks
from .graph import Chunks, Grid, Operand, bounded_rows, from_blocks, rechunked, result_meta

# Frozen weights never change, so a token drawn once names them without a hash at every call.
_TOKENS: "weakref.WeakKeyDictionary[Weights, str]" = weakref.WeakKeyDictionary()


def row_chunks(weights: Weights) -> Chunks:
    if weights.arrangement.backend is NUMPY:
        return weights.arrangement.shape[:1]
    return _row_chunks(list(weights.parts().values()))


def example(weights: Weights) -> Array:
    """An array that is, or has blocks, of the weights' own library."""
    is_numpy = weights.arrangement.backend is NUMPY
    return np.empty((0, 0), "float32") if is_numpy else weights.parts()["values"]


def as_blocks(weights: Weights) -> Array:
    """An (m, n) array whose blocks are `FrozenBlock`s, in `row_chunks`."""
    held = weights.arrangement
    meta = np.empty((0, 0), held.decoded_dtype)
    if held.backend is not NUMPY:
        task = functools.partial(frozen_tasks.arranged, frozen_tasks.Storage.of(held))
        parts, vectors = list(weights.parts().values()), list(weights.per_input.values())
        return _by_rows("frozen", task, parts, held.shape[1], meta, vectors=vectors)
    token = _TOKENS.setdefault(weights, uuid.uuid4().hex)
    chunks = [(length,) for length in held.shape]
    return from_blocks(f"frozen-{token}", [frozen_tasks.FrozenBlock(weights, token)], chunks, meta)


def encoded(call: EncodeCall, *sources: Array) -> Parts:
    held = call.weights
    task = functools.partial(frozen_tasks.encoded, frozen_tasks.Storage.of(held), call.convert)
    records = _by_rows("encode", task, sources, 1, np.empty((0, 0), object))
    if call.convert is None:
        # `freeze` refuses at once what the storage cannot hold.
        records.map_blocks(frozen_tasks.discarded, meta=np.empty((0, 0))).compute()
    return {
        name: records.map_blocks(
            operator.itemgetter(name),
            chunks=(records.chunks[0], (part.columns,)),
            meta=result_meta({"W": sources[0]}, 2, part.dtype),
        )
        for name, part in held.parts
    }


def decoded(call: DecodeCall, **parts: Array) -> Array:
    held: Arrangement = call.weights
    task = functools.partial(frozen_tasks.decoded, frozen_tasks.Storage.of(held))
    meta = result_meta({"W": parts["values"]}, 2, held.decoded_dtype)
    arrays = [parts[name] for name, _ in held.parts]
    return _by_rows("decode", task, arrays, held.shape[1], meta, row_bytes=4 * held.shape[1])


def rows(call: RowsCall, weights: Weights, indices: Array) -> Array:
    """Each block of the weights gives the rows that it has, and zeros for the others."""
    (m, n), chunks = call.weights.shape, row_chunks(weights)
    own = indices.chunks[0] if isinstance(indices, da.Array) else indices.shape
    grid = Grid({"index": bounded_rows(own, 4 * n), "m": chunks, "n": (n,)})
    starts = da.from_array(np.array([0, *itertools.accumulate(chunks[:-1])]), chunks=1)
    operands = [
        Operand(as_blocks(weights), ["m", "n"]),
        Operand(starts, ["m"]),
        grid.cut(Operand(indices, ["index"])),
    ]
    task = functools.partial(frozen_tasks.rows, m, call.dtype)
    terms = grid.map("rows", task, operands, np.empty(0, call.dtype))
    meta = result_meta({"indices": indices, "W": example(weights)}, 2, call.dtype)
    return grid.add_up(
        terms, ["index", "n"], meta, functools.partial(tasks.rounded_total, call.dtype)
    )


def _row_chunks(arrays: Sequence[Array], row_bytes: int = 0) -> Chunks:
    """The first array's, cut further where whole rows would outgrow Dask's chunk size."""
    held = sum(math.prod(array.shape[1:]) * array.itemsize for array in arrays)
    return bounded_rows(arrays[0].chunks[0], max(held, row_bytes))


def _by_rows(
    name: str,
    task: Callable[..., Any],
    arrays: Sequence[Array],
    columns: int,
    meta: Array,
    *,
    row_bytes: int = 0,
    vectors: Sequence[Array] = (),
) -> Array:
    """``task(*blocks, *vectors)``, for blocks of the same whole rows."""
    chunks = _row_chunks(arrays, row_bytes)
    operands = [Operand(rechunked(a, [chunks, a.shape[1:]]), ["m", "n"]) for a in arrays]
    operands += [Operand(rechunked(vector, [vector.shape]), ["n"]) for vector in vectors]
    return Grid({"m": chunks, "n": (columns,)}).map(name, task, operands, meta)
