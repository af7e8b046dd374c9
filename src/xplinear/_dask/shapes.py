"""Reshaping where Dask's own cannot: unknown lengths, empty arrays and empty blocks."""

import functools
import math
from typing import Any

import dask.array as da
from dask.base import tokenize

from .._core.typing import OwnArray as Array
from .._core.typing import Shape
from .._plan.inputs.shapes import unknown_length
from . import graph


def shape_of(array: Array) -> Shape:
    return tuple(None if math.isnan(length) else int(length) for length in array.shape)


def reshaped(array: Array, shape: Shape) -> Array:
    """A NumPy array stays one."""
    own = shape_of(array)
    if own == shape:
        return array
    if not isinstance(array, da.Array):
        return array.reshape(shape)
    if None in own:
        return _reshape_with_unknown_lengths(array, own, shape)
    if 0 in own:
        return da.zeros_like(array, shape=shape, chunks=-1)
    return array.rechunk([tuple(filter(None, lengths)) for lengths in array.chunks]).reshape(shape)


def _reshape_with_unknown_lengths(array: Array, own: Shape, shape: Shape) -> Array:
    """Reshape block by block, with each run of known axes that changes made one block first.

    An unknown axis may absorb the known axes that follow it.
    """
    runs, new_runs = _known_runs(own), _known_runs(shape)
    if len(runs) != len(new_runs) or math.prod(runs[0]) != math.prod(new_runs[0]):
        raise ValueError(unknown_length("X", own))
    old = iter(array.chunks)
    before: list[Any] = []
    after: list[Any] = []
    for position, (run, new_run) in enumerate(zip(runs, new_runs, strict=True)):
        if position > 0:
            before.append(next(old))
            after.append(before[-1])
        kept = [next(old) for _ in run]
        before += kept if run == new_run else [(length,) for length in run]
        after += kept if run == new_run else [(length,) for length in new_run]
    array = graph.rechunked(array, before)
    task = functools.partial(_reshape_block, runs, new_runs)
    tasks = [(task, key) for key in graph.block_keys(array)]
    meta = da.utils.meta_from_array(array, len(shape))
    return graph.from_blocks(f"reshape-{tokenize(array, shape)}", tasks, after, meta, [array])


def _known_runs(shape: Shape) -> list[list[int]]:
    """The lengths before, between and after the unknown ones."""
    runs: list[list[int]] = [[]]
    for length in shape:
        if length is None:
            runs.append([])
        else:
            runs[-1].append(length)
    return runs


def _reshape_block(runs: list[list[int]], new_runs: list[list[int]], block: Array) -> Array:
    old = iter(block.shape)
    shape: list[int] = []
    for position, (run, new_run) in enumerate(zip(runs, new_runs, strict=True)):
        if position > 0:
            absorbed = math.prod(run) // math.prod(new_run) if math.prod(new_run) else 1
            shape.append(next(old) * absorbed)
        kept = [next(old) for _ in run]
        shape += kept if run == new_run else new_run
    return block.reshape(shape)
