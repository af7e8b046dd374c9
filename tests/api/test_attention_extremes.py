"""`attention` at the edges of the floating range, and over very many keys."""

import numpy as np
import pytest
from layer_reference import CHAINED_ROUNDINGS, EAGER
from layer_reference import attention as reference
from reference import assert_close, random

from xplinear import attention, attention_vjp

pytestmark = pytest.mark.numerical
not_compiled = pytest.mark.only(*EAGER)


@pytest.mark.parametrize("keys", [4096, pytest.param(5 * 512 + 7, marks=not_compiled)])
def test_large_values_do_not_overflow(xp, keys):
    Q, K = np.zeros((2, 2), "float32"), np.zeros((keys, 2), "float32")
    Y, pullback = attention_vjp(*map(xp.asarray, (Q, K, K + np.float32(1e36))))
    np.testing.assert_allclose(xp.to_numpy(Y), 1e36, rtol=1e-5)
    dQ, _, dV = map(xp.to_numpy, pullback(xp.asarray(Q + 1))[:3])
    assert not dQ.any()
    np.testing.assert_allclose(dV, 2 / keys, rtol=1e-6)


@not_compiled
def test_the_error_does_not_grow_with_the_keys(xp):
    keys = 1000 * 512 + 3
    Q, K = random((2, 2)) * np.float32([[0], [1]]), random((keys, 2), seed=1)
    V = np.stack([np.full(keys, 0.7, "float32"), np.linspace(1, 2, keys, dtype="float32")], -1)
    Y = attention(*map(xp.asarray, (Q, K, V)))
    # One run of equal terms costs this much on its own, in a library that adds them in turn.
    assert_close(xp, Y, reference(Q, K, V), "float32", roundings=2 * CHAINED_ROUNDINGS)


def test_a_nan_query_gives_nan(xp):
    Q, K = random((3, 2)), random((4, 2), seed=1)
    Q[1, 0] = np.nan
    Y = xp.to_numpy(attention(*map(xp.asarray, (Q, K, K))))
    assert np.isnan(Y).tolist() == [[False] * 2, [True] * 2, [False] * 2]


def test_a_large_bias_on_a_whole_row_leaves_the_gradient_right(xp):
    zeros, bias = xp.asarray(np.zeros((4, 2), "float32")), np.full((4, 4), -1e9, "float32")
    _, pullback = attention_vjp(zeros, zeros, xp.asarray(random((4, 2))), bias=xp.asarray(bias))
    assert (xp.to_numpy(pullback(zeros + 1)[2]) == 1).all()
