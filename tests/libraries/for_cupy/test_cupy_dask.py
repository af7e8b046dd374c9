"""Dask arrays whose blocks are CuPy's."""

import dask.array as da
import pytest
from reference import assert_close, assert_linear, random

from xplinear import Linear


@pytest.mark.parametrize("n", [64, 75])
@pytest.mark.parametrize("storage", [None, "float16", "bfloat16", "int8"])
def test_a_frozen_layer_can_be_called(xp, storage, n):
    def lazy(values):
        return da.from_array(xp.asarray(values), chunks=(4, 40)[-values.ndim :], asarray=False)

    X, W, b = random((6, n)), random((7, n)), random(7)
    frozen = Linear(lazy(W), lazy(b)).freeze(storage)
    kept = Linear(W).freeze(storage).thaw().weight
    assert_linear(xp, frozen(lazy(X)).compute(scheduler="sync"), X, kept, b)
    assert_close(xp, frozen.thaw().weight.compute(scheduler="sync"), kept, "float32")
