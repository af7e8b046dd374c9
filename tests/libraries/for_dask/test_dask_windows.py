"""Attention with a window on Dask: each block of queries reads only the keys that it sees."""

import dask
import dask.array as da
import numpy as np
import pytest
from reference import random

from xplinear import attention, attention_vjp


@pytest.mark.parametrize(
    ("L", "causal", "window", "bias_shape"),
    [
        (20, False, (2, 3), (20, 20)),
        (9, "lower_right", (4, 0), (20,)),
        (29, "lower_right", (1, None), (29, 1)),
        (29, "upper_left", (3, 0), (1, 4, 1, 1)),
        (20, False, (None, 2), (20,)),
    ],
)
def test_results_and_gradients_across_chunks(L, causal, window, bias_shape):
    shapes = (2, 4, L, 3), (1, 2, 20, 3), (2, 2, 20, 2), bias_shape, (4,), (2, 4, L, 2)
    arrays = [random(shape, seed=seed) for seed, shape in enumerate(shapes)]

    def results(Q, K, V, bias, sinks, dY):
        options = {"causal": causal, "window": window, "softcap": 2.0, "grouped": True}
        Y, pullback = attention_vjp(Q, K, V, bias=bias, sinks=sinks, **options)
        return Y, *pullback(dY)

    lazy = [da.from_array(array, chunks=(1, 4, 7, 7)[-array.ndim :]) for array in arrays]
    for found, expected in zip(dask.compute(*results(*lazy)), results(*arrays), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_block_of_queries_loads_only_its_keys():
    loaded = set()

    def load(block, block_id):
        loaded.add(block_id[0])
        return block

    Q = da.ones((100, 4), "float32", chunks=(10, 4))
    K = Q.map_blocks(load, meta=np.empty((0, 0), "float32"))
    options = {"causal": True, "window": (5, 0)}
    attention(Q, K, K, **options)[50:60].compute(scheduler="sync")
    assert loaded == {4, 5}
    dK = attention_vjp(Q, K, K, **options)[1](Q)[1]
    assert dK.chunks == K.chunks
    dK[50:60].compute(scheduler="sync")
    assert loaded == {4, 5, 6}
