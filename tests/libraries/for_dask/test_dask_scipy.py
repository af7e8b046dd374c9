"""Blocks of another library than NumPy take that library's route."""

import dask.array as da
import numpy as np
import pytest
from reference import assert_linear, random
from scipy import sparse

from xplinear import Linear, linear


@pytest.mark.parametrize("features", [-1, 4])
@pytest.mark.parametrize("outputs", [3, 20])
def test_sparse_blocks_give_dense_ones(xp, outputs, features):
    X, W, b = np.maximum(random((9, 10)), 0), random((outputs, 10)), random(outputs)
    blocks = da.from_array(X, chunks=(4, features)).map_blocks(sparse.csr_matrix)
    for Y in (
        linear(blocks, W, b, activation="tanh"),
        Linear(W, b, activation="tanh").freeze()(blocks),
    ):
        assert type(Y._meta) is type(Y.blocks[0, 0].compute(scheduler="sync")) is np.ndarray
        assert_linear(xp, Y, X, W, b, activation="tanh")
