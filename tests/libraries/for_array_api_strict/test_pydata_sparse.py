"""pydata `sparse`: a library that the package knows only through the standard."""

import numpy as np
import pytest
import reference
import sparse
from reference import random

from xplinear import explain, linear


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "sigmoid"])
def test_sparse_operands_give_a_sparse_result(activation):
    arrays = [np.maximum(random(shape, "float64"), 0) for shape in ((4, 6), (5, 6), 5)]
    arrays[1] *= -1
    operands = [sparse.asarray(array) for array in arrays]
    result = linear(*operands, activation=activation)
    assert isinstance(result, sparse.SparseArray)
    expected = reference.linear(*arrays, activation=activation)
    np.testing.assert_allclose(result.todense(), expected, rtol=0, atol=1e-14, strict=True)
    assert explain(*operands).route == "portable"


def test_a_dense_companion_is_refused():
    with pytest.raises(TypeError, match=r"sparse array and W is a numpy"):
        linear(sparse.asarray(np.eye(2)), np.eye(2))
