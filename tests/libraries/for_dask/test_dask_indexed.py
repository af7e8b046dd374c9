"""`indexed_linear` stays lazy on Dask, beside NumPy operands and with unknown lengths."""

import dask
import dask.array as da
import indexed_reference as reference
import numpy as np
from reference import assert_close, random

from xplinear import Linear, indexed_linear, indexed_linear_vjp


def refuse(*arguments, **options):
    raise AssertionError("a graph was computed")


def test_any_one_operand_may_be_lazy(xp):
    given = reference.operands((6, 1), (6, 2))
    expected, dY = reference.indexed_linear(*given), random((6, 2, 11))
    for lazy in range(4):
        mixed = [xp.asarray(a) if i == lazy else a for i, a in enumerate(given)]
        with dask.config.set(scheduler=refuse):
            Y, pullback = indexed_linear_vjp(*mixed)
            gradients = pullback(dY)
        assert_close(xp, Y, expected, "float32", roundings=8)
        for found, wanted in zip(gradients, reference.gradients(*given[:3], dY), strict=True):
            assert_close(xp, found, wanted, "float32", roundings=8)


def test_unknown_lengths(xp):
    X, W, index, b = reference.operands((12,), (12,))
    kept = np.arange(12) % 5 > 0
    mask = da.from_array(kept, 4)
    lazy_X, lazy_index = da.from_array(X, (4, -1))[mask], da.from_array(index, 4)[mask]
    Y, pullback = indexed_linear_vjp(lazy_X, W, lazy_index, b)
    Z = reference.indexed_linear(X[kept], W, index[kept], b)
    expected = Z, *reference.gradients(X[kept], W, index[kept], Z)
    for found, wanted in zip((Y, *pullback(Y)), expected, strict=True):
        assert_close(xp, found, wanted, "float32", roundings=8)


def test_frozen_numpy_experts(xp):
    X, W, index, b = reference.operands((6, 1), (6, 2))
    layers = tuple(Linear(w, c).freeze() for w, c in zip(W, b, strict=True))
    Y, pullback = indexed_linear_vjp(xp.asarray(X), layers, xp.asarray(index))
    Z = reference.indexed_linear(X, W, index, b)
    assert_close(xp, Y, Z, "float32", roundings=8)
    dX = reference.gradients(X, W, index, Z)[0]
    assert_close(xp, pullback(Y)[0], dX, "float32", roundings=8)
    assert indexed_linear(xp.asarray(X), layers, index).chunks == ((3, 3), (2,), (11,))
