"""The graph of ``activation(X Wᵀ + b)``: one task for each pair of blocks of X and W."""

import functools
import math
from typing import Any

import dask.array as da
import numpy as np

from .._core import dtypes
from .._core.calls import LinearCall
from .._core.typing import OwnArray as Array
from .._core.weights import Weights
from . import tasks, weights
from .graph import (
    Chunks,
    Grid,
    Operand,
    automatic_chunks,
    bounded_rows,
    common_chunks,
    result_meta,
)
from .shapes import reshaped


def product(call: LinearCall, X: Array, W: Array | Weights, b: Any) -> Array:
    """With a `Weights` in W's place, the layout "in_out" asks for the gradient of X."""
    grid = choose_grid(call, X, W, b)
    rows = _row_labels(call)
    result = rows if len(call.w_shape) == 1 else [*rows, "m"]
    is_split = len(grid.chunks["n"]) > 1
    meta = result_block(call, X, W, b)

    x = grid.cut(Operand(X, [*rows, "n"]))
    w = Operand(W, _weight_labels(call))
    w = w._replace(value=weights.as_blocks(W)) if isinstance(W, Weights) else grid.cut(w)
    if call.b_shape is None:
        bias = Operand(b)
    else:
        call = call._replace(b_shape=call.flat_bias_shape)
        labels = result[len(result) - len(call.flat_bias_shape) :]
        bias = grid.cut(Operand(reshaped(b, call.flat_bias_shape), labels))
    call = call._replace(device=None)

    if is_split:
        wide = dtypes.accumulator(call.dtype)
        bare = call.without_epilogue()._replace(dtype=wide)
        task = functools.partial(tasks.product, bare)
        terms = grid.map("product", task, [x, w, Operand(None)], np.empty(0, wide))
        finish = functools.partial(tasks.finished_product, call)
        return grid.add_up(terms, result, meta, finish, bias)

    task = functools.partial(tasks.product, call)
    if len(grid.chunks.get("m", ())) != 1:
        cells = grid.map("linear", task, [x, w, bias], np.empty(0, call.dtype))
        return grid.add_up(cells, result, meta)
    # The cells are the result itself: loading, a stack of layers and what follows them then fuse
    # into one task a block.
    return Grid(grid.chunks, axes=result).map("linear", task, [x, w, bias], meta)


def result_block(call: LinearCall, X: Array, W: Array | Weights, b: Any) -> Array:
    """An empty one. Refuses operands whose blocks could not meet in a task."""
    blocks = {"X": X, "W": weights.example(W) if isinstance(W, Weights) else W, "b": b}
    return result_meta(blocks, len(call.shape), call.dtype)


def choose_grid(call: LinearCall, X: Array, W: Array | Weights, b: Any) -> Grid:
    """X's chunks along the rows and W's along the outputs "m". Both decide the features "n"."""
    rows = _row_labels(call)
    cuts: dict[str, list[Chunks]] = {label: [] for label in (*rows, "m", "n")}
    for array, labels in ((X, [*rows, "n"]), (W, _weight_labels(call))):
        if isinstance(array, da.Array):
            for label, lengths in zip(labels, array.chunks, strict=True):
                cuts[label].append(lengths)
    if isinstance(W, Weights):
        outputs, inputs = _weight_labels(call)
        cuts[outputs], cuts[inputs] = [weights.row_chunks(W)], [W.arrangement.shape[1:]]
        if rows and isinstance(X, da.Array) and len(X.chunks[-1]) > len(cuts["n"][0]):
            # X's blocks are joined along the features, and must not grow without bound.
            others = math.prod(max(lengths) for lengths in X.chunks[1:-1])
            row_bytes = max(cuts["n"][0]) * X.itemsize * (1 if math.isnan(others) else others)
            cuts[rows[0]] = [bounded_rows(X.chunks[0], row_bytes)]
    elif _joins_features(call, X, W, cuts):
        cuts["n"] = []
    chunks = {label: common_chunks(found) for label, found in cuts.items() if found}

    # What only NumPy operands span is cut just where a block would outgrow Dask's chunk size.
    chunks.setdefault("n", (call.n,))
    if "m" not in chunks:
        whole = len(call.w_shape) == 1
        shape = (call.m, max(chunks["n"]))
        chunks["m"] = (call.m,) if whole else automatic_chunks(shape, call.w_dtype, 1)[0]
    if not isinstance(X, da.Array):
        if call.bias == "residual" and isinstance(b, da.Array):
            for axis in range(2, b.ndim + 1):
                if b.shape[-axis] == call.shape[-axis]:
                    chunks.setdefault(rows[1 - axis], b.chunks[-axis])
        shape = (*call.x_shape[:-1], max(*chunks["n"], *chunks["m"]))
        for label, lengths in zip(rows, automatic_chunks(shape, call.dtype, 1), strict=False):
            chunks.setdefault(label, lengths)
    labels = [*rows, "n"] if len(call.w_shape) == 1 else [*rows, "m", "n"]
    return Grid({label: chunks[label] for label in labels})


def _joins_features(call: LinearCall, X: Array, W: Any, cuts: dict[str, list[Chunks]]) -> bool:
    """Whether to join X's blocks along the features, where partial sums would take more memory."""
    if not isinstance(X, da.Array) or any(len(lengths) > 1 for lengths in cuts["n"][1:]):
        return False
    outputs = max(cuts["m"][0]) if cuts["m"] else call.m
    return not math.isnan(X.shape[-1]) and call.n <= outputs


def _row_labels(call: LinearCall) -> list[str]:
    return [f"row{axis}" for axis in range(len(call.x_shape) - 1)]


def _weight_labels(call: LinearCall) -> list[str]:
    if len(call.w_shape) == 1:
        return ["n"]
    batch = _row_labels(call)[: call.batch_ndim]
    return [*batch, "m", "n"] if call.layout == "out_in" else [*batch, "n", "m"]
