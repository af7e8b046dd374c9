"""Graph building for Dask: cut operands on one grid, run a function a cell, and add up cells."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.utils import parse_bytes

from .._core.typing import OwnArray as Array
from . import tasks as worker

Chunks = tuple[Any, ...]  # the lengths of one axis's blocks; NaN where unknown

# Partial sums that one task adds. They are in memory together; Dask's own reductions take as many.
_FAN_IN = 4
# Starts the names of layers that are too dear to compute twice.
_PREFIX = "xplinear_"


class Operand(NamedTuple):
    """An array, None or a number, with a label for each axis."""

    value: Any
    labels: Sequence[str] = ()


class Grid:
    """The chunks of every labelled axis of one operation.

    `axes` are those of the array of cells, all by default. Any other label must be one block.
    """

    def __init__(self, chunks: Mapping[str, Chunks], axes: Sequence[str] | None = None) -> None:
        self.chunks = dict(chunks)
        self.axes = tuple(chunks if axes is None else axes)
        self.cells = math.prod(len(lengths) for lengths in chunks.values())

    def cut(self, operand: Operand) -> Operand:
        """`operand` as a Dask array on this grid. An axis that broadcasts stays one block."""
        array, labels = operand
        if not isinstance(array, (da.Array, np.ndarray)):
            return operand
        chunks = tuple(
            (1,) if length == 1 != sum(self.chunks[label]) else self.chunks[label]
            for label, length in zip(labels, array.shape, strict=True)
        )
        is_shared = 1 < math.prod(map(len, chunks)) < self.cells
        if is_shared and isinstance(array, np.ndarray) and array.nbytes <= _chunk_size():
            return Operand(_sliced_in_tasks(array, chunks), labels)
        return Operand(rechunked(array, chunks), labels)

    def map(
        self,
        name: str,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        meta: Array,
        *,
        is_cheap: bool = False,
    ) -> Array:
        """``function(*blocks)`` for each cell, as an array with the grid's `axes`.

        A label outside them goes by the name of the last, which must be one block too. So Dask
        sees no contraction, and fuses this with the steps that load and consume a block.
        """
        arguments: list[Any] = []
        for value, labels in operands:
            if isinstance(value, da.Array):
                index = tuple(label if label in self.axes else self.axes[-1] for label in labels)
                is_apart = self._must_not_fuse(value, labels)
                arguments += [_computed_once(value) if is_apart else value, index]
            else:
                arguments += [value, None]
        return da.blockwise(
            functools.partial(worker.share_cpus, self.cells, function),
            self.axes,
            *arguments,
            token=name if is_cheap else _PREFIX + name,
            adjust_chunks={label: self.chunks[label] for label in self.axes},
            align_arrays=False,
            meta=meta,
        )

    def add_up(
        self,
        cells: Array,
        labels: Sequence[str | None],
        meta: Array,
        finish: Callable[..., Any] | None = None,
        extra: Operand = Operand(None),  # noqa: B008 (immutable)
    ) -> Array:
        """``finish(terms, extra)`` over the axes of `cells` that are not among `labels`.

        `cells` came from `map`, and its blocks have the result's axes alone. A label of None is an
        axis of length 1. Without `finish`, there is one term and it is the result.
        """
        chunks = tuple((1,) if label is None else self.chunks[label] for label in labels)
        summed = [label for label in self.axes if label not in labels]
        token = tokenize(cells, labels, finish, *extra)
        name, partial_name = f"{_PREFIX}total-{token}", f"{_PREFIX}subtotal-{token}"
        tasks: dict[Any, Any] = {}
        for index in np.ndindex(*map(len, chunks)):
            cell: dict[Any, int] = dict(zip(labels, index, strict=True))
            terms = []
            for rest in np.ndindex(*(len(self.chunks[label]) for label in summed)):
                cell.update(zip(summed, rest, strict=True))
                terms.append((cells.name, *(cell[label] for label in self.axes)))
            while len(terms) > _FAN_IN:
                groups = [terms[start : start + _FAN_IN] for start in range(0, len(terms), _FAN_IN)]
                terms = []
                for group in groups:
                    terms.append(group[0] if len(group) == 1 else (partial_name, len(tasks)))
                    if len(group) > 1:
                        tasks[terms[-1]] = (worker.total, group)
            if finish is None:
                (tasks[(name, *index)],) = terms
            else:
                task = functools.partial(worker.share_cpus, self.cells, finish)
                tasks[(name, *index)] = (task, terms, _argument(extra, cell))
        inputs = [array for array in (cells, extra.value) if isinstance(array, da.Array)]
        return _array(name, tasks, chunks, meta, inputs)

    def _must_not_fuse(self, array: Array, labels: Sequence[str]) -> bool:
        """Dask repeats blockwise steps inside every task that reads their result.

        For a large W that is wanted: reading a block again bounds the memory. For a single block,
        or for another product, it is waste.
        """
        if array.npartitions == self.cells:
            return False
        layers = _fusible_layers(array)
        broadcasts = array.numblocks != tuple(len(self.chunks[label]) for label in labels)
        return any(
            array.npartitions == 1
            or name.startswith(_PREFIX)
            or (broadcasts and layer.new_axes)  # Dask would drop all but the axis's first block
            for name, layer in layers.items()
        )


def result_meta(operands: Mapping[str, Any], ndim: int, dtype: str) -> Array:
    """An empty block of the result. Refuses operands whose blocks could not meet in a task."""
    backend, device, _ = worker.gather_blocks(
        **{name: example_block(value) for name, value in operands.items()}
    )
    return backend.library.zeros((0,) * ndim, dtype, device)


def example_block(value: Any) -> Any:
    """An empty array of the type of a Dask array's blocks; any other value as it is."""
    return value._meta if isinstance(value, da.Array) else value


def chunks_along(label: str, length: int | None, operands: Iterable[Operand]) -> Chunks | None:
    """The `common_chunks` of the Dask arrays that span this axis; None if none does."""
    found = [
        chunks
        for array, labels in operands
        if isinstance(array, da.Array)
        for own, chunks in zip(labels, array.chunks, strict=True)
        if own == label and (sum(chunks) == length or math.isnan(sum(chunks)))
    ]
    return common_chunks(found) if found else None


def common_chunks(chunkings: Sequence[Chunks]) -> Chunks:
    """Chunks of one axis that cut wherever one of `chunkings` does, so that no block grows."""
    first = chunkings[0]
    if any(math.isnan(sum(chunks)) for chunks in chunkings):
        if any(len(chunks) != len(first) for chunks in chunkings):
            counts = " and ".join(str(len(chunks)) for chunks in chunkings)
            raise ValueError(
                f"An axis of unknown length has {counts} blocks in two arrays, so they cannot be "
                "matched. Call compute_chunk_sizes() on the operands first."
            )
        return first
    if all(chunks == first for chunks in chunkings) or sum(first) == 0:
        return first
    ends = sorted({0}.union(*map(itertools.accumulate, chunkings)))
    return tuple(stop - start for start, stop in itertools.pairwise(ends))


def rechunked(array: Array, chunks: Sequence[Chunks]) -> Array:
    """A Dask or NumPy array as a Dask array of `chunks`. Unknown lengths stay as they are."""
    if not isinstance(array, da.Array):
        return snapshot(array, chunks)
    wanted = tuple(
        common_chunks([own, new]) if math.isnan(sum(own)) else new
        for own, new in zip(array.chunks, chunks, strict=True)
    )
    if wanted == array.chunks:
        return array
    if array.size == 0:  # `rechunk` may leave an empty array as it is
        return da.zeros_like(array, shape=array.shape, chunks=wanted)
    return array.rechunk(wanted)


def snapshot(array: Array, chunks: Sequence[Chunks] | None = None) -> Array:
    """A Dask array over a copy of `array`, with each block under a key of its own.

    The name is a hash of the copy: equal weights enter a graph once however often they are used,
    and changed ones get other keys. The copy is in C order, because Dask hashes bytes as they lie
    in memory and would take a square W and its transpose for the same array.
    """
    if chunks is None:
        chunks = automatic_chunks(array.shape, array.dtype)
    pieces = da.core.slices_from_chunks(chunks)
    blocks = [array[(*piece, ...)].copy(order="C") for piece in pieces]
    name = f"operand-{tokenize(blocks, chunks)}"
    return from_blocks(name, blocks, chunks, da.utils.meta_from_array(array))


def automatic_chunks(shape: Sequence[int], dtype: Any, whole: int = 0) -> tuple[Chunks, ...]:
    """Blocks of at most Dask's `array.chunk-size`, with the last `whole` axes left uncut."""
    if 0 in shape:
        return tuple((length,) for length in shape)
    wanted = ("auto",) * (len(shape) - whole) + (-1,) * whole
    return tuple(da.core.normalize_chunks(wanted, tuple(shape), dtype=np.dtype(dtype)))


def bounded_rows(chunks: Chunks, row_bytes: int) -> Chunks:
    """`chunks`, cut further where rows of this size would outgrow Dask's `array.chunk-size`."""
    most = max(_chunk_size() // max(row_bytes, 1), 1)
    if math.isnan(sum(chunks)) or max(chunks) <= most:
        return chunks
    return tuple(min(most, length - at) for length in chunks for at in range(0, length, most))


def from_blocks(
    name: str,
    blocks: Sequence[Any],
    chunks: Sequence[Chunks],
    meta: Array,
    inputs: Sequence[Array] = (),
) -> Array:
    """A Dask array whose blocks, in C order, are these values, or tasks that read `inputs`."""
    keys = ((name, *index) for index in np.ndindex(*map(len, chunks)))
    return _array(name, dict(zip(keys, blocks, strict=True)), chunks, meta, inputs)


def block_keys(array: Array) -> list[Any]:
    return [(array.name, *index) for index in np.ndindex(*array.numblocks)]


def _array(
    name: str, tasks: Any, chunks: Sequence[Chunks], meta: Array, inputs: Sequence[Array]
) -> Array:
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=inputs)
    return da.Array(graph, name, tuple(chunks), meta=meta)


def _chunk_size() -> int:
    return int(parse_bytes(dask.config.get("array.chunk-size")))


def _sliced_in_tasks(array: Array, chunks: Sequence[Chunks]) -> Array:
    """Like `snapshot`, but under one key, from which each task takes a view of its block.

    A scheduler runs a task where its inputs are. With W's blocks on different workers, so would
    the terms of every sum be, and the faster worker's terms would pile up.
    """
    whole = array.copy(order="C")
    name = f"operand-{tokenize(whole, chunks, 'sliced')}"
    graph = da.core.graph_from_arraylike(whole, chunks, whole.shape, name, operator.getitem)
    return da.Array(graph, name, tuple(chunks), meta=da.utils.meta_from_array(whole))


def _argument(operand: Operand, cell: Mapping[str, int]) -> Any:
    array, labels = operand
    if not isinstance(array, da.Array):
        return array
    axes = zip(labels, array.numblocks, strict=True)
    return (array.name, *(0 if count == 1 else cell[label] for label, count in axes))


def _fusible_layers(array: Array) -> dict[str, Any]:
    """The blockwise layers that lead to `array` with no other kind between."""
    graph = array.__dask_graph__()
    found: dict[str, Any] = {}
    pending = list(array.__dask_layers__())
    while pending:
        name = pending.pop()
        if name not in found and isinstance(graph.layers[name], Blockwise):
            found[name] = graph.layers[name]
            pending += graph.dependencies[name]
    return found


def _computed_once(array: Array) -> Array:
    """`array` behind a layer of aliases, across which Dask fuses nothing that is shared."""
    name, meta = f"shared-{tokenize(array)}", example_block(array)
    return from_blocks(name, block_keys(array), array.chunks, meta, [array])
