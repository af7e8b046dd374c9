"""Results do not depend on how the operands are cut, nor on which of them are NumPy arrays."""

import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import reference
from reference import assert_close, assert_linear, random

from xplinear import (
    Linear,
    attention,
    attention_vjp,
    einlinear,
    einlinear_vjp,
    explain,
    linear,
    linear_vjp,
)


def cut(array, chunks):
    """None leaves a NumPy array."""
    return array if chunks is None else da.from_array(array, chunks=chunks)


def filtered(array, chunks):
    """The rows whose first value is positive, lazily and eagerly. The first block loses all."""
    array = array.copy()
    first = (slice(None), *[0] * (array.ndim - 1))
    array[first][: chunks[0]] = -1
    lazy = da.from_array(array, chunks=chunks)
    return lazy[lazy[first] > 0], array[array[first] > 0]


def assert_gradients(xp, found, expected):
    for gradient, wanted in zip(found, expected, strict=True):
        assert gradient.dtype == wanted.dtype
        assert_close(xp, gradient, wanted, wanted.dtype, roundings=16)


CUTS = {
    "rows": ((5, -1), None),
    "features": ((-1, 4), None),
    "many features": ((7, 1), None),
    "outputs": ((5, -1), (2, -1)),
    "misaligned": ((5, 7), (4, 5)),
    "empty blocks": (((0, 9, 0, 3), (10, 0, 13)), ((0, 6), (23, 0))),
    "numpy X": (None, (4, 9)),
}


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(("x_chunks", "w_chunks"), CUTS.values(), ids=CUTS)
def test_any_chunking_gives_the_same_result_and_keeps_the_rows(xp, x_chunks, w_chunks, layout):
    X, W, b = random((12, 23)), random((6, 23)), random(6)
    lazy_X, lazy_W = cut(X, x_chunks), cut(W, w_chunks)
    if layout == "in_out":
        W, lazy_W = W.T, lazy_W.T
    Y = linear(lazy_X, lazy_W, b, activation="gelu", layout=layout)
    assert_linear(xp, Y, X, W, b, activation="gelu", layout=layout)
    assert Y.chunks[0] == ((12,) if x_chunks is None else lazy_X.chunks[0])


@pytest.mark.parametrize("features", [-1, 4])
@pytest.mark.parametrize("b_chunks", [None, 2])
@pytest.mark.parametrize("b_shape", [(), (1,), (6,), (1, 6), (5, 6), (3, 1, 6), (3, 5, 6)], ids=str)
def test_every_bias_is_added_once(xp, b_shape, b_chunks, features):
    X, W, b = random((3, 5, 11)), random((6, 11)), random(b_shape)
    lazy_X = cut(X, (1, 3, features))
    Y = linear(lazy_X, cut(W, (4, -1)), cut(b, b_chunks), activation="silu")
    assert_linear(xp, Y, X, W, b, activation="silu")
    assert Y.chunks == (*lazy_X.chunks[:2], (4, 2))


def test_a_residual_that_broadcasts_along_an_axis_that_map_blocks_made(xp):
    X, W, b = random((4, 3, 6)), random((5, 6)), random((4, 5))
    residual = cut(b, (2, -1)).map_blocks(lambda block: block[:, None], new_axis=1)
    assert_linear(xp, linear(cut(X, (2, 1, -1)), W, residual), X, W, b[:, None])


def test_a_dask_bias_alone_makes_the_result_lazy_and_is_checked_every_time(xp):
    X, W, residual = random((6, 4)), random((5, 4)), random((6, 5))
    Y = linear(X, W, cut(residual, (2, -1)))
    assert_linear(xp, Y, X, W, residual)
    assert Y.chunks[0] == (2, 2, 2)
    with pytest.raises(ValueError, match="column"):
        linear(X, W, da.ones((5, 1)))


@pytest.mark.parametrize("features", [-1, 2])
@pytest.mark.parametrize("x_shape", [(11,), (7, 11)])
def test_a_vector_of_coefficients(xp, x_shape, features):
    X, w = random(x_shape), random(11)
    Y = linear(cut(X, (3, features)[-X.ndim :]), w, 0.5, activation="sigmoid")
    assert_linear(xp, Y, X, w, 0.5, activation="sigmoid")


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256)])
def test_partial_sums_of_half_precision_are_not_rounded(xp, dtype, large):
    # Each block's sum needs one bit more than the dtype has.
    X = np.array([[large, 1, -large, 0] * 5], dtype)
    assert_close(xp, linear(cut(X, 2), np.ones((1, 20), dtype)), [[5]], dtype, bound=0)


def test_partial_sums_may_pass_the_range_of_float16(xp):
    X = np.array([[6e4, 6e4, -6e4, -6e4, 3, 0]], "float16")
    assert_close(xp, linear(cut(X, 2), np.ones(6, "float16")), [3], "float16", bound=0)


@pytest.mark.parametrize(("dtype", "value"), [("bool", 1), ("int8", 127), ("int64", 2**28 + 1)])
def test_partial_sums_of_integers_are_exact(xp, dtype, value):
    X = np.full((2, 30), value, dtype)
    assert_close(xp, linear(cut(X, (1, 4)), X, 1), np.full((2, 2), 30 * value**2 + 1), "int64")


@pytest.mark.parametrize("features", [-1, 3])
@pytest.mark.parametrize("w_chunks", [None, (2, 4)])
def test_unknown_lengths(xp, w_chunks, features):
    (lazy_X, X), W, b = filtered(random((20, 3, 8)), (4, 2, features)), random((5, 8)), random(5)
    Y = linear(lazy_X, cut(W, w_chunks), b, activation="relu")
    assert Y.numblocks[:2] == lazy_X.numblocks[:2]
    assert_linear(xp, Y, X, W, b, activation="relu")
    record = explain(lazy_X, W, b)
    assert (record.shape, record.flops) == ((None, 3, 5), None)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        linear(lazy_X, W, random((3, 5)))


def test_einlinear_merges_and_splits_axes_beside_an_unknown_length(xp):
    (lazy_X, X), W = filtered(random((20, 3, 2, 4)), (4, 2, 1, 3)), random((5, 2, 2, 4))
    Y = einlinear("blij,hkij->bhlk", lazy_X, W)
    assert_close(xp, Y, np.einsum("blij,hkij->bhlk", X, W, dtype="float64"), "float32")


@pytest.mark.parametrize("w_chunks", [None, (3, 2, 4)])
def test_stacked_weights_and_their_gradients(xp, w_chunks):
    X, W, b, dY = random((4, 7, 9)), random((4, 5, 9)), random((4, 5)), random((4, 7, 5))
    spec = "bld,bmd->blm"
    Y, pullback = einlinear_vjp(spec, cut(X, (2, 3, 5)), cut(W, w_chunks), b, activation="tanh")
    expected, eager = einlinear_vjp(spec, X, W, b, activation="tanh")
    assert_gradients(xp, [Y, *pullback(cut(dY, 3))], [expected, *eager(dY)])


@pytest.mark.parametrize(("x_chunks", "w_chunks"), CUTS.values(), ids=CUTS)
def test_gradients(xp, x_chunks, w_chunks):
    X, W, b, dY = random((12, 23)), random((6, 23)), random(6), random((12, 6))
    _, pullback = linear_vjp(cut(X, x_chunks), cut(W, w_chunks), b, activation="gelu")
    expected = linear_vjp(X, W, b, activation="gelu")[1](dY)
    assert_gradients(xp, pullback(cut(dY, 4)), expected)


def test_gradients_over_an_unknown_number_of_rows(xp):
    (lazy_X, X), W, b = filtered(random((20, 3, 8)), (4, 2, 5)), random((5, 8)), random(5)
    Y, pullback = linear_vjp(lazy_X, W, b, activation="tanh")
    expected, eager = linear_vjp(X, W, b, activation="tanh")
    assert_gradients(xp, pullback(Y), eager(expected))


def test_unknown_lengths_that_are_cut_differently_are_refused():
    X = da.from_array(random((8, 3)), chunks=(4, -1))
    _, pullback = linear_vjp(X[da.arange(8, chunks=4) < 6], random((3, 3)), activation="relu")
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        pullback(X.rechunk((2, -1))[da.arange(8, chunks=2) < 6])
    dX, _, _ = pullback(X[da.arange(8, chunks=4) >= 2], wrt="X")
    with pytest.raises(ValueError, match="not cut alike"):
        dX.compute(scheduler="sync")


@pytest.mark.parametrize("storage", [None, "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("w_chunks", "features"), [(None, -1), (None, 20), ((4, 25), 20)])
def test_frozen_layers_compute_with_the_values_that_they_do_on_numpy(
    xp, storage, w_chunks, features
):
    (lazy_X, X), W, b = filtered(random((20, 70)), (4, features)), random((6, 70)), random(6)
    with dask.config.set(scheduler="sync"):
        layer = Linear(cut(W, w_chunks), b, activation="relu").freeze(storage)
    kept = Linear(W).freeze(storage).thaw().weight
    # A worker gets the graph through pickle.
    Y = pickle.loads(pickle.dumps(layer(lazy_X)))
    assert_linear(xp, Y, X, kept, b, activation="relu")


@pytest.mark.parametrize("causal", [False, "lower_right", "upper_left"])
@pytest.mark.parametrize("keys", [5, 9])
def test_attention_and_its_gradients_cut_along_every_axis(xp, causal, keys):
    Q, K, V = random((2, 4, 7, 3)), random((1, 2, keys, 3)), random((2, 2, keys, 5))
    bias, mask, dY = random((1, 4, 7, keys)), random(keys) > -1, random((2, 4, 7, 5))
    options = {"mask": mask, "causal": causal, "grouped": True}
    Y, pullback = attention_vjp(cut(Q, (1, 2, 3, 2)), cut(K, 2), V, bias=cut(bias, 3), **options)
    expected, eager = attention_vjp(Q, K, V, bias=bias, **options)
    assert_gradients(xp, [Y, *pullback(dY)], [expected, *eager(dY)])


def test_attention_keeps_the_chunks_of_the_queries():
    Q = da.ones((4, 6, 10, 8), chunks=(2, 3, 5, 4))
    assert attention(Q, Q, Q, causal=True).chunks == (*Q.chunks[:3], (8,))


def test_masked_blocks_are_refused_when_the_graph_is_built():
    X = da.ma.masked_less(da.ones((4, 3), chunks=2), 0)
    with pytest.raises(TypeError, match="filled"):
        linear(X, random((2, 3)))


def test_computing_leaves_the_blocks_of_persisted_operands_alone(xp):
    X, W, b = random((4, 9)), random((3, 9)), random((4, 3))
    operands = dask.persist(cut(X, 2), cut(W, 2), cut(b, 2), scheduler="sync")
    Y = linear(*operands, activation="relu")
    for _ in range(2):
        assert_close(xp, Y, reference.linear(X, W, b, activation="relu"), "float32")
