"""Freezing, thawing and loading convert a block at a time, and give what one block would."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear

storages = pytest.mark.parametrize("storage", [None, "float16", "bfloat16", "int8"])


def peak_beyond_result(function):
    tracemalloc.start()
    result = function()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return result, peak - kept


@pytest.mark.measures_memory
@pytest.mark.parametrize(("dtype", "layout"), [("float16", "out_in"), ("float64", "in_out")])
@storages
def test_each_needs_little_more_than_its_result(storage, dtype, layout):
    """A second copy of these weights would take 16 MiB at the least."""
    layer = Linear(np.broadcast_to(random(4096, dtype), (4096, 4096)), layout=layout)
    frozen, freezing = peak_beyond_result(lambda: layer.freeze(storage))
    _, thawing = peak_beyond_result(frozen.thaw)
    stored = pickle.dumps(frozen)
    _, loading = peak_beyond_result(lambda: pickle.loads(stored))
    assert max(freezing, thawing, loading) < 15 << 20


@storages
def test_many_blocks_give_the_values_of_one(xp, monkeypatch, storage):
    W, b = xp.asarray(random((150, 45))), xp.asarray(random(150))
    expected = xp.to_numpy(Linear(W, b).freeze(storage).thaw().weight)
    monkeypatch.setattr("xplinear._core.weights._BLOCK", 32 * 45)
    found = xp.to_numpy(Linear(W, b).freeze(storage).thaw().weight)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.only("numpy", "torch")
@storages
def test_a_large_loaded_layer_packs_at_its_first_call(xp, storage):
    X, frozen = random((2, 1500)), Linear(xp.asarray(random((1500, 1500)))).freeze(storage)
    twin = pickle.loads(pickle.dumps(frozen))
    W = xp.to_numpy(twin.thaw().weight)
    assert twin.explain(xp.asarray(X)).route == frozen.explain(xp.asarray(X)).route
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(twin, [xp.asarray(X)] * 4))
    for Y in results:
        np.testing.assert_array_equal(xp.to_numpy(Y), xp.to_numpy(frozen(xp.asarray(X))))
    assert_linear(xp, results[0], X, W)
    np.testing.assert_array_equal(xp.to_numpy(twin.thaw().weight), W)
