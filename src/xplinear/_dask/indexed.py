"""The graphs of `indexed_linear`: a task has some rows, and some outputs of every expert."""

import functools
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from .._core import dtypes
from .._core.indexed import ExpertGradientCall, IndexedCall
from .._core.typing import OwnArray as Array
from . import indexed_tasks, tasks, weights
from .graph import (
    Chunks,
    Grid,
    Operand,
    automatic_chunks,
    bounded_rows,
    chunks_along,
    result_meta,
)


def product(call: IndexedCall, X: Array, W: Any, index: Array, b: Any) -> Array:
    plain, rows = call.product, _row_labels(call)
    operands = _row_operands(call, X, index)
    if call.frozen is None:
        matrix = _matrix_labels(call)
        own = W.chunks[1 + matrix.index("m")] if isinstance(W, da.Array) else (plain.m,)
        grid = _grid(call, operands, own)
        held = [grid.cut(Operand(W, ["e", *matrix])), grid.cut(Operand(b, ["e", "m"]))]
        blocks = {"X": X, "W": W, "b": b, "index": index}
    else:
        grid = _grid(call, operands, None)
        held = [Operand(weights.as_blocks(each), _matrix_labels(call)) for each in W]
        held += [grid.cut(Operand(bias, ["m"])) for bias in b]
        blocks = {"X": X, "W": weights.example(W[0]), "index": index}
    meta = result_meta(blocks, len(plain.shape), plain.dtype)
    task = functools.partial(indexed_tasks.product, _for_tasks(call), call.frozen is not None)
    cells = grid.map("indexed", task, [*map(grid.cut, operands), *held], np.empty(0, plain.dtype))
    return grid.add_up(cells, [*rows, "m"], meta)


def gradients(call: ExpertGradientCall, X: Array, dZ: Array, index: Array) -> tuple[Array, Array]:
    return (
        call.dw_dtype and _sums(call._replace(db_dtype=None), X, dZ, index),
        call.db_dtype and _sums(call._replace(dw_dtype=None), X, dZ, index),
    )


def _sums(call: ExpertGradientCall, X: Array, dZ: Array, index: Array) -> Array:
    """The one gradient that `call` wants."""
    forward, dtype = call.forward, str(call.dw_dtype or call.db_dtype)
    operands = [*_row_operands(forward, X, index), Operand(dZ, [*_row_labels(forward), "m"])]
    grid = _grid(forward, operands, dZ.chunks[-1] if isinstance(dZ, da.Array) else dZ.shape[-1:])
    wide = dtypes.accumulator(forward.product.dtype)
    call = ExpertGradientCall(
        _for_tasks(forward), call.dz_dtype, call.dw_dtype and wide, call.db_dtype and wide
    )
    task = functools.partial(indexed_tasks.sums, call)
    terms = grid.map("expert_sums", task, list(map(grid.cut, operands)), np.empty(0, wide))
    labels = ["e", *_matrix_labels(forward)] if call.dw_dtype else ["e", "m"]
    meta = result_meta({"X": X, "dY": dZ, "index": index}, len(labels), dtype)
    return grid.add_up(terms, labels, meta, functools.partial(tasks.rounded_total, dtype))


def _grid(call: IndexedCall, operands: Sequence[Operand], outputs: Chunks | None) -> Grid:
    """The operands' chunks along the rows. `outputs` are cut until a block of W is small enough."""
    plain, rows = call.product, _row_labels(call)
    known = [1 if length is None else length for length in call.leading]
    automatic = automatic_chunks((*known, max(plain.n, plain.m)), plain.dtype, 1)
    chunks = {
        label: chunks_along(label, length, operands) or fallback
        for label, length, fallback in zip(rows, call.leading, automatic, strict=False)
    }
    output_bytes = call.experts * plain.n * np.dtype(plain.w_dtype).itemsize
    chunks["m"] = (plain.m,) if outputs is None else bounded_rows(outputs, output_bytes)
    return Grid({**chunks, "e": (call.experts,), "n": (plain.n,)}, axes=[*chunks, "n"])


def _row_labels(call: IndexedCall) -> list[str]:
    return [f"row{axis}" for axis in range(len(call.leading))]


def _matrix_labels(call: IndexedCall) -> list[str]:
    return ["m", "n"] if call.product.layout == "out_in" else ["n", "m"]


def _row_operands(call: IndexedCall, X: Array, index: Array) -> list[Operand]:
    rows = _row_labels(call)
    return [
        Operand(X, [*rows, "n"][len(rows) + 1 - X.ndim :]),
        Operand(index, rows[len(rows) - index.ndim :]),
    ]


def _for_tasks(call: IndexedCall) -> IndexedCall:
    """Without what belongs to this process."""
    return IndexedCall(call.product._replace(device=None), call.experts)
