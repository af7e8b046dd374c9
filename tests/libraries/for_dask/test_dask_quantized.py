"""Quantized weights in Dask's graphs."""

import pickle

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from reference import assert_linear, random
from storages import gguf_bytes, layer_of

from xplinear import FrozenLinear, Linear


@pytest.mark.parametrize("features", [-1, 100])
@pytest.mark.parametrize("storage", ["int8_rotated", "int4", "affine4", "q4_k"])
def test_weights_travel_compact_and_once(xp, storage, features):
    layer, X = layer_of(np.asarray, storage, m=2048), random((4, 256))
    W, (Y, pullback) = layer.thaw().weight, layer.vjp(da.from_array(X, chunks=(2, features)))
    results = Y, pullback(Y)[0], layer.rows(da.arange(3, chunks=2))
    sent = [pickle.dumps(result) for result in results]
    assert max(map(len, sent)) < 1.2 * layer.nbytes
    Y, dX, rows = map(pickle.loads, sent)
    assert_linear(xp, dX, assert_linear(xp, Y, X, W), W.T)
    np.testing.assert_array_equal(xp.to_numpy(rows), W[:3])


def test_joining_the_features_of_x_cuts_its_rows(xp):
    layer, X = layer_of(np.asarray, "q8_0"), random((8, 256))
    with dask.config.set({"array.chunk-size": 3 * 256 * 4}):
        Y = layer(da.from_array(X, chunks=(8, 32)))
    assert Y.chunks[0] == (3, 3, 2)
    assert_linear(xp, Y, X, layer.thaw().weight)


def test_lazy_data_stays_lazy_and_no_task_returns_it_expanded(xp):
    def refuse(*arguments, **options):
        raise AssertionError("something was computed")

    data, X = gguf_bytes("Q4_K", 512, 512), random((2, 512))
    with dask.config.set(scheduler=refuse):
        layer = FrozenLinear.from_gguf(da.from_array(data, chunks=(200, 100)), "Q4_K")
        Y, pullback = layer.vjp(X)
        results = Y, pullback(Y)[0], layer.rows([511, 0]), layer.state_dict()["values"]
    sizes = []
    with dask.callbacks.Callback(
        posttask=lambda _, got, *rest: sizes.append(cloudpickle.dumps(got))
    ):
        Y, dX, rows, values = dask.compute(*results, scheduler="sync")
    assert max(map(len, sizes)) < 1.1 * data.nbytes
    W = FrozenLinear.from_gguf(data, "Q4_K").thaw().weight
    assert_linear(xp, da.from_array(Y), X, W)
    assert_linear(xp, da.from_array(dX), Y, W.T)
    np.testing.assert_array_equal(rows, W[[511, 0]])
    np.testing.assert_array_equal(values, data)


def test_indices_and_samples_of_unknown_length(xp):
    layer, indices = Linear(da.from_array(random((9, 40)), chunks=4)).freeze("int4"), da.arange(9)
    W, rows = layer.thaw().weight.compute(), layer.rows(indices[indices % 2 == 0])
    np.testing.assert_array_equal(xp.to_numpy(rows), W[::2])
    Y, pullback = layer.vjp(rows)
    assert_linear(xp, pullback(Y)[0], assert_linear(xp, Y, W[::2], W), W.T)
