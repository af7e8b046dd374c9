"""`rows` and `vjp` of frozen layers, and calls that decode a run of rows at a time."""

import tracemalloc

import numpy as np
import pytest
from layer_reference import CHAINED_ROUNDINGS, EAGER_WITH_HALVES
from reference import assert_close, assert_linear, random, widen
from storages import EVERY, TYPICAL, layer_of, storages, weights_of

from xplinear import Linear, _dispatch, linear_vjp
from xplinear._plan.cache import PLANS

X, b, dY = random((2, 3, 256)), random(19), random((2, 3, 19))


@pytest.fixture
def short_runs(xp, monkeypatch):
    """The 19 rows of a layer make runs of 8, 8 and 3."""
    for array in (xp.asarray(b), b):
        library = _dispatch.backend_of(array).library
        if library.name != "dask":
            monkeypatch.setattr(type(library), "expanded_at_once", lambda *_: 8 * 256)
    PLANS.clear()
    yield
    PLANS.clear()


@storages(EVERY)
def test_rows_are_those_of_the_thawed_weights(xp, storage):
    layer, indices = layer_of(xp.asarray, storage), np.int32([[18, 0, 7], [7, 7, 16]])
    found = xp.to_numpy(layer.rows(xp.asarray(indices)))
    np.testing.assert_array_equal(found, weights_of(xp, layer)[indices], strict=True)


def test_rows_take_any_integers(xp):
    layer = layer_of(xp.asarray, "q8_0", m=300, n=32)
    W = weights_of(xp, layer)
    for indices in (3, [], [[299], [0]], range(4), np.int64(5)):
        expected = W[np.array(indices, "int64")]
        np.testing.assert_array_equal(xp.to_numpy(layer.rows(indices)), expected, strict=True)
    for indices in (np.uint8([255, 1]), np.int16(7), np.zeros((2, 0), "int32")):
        np.testing.assert_array_equal(xp.to_numpy(layer.rows(xp.asarray(indices))), W[indices])


@EAGER_WITH_HALVES
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int16", "complex64"])
def test_rows_are_new_arrays_of_the_thawed_dtype(xp, dtype):
    for storage in [None] + ["float16", "int8"] * (dtype not in ("int16", "complex64")):
        layer = Linear(xp.asarray(random((5, 40), dtype))).freeze(storage)
        W = weights_of(xp, layer)
        layer.rows([1, 2])[...] = 0
        np.testing.assert_array_equal(xp.to_numpy(layer.rows([1, 2])), W[1:3], strict=True)


@pytest.mark.parametrize("index", [19, -1, 2**31 - 1])
def test_an_index_out_of_range(xp, index):
    layer = layer_of(xp.asarray, "q4_0")
    for indices in ([0, index], xp.asarray([0, index], "int32")):
        with pytest.raises(IndexError, match=f"holds {index}, .*19 rows"):
            xp.to_numpy(layer.rows(indices))


def test_indices_must_be_integers(xp):
    layer = layer_of(xp.asarray, "q4_0")
    for indices in ([1.0], xp.asarray([1.0], "float32"), xp.asarray([True]), None, "1"):
        with pytest.raises(TypeError, match="indices"):
            layer.rows(indices)


def assert_pullback(xp, layer, activation):
    Y, pullback = layer.vjp(xp.asarray(X))
    W = weights_of(xp, layer)
    assert_linear(xp, Y, X, W, b, activation=activation)
    expected = linear_vjp(widen(X), W, widen(b), activation=activation)[1](widen(dY))
    dX, dW, db = pullback(xp.asarray(dY))
    assert dW is None
    # The slope of the activation passes on the rounding of sums of 256 terms.
    roundings = 4 if activation is None else 4 * CHAINED_ROUNDINGS
    assert_close(xp, dX, expected[0], "float32", roundings=roundings)
    assert_close(xp, db, expected[2], "float32", roundings=roundings)
    return pullback


@storages(EVERY)
def test_vjp(xp, storage):
    assert_pullback(xp, layer_of(xp.asarray, storage, b=b), None)


def test_vjp_through_an_activation_and_only_what_is_wanted(xp):
    pullback = assert_pullback(xp, layer_of(xp.asarray, "q5_0", b=b, activation="silu"), "silu")
    assert pullback(xp.asarray(dY), wrt=["W"]) == (None, None, None)
    assert [part is None for part in pullback(xp.asarray(dY), wrt=["X"])] == [False, True, True]
    with pytest.raises(ValueError, match="Y's shape"):
        pullback(xp.asarray(X))


@EAGER_WITH_HALVES
@pytest.mark.parametrize("leading", [(), (0,), (11,)], ids=str)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int8"])
def test_dx_has_the_shape_and_dtype_of_x(xp, dtype, leading):
    layer = layer_of(xp.asarray, "int4", n=45)
    Y, pullback = layer.vjp(xp.asarray(random((*leading, 45), dtype)))
    dX, _, db = pullback(Y)
    assert db is None
    if dtype == "int8":
        assert dX is None
    else:
        assert_linear(xp, dX, xp.to_numpy(Y), weights_of(xp, layer).T, dtype=dtype)


def test_vjp_refuses_complex_operands(xp):
    with pytest.raises(TypeError, match="complex"):
        layer_of(xp.asarray, "q4_0").vjp(xp.asarray(random(256, "complex64")))


@storages(TYPICAL)
@pytest.mark.usefixtures("short_runs")
def test_runs_of_rows_give_the_same_results(xp, storage):
    layer = layer_of(xp.asarray, storage, b=b, activation="silu")
    assert_pullback(xp, layer, "silu")
    W = weights_of(xp, layer)
    np.testing.assert_array_equal(xp.to_numpy(layer.rows([18, 3, 8])), W[[18, 3, 8]])
    # No kernel takes a complex X.
    rows, layer = random((11, 256), "complex64"), layer_of(xp.asarray, storage, b=b)
    assert_linear(xp, layer(xp.asarray(rows)), rows, W, b)
    assert ("8 rows at a time" in str(layer.explain(xp.asarray(rows)))) == (xp.name != "dask")


@pytest.mark.only("jax", "dask")
@pytest.mark.parametrize("storage", ["bfloat16", "affine4"])
@pytest.mark.usefixtures("short_runs")
def test_numpy_weights_serve_other_libraries_arrays(xp, storage):
    layer = layer_of(np.asarray, storage, b=b)
    W, (Y, pullback) = layer.thaw().weight, layer.vjp(xp.asarray(X))
    assert_linear(xp, Y, X, W, b)
    assert_linear(xp, pullback(xp.asarray(dY))[0], dY, W.T)
    assert_close(xp, layer.rows(xp.asarray([18, 3, 8])), W[[18, 3, 8]], "float32", roundings=1)


@pytest.mark.only("numpy")
@pytest.mark.measures_memory
def test_no_call_expands_all_of_large_weights(xp):
    layer = layer_of(xp.asarray, "q8_0", m=4096, n=4096)
    rows, turned = (xp.asarray(random((2, 4096), dtype)) for dtype in ("float32", "complex64"))
    tracemalloc.start()
    Y, pullback = layer.vjp(rows)
    results = layer(turned), pullback(Y), layer.rows([5, 4000])
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 2**20
    assert peak < 4096 * 4096 * 4 / 4
    assert results[0].shape == results[1][0].shape == results[2].shape == (2, 4096)
