"""Long products outside the kernel go in pieces, so that Python sees Ctrl-C between them."""

import numpy as np
import pytest

from xplinear import einlinear, linear
from xplinear._backends.numpy import blas

pytestmark = pytest.mark.only("numpy", "torch")
rng = np.random.default_rng(0)


@pytest.fixture
def pieces(monkeypatch):
    """The multiplications in each call of NumPy's `matmul`."""
    sizes, matmul = [], np.matmul

    def counted(A, B, out):
        sizes.append(out.size * A.shape[-1])
        return matmul(A, B, out=out)

    monkeypatch.setattr(np, "matmul", counted)
    return sizes


def huge(*shape):
    """Too large for a floating product to be exact."""
    return rng.integers(-(2**28), 2**28, shape)


@pytest.mark.parametrize(
    ("spec", "x_shape", "w_shape"),
    [
        ("bn,mn->bm", (300, 260), (250, 260)),
        ("bn,nm->bm", (2, 3000), (3000, 2900)),
        ("ebn,emn->ebm", (3, 200, 190), (3, 170, 190)),
    ],
)
def test_an_integer_product_is_exact_in_short_pieces(xp, pieces, spec, x_shape, w_shape):
    X, W = huge(*x_shape), huge(*w_shape)
    Y = einlinear(spec, xp.asarray(X), xp.asarray(W), 3)
    assert len(pieces) > 1
    assert max(pieces) <= 2**24
    np.testing.assert_array_equal(xp.to_numpy(Y), np.einsum(spec, X, W) + 3, strict=True)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("w_shape", [(5, 7), (7,)])
def test_so_is_a_product_through_blas(monkeypatch, pieces, w_shape):
    monkeypatch.setattr(blas, "_BLAS_WORK", 1000)
    monkeypatch.setattr(blas.thresholds, "MOST_WORK_AT_ONCE", 1000)
    X, W = rng.integers(-9, 9, (1100, 7)) * 1j, rng.integers(-9, 9, w_shape) * 1j
    np.testing.assert_array_equal(linear(X, W), X @ W.T)
    assert len(pieces) == 3
