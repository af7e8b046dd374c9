"""Attention with a window: each block of queries is a call of its own, on the keys that it sees."""

import functools
import itertools
import operator
from collections.abc import Sequence

import dask.array as da

from .._core import dtypes
from .._core.calls import AttentionCall, AttentionOperands
from .._core.library import Library
from .._core.typing import OwnArray as Array
from .attention import AttentionGraph

# Which axis of an operand may run along the queries, and which along the keys.
_QUERY_AXES = {"Q": -2, "mask": -2, "bias": -2, "dY": -2}
_KEY_AXES = {"K": -2, "V": -2, "mask": -1, "bias": -1}

_Term = tuple[slice, Array]  # part of a gradient, and the keys that it is for


class WindowedGraph:
    """Like `AttentionGraph`, for a call with a `lower_diagonal` and some queries and keys."""

    def __init__(
        self, library: Library, call: AttentionCall, operands: AttentionOperands, dY: Array = None
    ) -> None:
        self.library, self.call, self.operands, self.dY = library, call, operands, dY
        chunks = AttentionGraph(library, call, operands, dY).grid.chunks["L"]
        ends = sorted({0, *itertools.accumulate(chunks)})
        self.spans = [(slice(*pair), self._keys(*pair)) for pair in itertools.pairwise(ends)]

    def attention(self) -> Array:
        parts = [self._graph(self.operands, *spans).attention() for spans in self.spans]
        return da.concatenate(parts, axis=-2)

    def gradients(self, wanted: tuple[str, ...]) -> dict[str, Array]:
        library, given = self.library, self.operands.named()
        names = {name: library.dtype_name(given[name]) for name in wanted}
        # Terms are added before they are rounded.
        wide = {n: library.astype(given[n], dtypes.accumulator(names[n])) for n in wanted}
        operands = self.operands._replace(**wide)
        found = [
            (keys, self._graph(operands, queries, keys).gradients(wanted))
            for queries, keys in self.spans
        ]
        totals = {n: self._joined(n, [(keys, terms[n]) for keys, terms in found]) for n in wanted}
        return {name: library.astype(totals[name], names[name]) for name in wanted}

    def _keys(self, first_query: int, end: int) -> slice:
        """At least one, so that no block is empty."""
        seen = self.call.keys_seen_by(slice(first_query, end))
        first = min(seen.start, self.call.keys - 1)
        return slice(first, max(seen.stop, first + 1))

    def _graph(self, operands: AttentionOperands, queries: slice, keys: slice) -> AttentionGraph:
        def cut(name: str, array: Array) -> Array:
            for axis, span in zip(self._axes(name, array), (queries, keys), strict=True):
                array = array if axis is None else _sliced(array, axis, span)
            return array

        call = self.call.shifted(queries.start - keys.start)._replace(
            queries=queries.stop - queries.start, keys=keys.stop - keys.start
        )
        parts = AttentionOperands(*itertools.starmap(cut, operands.named().items()))
        return AttentionGraph(self.library, call, parts, cut("dY", self.dY))

    def _axes(self, name: str, array: Array) -> list[int | None]:
        """Those along the queries and the keys; None for one that is absent or broadcasts."""
        shape = () if array is None else array.shape
        axes = (_QUERY_AXES.get(name), self.call.queries), (_KEY_AXES.get(name), self.call.keys)
        return [a if a and len(shape) >= -a and shape[a] == n else None for a, n in axes]

    def _joined(self, name: str, terms: list[_Term]) -> Array:
        operand = getattr(self.operands, name)
        query_axis, key_axis = self._axes(name, operand)

        def total(some: list[_Term]) -> Array:
            if key_axis is None:
                return _sum([term for _, term in some])
            return _laid_along(key_axis, self.call.keys, some)

        if query_axis is None:
            joined = total(terms)
        else:
            joined = da.concatenate([total([term]) for term in terms], axis=query_axis)
        if key_axis is not None and isinstance(operand, da.Array):
            return joined.rechunk({joined.ndim + key_axis: operand.chunks[key_axis]})
        return joined


def _laid_along(axis: int, length: int, terms: Sequence[_Term]) -> Array:
    """The sum of overlapping terms, each in its place on an axis of zeros."""
    ends = sorted({0, length}.union(*((span.start, span.stop) for span, _ in terms)))
    example, pieces = terms[0][1], []
    for start, stop in itertools.pairwise(ends):
        parts = [
            _sliced(term, axis, slice(start - span.start, stop - span.start))
            for span, term in terms
            if span.start <= start and stop <= span.stop
        ]
        if not parts:
            shape, chunks = list(example.shape), list(example.chunks)
            shape[axis], chunks[axis] = stop - start, "auto"
            parts = [da.zeros_like(example, shape=tuple(shape), chunks=tuple(chunks))]
        pieces.append(_sum(parts))
    return da.concatenate(pieces, axis=axis)


def _sum(terms: Sequence[Array]) -> Array:
    if len(terms) <= 2:
        return functools.reduce(operator.add, terms)
    return da.stack(terms).sum(axis=0)


def _sliced(array: Array, axis: int, span: slice) -> Array:
    return array[(..., span, *[slice(None)] * (-1 - axis))]
