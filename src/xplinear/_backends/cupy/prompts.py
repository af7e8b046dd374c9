"""Attention for many queries: cuBLAS's two products, around the kernels of `prompts.cu`."""

import math

import cupy

from ..._core import dtypes
from ..._core.blocks import blocks
from ..._core.calls import AttentionCall, AttentionOperands
from ..._core.library import Library
from ..._core.routes import Route
from ..._core.runs import AttentionRoute
from ..._core.typing import OwnArray as Array
from . import blas, kernels, scores

_MOST_KEYS = 4096
_MOST_SCORES = 1 << 23  # in a block: 32 MiB of float32
_MOST_QUERIES, _MOST_CAUSAL_QUERIES = 2048, 512  # short blocks let the window hide more
_MOST_MATRICES = 65535
_ALIGNMENT = 8  # of rows, in elements, for the tensor cores
# What a row's weights add up to. Small ones must stay normal in float16, whose values cannot
# overflow a float32 sum. The values of any other dtype could.
_SUM_IN_FLOAT16, _SUM = 2.0**15, 0.5
_REASON = "one block of scores exists at a time, between two of cuBLAS's products"
_FILES = ("scores", "prompts")


def route(library: Library, call: AttentionCall) -> AttentionRoute | str:
    def run(operands: AttentionOperands) -> Array:
        with library.computing(call.device):
            return _Pass(library, call, operands).result()

    def guard(operands: AttentionOperands) -> str | None:
        K, V = operands.K, operands.V
        whole = math.prod(call.leading[:-1]) * scores.shared_heads(K, V)
        if any(math.prod(array.shape[:-2]) not in (1, whole) for array in (K, V)):
            return "cuBLAS would need K and V repeated along the batch"
        return scores.guard(operands)

    declined = scores.why_not(call) if call.depth else "the queries are empty"
    return declined or Route("blocks", run, _REASON, guard)


class _Pass:
    """One run of one call. The heads that share a matrix of K are more rows of its Q."""

    def __init__(self, library: Library, call: AttentionCall, operands: AttentionOperands) -> None:
        self.library, self.call, self.operands = library, call, operands
        self.wide = dtypes.accumulator(call.dtype)
        is_uniform = all(library.dtype_name(array) == call.dtype for array in operands[:3])
        is_half = is_uniform and blas.multiplies(call.dtype, call.device)
        self.work = call.dtype if is_half else self.wide
        self.weigh = kernels.kernel("weigh", call.dtype, files=_FILES, WEIGHT=self.work)
        self.join = kernels.kernel("join_blocks", call.dtype, files=_FILES, WEIGHT=self.work)

        outers, inners, heads = scores.leading_axes(call.shape)
        shared = scores.shared_heads(operands.K, operands.V)
        self.matrices, self.group = outers * inners * shared, heads // shared
        self.heads = inners, shared, self.group
        Q = cupy.broadcast_to(operands.Q, (outers, inners, heads, call.queries, call.depth))
        Q = Q.reshape(outers, inners, shared, self.group, *Q.shape[-2:]).swapaxes(3, 4)
        self.Q = self._as_matrices(Q, call.queries * self.group)
        self.seen = seen = call.keys_seen_by(slice(0, call.queries))
        self.K, self.V = (
            self._as_matrices(array[..., seen, :], seen.stop - seen.start)
            for array in operands[1:3]
        )

    def result(self) -> Array:
        call = self.call
        Y = cupy.empty(call.shape, self.library.dtype(call.dtype))
        lower, upper = call.window
        is_limited = call.diagonal is not None or call.lower_diagonal is not None
        queries = min(call.queries, _MOST_CAUSAL_QUERIES if is_limited else _MOST_QUERIES)
        seen = min(call.keys, queries + upper - lower)
        # A row has its scores, and its sums for each block of keys.
        length = max(min(seen, _MOST_KEYS), -(-seen // _MOST_KEYS) * call.value_depth, 1)
        rows = max(_MOST_SCORES // (length * self.group), 1)
        queries = min(queries, rows)
        for (matrices,) in blocks((self.matrices,), min(rows // queries, _MOST_MATRICES)):
            for (part,) in blocks((call.queries,), queries):
                self._attend(Y, matrices, part)
        return Y

    def _attend(self, Y: Array, matrices: slice, queries: slice) -> None:
        call, depth = self.call, self.call.value_depth
        Q = self.Q[matrices, queries.start * self.group : queries.stop * self.group]
        seen, all_rows = call.keys_seen_by(queries), Q.shape[0] * Q.shape[1]
        places = *self.heads, matrices.start, queries.start, Q.shape[1], all_rows
        starts = range(seen.start, seen.stop, _MOST_KEYS)
        sums = cupy.empty((len(starts), *Q.shape[:2], depth), self.wide)
        weighed = cupy.empty((len(starts), all_rows, 3), self.wide)
        for split, start in enumerate(starts):
            keys = min(_MOST_KEYS, seen.stop - start)
            own = matrices, slice(start - self.seen.start, start - self.seen.start + keys)
            weights = self._weights(Q, self.K[own], start, weighed[split], places)
            blas.multiply(weights, self.V[own], sums[split])
        sinks = scores.of_sinks(self.library, self.operands.sinks)
        arguments = Y, sums, weighed, *sinks, *places, call.queries, depth, len(starts)
        kernels.run(self.join, all_rows * depth, *arguments)

    def _weights(
        self, Q: Array, K: Array, first_key: int, weighed: Array, places: tuple[int, ...]
    ) -> Array:
        call, (mask, bias), keys = self.call, self.operands[3:5], K.shape[1]
        shape = *Q.shape[:2], keys + -keys % _ALIGNMENT
        products = cupy.empty(shape, self.wide)
        weights = products if self.work == self.wide else cupy.empty(shape, Q.dtype)
        blas.multiply(Q, K.swapaxes(1, 2), products[..., :keys])
        terms = *scores.with_strides(mask, bias), scores.type_code(self.library, bias)
        numbers = (
            call.scale,
            call.softcap or 0.0,
            _SUM_IN_FLOAT16 if self.work == "float16" else _SUM,
        )
        arguments = *terms, *places, first_key, keys, shape[-1], *call.window, *numbers
        kernels.run(self.weigh, len(weighed) * kernels.WARP, weights, products, weighed, *arguments)
        return weights[..., :keys]

    def _as_matrices(self, array: Array, rows: int) -> Array:
        """A view, unless the strides are more than cuBLAS's one for the batch."""
        count = math.prod(array.shape[:-1]) // max(rows, 1)
        array = self.library.astype(array, self.work)
        array = array.reshape(count or 1, rows, array.shape[-1])
        return cupy.broadcast_to(blas.readable(array), (self.matrices, *array.shape[1:]))
