"""Attention and its gradients in blocks, for libraries whose arrays can be updated in place.

Only one block of scores exists at a time, and blocks outside the window are never computed.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .._core import dtypes
from .._core.blocks import blocks
from .._core.calls import AttentionCall, AttentionGradientCall, AttentionOperands
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import AttentionGradientRoute, AttentionRoute
from .._core.typing import Namespace
from .._core.typing import OwnArray as Array
from .._standard.attention import without_masked_junk
from .._standard.routes import as_scores

_Index = tuple[slice, ...]
_ALL = slice(None)
_KEYWORDS = ("mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap")
_REASON = "one block of scores exists at a time"


class Blockwise(NamedTuple):
    """The candidates of one library."""

    module: Namespace  # with NumPy's functions, `out=` and `copyto` among them
    side: int  # the length of a square block of scores

    def attention(self, library: Library, call: AttentionCall) -> AttentionRoute | str:
        def run(operands: AttentionOperands) -> Array:
            with library.computing(call.device):
                return _Pass(self, library, call, operands).attention()

        return call.beyond(_KEYWORDS) or Route("blocks", run, _REASON)

    def gradients(
        self, library: Library, call: AttentionGradientCall
    ) -> AttentionGradientRoute | str:
        def run(operands: AttentionOperands, dY: Array, saved: Array = None) -> dict[str, Array]:
            with library.computing(call.forward.device):
                return _Pass(self, library, call.forward, operands).gradients(dY, call.wanted)

        return call.forward.beyond(_KEYWORDS) or Route("blocks", run, _REASON)


class _Softmax(NamedTuple):
    """Some queries' attention to some of the keys."""

    Y: Array  # already divided by the total, so it is no larger than the values
    peak: Array  # the largest score; -inf with nothing to attend
    total: Array  # of exp(score - peak)
    weights: Array = None  # kept where the keys are one block


class _Pass:
    """One run of one call."""

    def __init__(
        self, means: Blockwise, library: Library, call: AttentionCall, operands: AttentionOperands
    ) -> None:
        self.xp, self.side = means
        self.library, self.call, self.operands = library, call, operands
        self.shape = call.split_heads(call.shape)
        self.wide = dtypes.accumulator(call.dtype)
        aligned = operands.map(self._aligned)
        self.Q, self.K, self.V = aligned.Q, aligned.K, aligned.V
        self.mask, self.bias = aligned.mask, aligned.bias
        self.sinks = None if aligned.sinks is None else as_scores(library, aligned.sinks, self.wide)

    def attention(self) -> Array:
        Y: Array = self.library.zeros(self.call.shape, self.call.dtype, self.call.device)
        split = Y.reshape(self.shape)
        for rows in self._query_blocks():
            if keys := self._key_blocks(rows):
                split[rows] = self._with_sinks(
                    rows, self._attend(rows, keys, self._queries(rows))
                ).Y
        return Y

    def gradients(self, dY: Array, wanted: tuple[str, ...]) -> dict[str, Array]:
        library, operands = self.library, self.operands.named()
        sums = {
            name: library.zeros(operands[name].shape, self.wide, self.call.device)
            for name in wanted
        }
        dY, aligned = self._aligned(dY), {name: self._aligned(sums[name]) for name in sums}
        for rows in self._query_blocks():
            if keys := self._key_blocks(rows):
                self._pull_back(rows, keys, self._block(dY, rows), aligned)
        return {
            name: library.astype(total, library.dtype_name(operands[name]))
            for name, total in sums.items()
        }

    def _attend(self, rows: _Index, key_blocks: list[slice], Q: Array) -> _Softmax:
        """Halves are joined, not blocks in turn, so the error does not grow with the keys."""
        xp, half = self.xp, len(key_blocks) // 2
        if half:
            first = self._attend(rows, key_blocks[:half], Q)._replace(weights=None)
            return self._joined(first, self._attend(rows, key_blocks[half:], Q))
        (keys,) = key_blocks
        weights, _ = self._scores(rows, keys, Q)
        peak = xp.amax(weights, axis=-1, keepdims=True)
        weights -= self._shift(peak)
        xp.exp(weights, out=weights)
        total = weights.sum(axis=-1, keepdims=True)
        weights /= self._divisor(total)
        Y = xp.matmul(weights, self._block(self.V, (*rows[:-1], keys)))
        return _Softmax(Y, peak, total, weights)

    def _with_sinks(self, rows: _Index, softmax: _Softmax) -> _Softmax:
        if self.sinks is None:
            return softmax
        return self._joined(softmax, _Softmax(Y=0, peak=_part(self.sinks, rows), total=1))

    def _joined(self, first: _Softmax, second: _Softmax) -> _Softmax:
        peak = self.xp.maximum(first.peak, second.peak)
        shift = self._shift(peak)
        a, b = (part.total * self.xp.exp(part.peak - shift) for part in (first, second))
        total = a + b
        divisor = self._divisor(total)
        return _Softmax(first.Y * (a / divisor) + second.Y * (b / divisor), peak, total)

    def _shift(self, peak: Array) -> Array:
        return self.xp.where(peak == -math.inf, self.xp.zeros_like(peak), peak)

    def _divisor(self, total: Array) -> Array:
        return total + (total == 0)  # 1 where there is nothing to attend

    def _pull_back(
        self, rows: _Index, key_blocks: list[slice], dY: Array, sums: dict[str, Array]
    ) -> None:
        dQ, dK, dV, dbias = (sums.get(name) for name in ("Q", "K", "V", "bias"))
        xp, matmul, transposed = self.xp, self.xp.matmul, self.library.transposed
        Q = self._queries(rows)
        # The forward pass is repeated because its result belongs to the caller, who may change it.
        Y, peak, total, kept = self._with_sinks(rows, self._attend(rows, key_blocks, Q))
        shift, divisor = self._shift(peak), self._divisor(total)
        finite_Q = without_masked_junk(xp, Q)
        expected = (dY * Y).sum(axis=-1, keepdims=True)
        if "sinks" in sums:
            share = xp.exp(_part(self.sinks, rows) - shift) / divisor
            self._add(sums["sinks"], rows, -share * expected)
        for keys in key_blocks:
            columns, P, tanh = (*rows[:-1], keys), kept, None
            if P is None or self.call.softcap is not None:
                P, tanh = self._scores(rows, keys, Q)
                P -= shift
                xp.exp(P, out=P)
                P /= divisor
            if dV is not None:
                self._add(dV, columns, matmul(transposed(P), dY))
            if dQ is None and dK is None and dbias is None:
                continue
            dS = matmul(dY, transposed(self._block(self.V, columns)))
            dS -= expected
            dS *= P
            if dbias is not None:
                self._add(dbias, (*rows, keys), dS)
            if tanh is not None:
                dS *= without_masked_junk(xp, 1 - tanh * tanh)
            if dQ is not None:
                K = without_masked_junk(xp, self._block(self.K, columns))
                self._add(dQ, rows, matmul(dS, K) * self.call.scale)
            if dK is not None:
                self._add(dK, columns, matmul(transposed(dS), finite_Q))

    def _scores(self, rows: _Index, keys: slice, Q: Array) -> tuple[Array, Array]:
        """With the tanh that capped them, or None."""
        xp, library, cap, queries = self.xp, self.library, self.call.softcap, rows[-1]
        scores = xp.matmul(Q, library.transposed(self._block(self.K, (*rows[:-1], keys))))
        tanh = None
        if cap is not None:
            scores /= cap
            tanh = xp.tanh(scores, out=scores)
            scores = tanh * cap
        if self.bias is not None:
            scores += as_scores(library, _part(self.bias, (*rows, keys)), self.wide)
        if self.mask is not None:
            xp.copyto(scores, -math.inf, where=~_part(self.mask, (*rows, keys)))
        lower, upper = self.call.window
        hides_later = keys.stop - 1 > queries.start + upper
        hides_earlier = keys.start < queries.stop - 1 + lower
        if hides_later or hides_earlier:
            query, key = xp.arange(queries.start, queries.stop), xp.arange(keys.start, keys.stop)
            if hides_later:
                xp.copyto(scores, -math.inf, where=key > query[:, None] + upper)
            if hides_earlier:
                xp.copyto(scores, -math.inf, where=key < query[:, None] + lower)
        return scores, tanh

    def _query_blocks(self) -> Iterator[_Index]:
        call = self.call
        lower, upper = call.window
        # Short blocks of queries let the window hide more; heads fill the block instead.
        most = self.side // (1 if call.diagonal is None else 2)
        if call.lower_diagonal is not None:
            most = min(max(upper - lower, self.side // 8), self.side // 2)
        queries = max(min(call.queries, most), 1)
        seen = min(call.keys, queries + upper - lower, self.side)
        width = max(seen, call.depth, call.value_depth, 1)
        heads = self.side**2 // (max(queries, call.depth, call.value_depth) * width)
        for leading in blocks(self.shape[:-2], heads):
            for rows in blocks((call.queries,), queries):
                yield (*leading, *rows)

    def _key_blocks(self, rows: _Index) -> list[slice]:
        seen = self.call.keys_seen_by(rows[-1])
        parts = blocks((seen.stop - seen.start,), self.side)
        return [slice(seen.start + keys.start, seen.start + keys.stop) for (keys,) in parts]

    def _queries(self, rows: _Index) -> Array:
        """Scaled, and broadcast so that the scores have every leading axis."""
        shape = (*(part.stop - part.start for part in rows), self.call.depth)
        return self.xp.broadcast_to(self._block(self.Q, rows) * self.call.scale, shape)

    def _aligned(self, array: Array) -> Array:
        """A view with the result's rank, in which grouped heads broadcast."""
        shape = self.call.split_heads(array.shape)
        return array.reshape((1,) * (len(self.shape) - len(shape)) + shape)

    def _block(self, array: Array, index: _Index) -> Array:
        return self.library.astype(_part(array, index), self.wide)

    def _add(self, total: Array, index: _Index, term: Array) -> None:
        part = _part(total, index)
        part += term if term.shape == part.shape else self.library.sum_to(term, part.shape)


def _part(array: Array, index: _Index) -> Array:
    """``array[index]``, leaving whole the axes that broadcast."""
    return array[tuple(_ALL if n == 1 else s for n, s in zip(array.shape, index, strict=False))]
