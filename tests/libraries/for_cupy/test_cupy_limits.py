"""What depends on cuBLAS's batches and on CUDA's limits."""

import cuda_simulator
import numpy as np
import pytest
from reference import HALVES, assert_close, random, widen

from xplinear import einlinear, linear
from xplinear._backends.cupy import integers
from xplinear._plan import cache


@pytest.fixture(autouse=True)
def _own_plans():
    cache.PLANS.clear()
    yield
    cache.PLANS.clear()


@pytest.mark.only("cupy-simulated")
@pytest.mark.parametrize("spec", ["hdn,hmn->hdm", "hdn,hnm->hdm"])
@pytest.mark.parametrize("dtype", HALVES)
def test_batched_halves_are_multiplied_in_place_with_float32_sums(xp, dtype, spec):
    X, W = random((3, 6, 40), dtype), random((3, 40, 40), dtype)
    sent = xp.asarray(X), xp.asarray(W)
    with cuda_simulator.record() as seen:
        Y = einlinear(spec, *sent)
    assert_close(xp, Y, np.einsum(spec, widen(X), widen(W)), dtype)
    assert [product.dtype for product in seen.products] == [dtype]
    assert (seen.allocations, len(seen.launches)) == ([2 * Y.nbytes, Y.nbytes], 1)


@pytest.mark.parametrize("spec", ["dn,mn->dm", "dn,nm->dm", "hdn,hmn->hdm"])
@pytest.mark.parametrize(("limit", "value"), [("MOST_ROWS", 4), ("MOST_ELEMENTS", 36)])
def test_integer_products_are_exact_in_pieces(xp, monkeypatch, limit, value, spec):
    monkeypatch.setattr(integers, limit, value)
    batch = (2,) if "h" in spec else ()
    X, W = random((*batch, 6, 9), "int64") * 2**53 + 1, random((*batch, 9, 9), "int64")
    Y = einlinear(spec, xp.asarray(X), xp.asarray(W))
    assert_close(xp, Y, np.einsum(spec, X, W), "int64")


@pytest.mark.hardware
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_more_integer_rows_than_a_grid_has(xp, layout):
    tall, one = np.arange(integers.MOST_ROWS + 1)[:, None], np.array([[3]])
    X, W = (tall, one) if layout == "in_out" else (one, tall)
    Y = linear(xp.asarray(X), xp.asarray(W), layout=layout)
    np.testing.assert_array_equal(xp.to_numpy(Y).ravel(), 3 * tall.ravel())
