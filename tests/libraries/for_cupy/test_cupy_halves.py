"""Half precision is multiplied as such, and keeps the range and the error bound of float32 sums."""

import cuda_simulator
import numpy as np
import pytest
import reference
from reference import HALVES, assert_close, assert_linear, random, widen
from storages import weights_of
from test_cupy_sources import ARCHITECTURES, checked_ptx, own_sources

from xplinear import Linear, linear_vjp
from xplinear._backends.cupy.library import CuPyLibrary

pytestmark = pytest.mark.only("cupy-simulated")


def dtypes_of(seen):
    assert not any((seen.waits, seen.copies))
    return [product.dtype for product in seen.products]


@pytest.mark.parametrize(
    ("dtype", "storage", "n"),
    [("float16", "int8", 75), ("float16", "int4", 2080), ("bfloat16", "int8", 75)],
)
def test_a_frozen_layer_is_two_launches_a_block_and_one_more(xp, monkeypatch, dtype, storage, n):
    monkeypatch.setattr(CuPyLibrary, "expanded_at_once", lambda *_: 4 * n)
    X, W, b = random((3, 3, n), dtype), random((19, n), dtype), random(19, dtype)
    layer = Linear(xp.asarray(W), xp.asarray(b), activation="gelu").freeze(storage)
    sent = xp.asarray(X)
    with cuda_simulator.record() as seen:
        Y = layer(sent)
    assert dtypes_of(seen) == [dtype] * 3
    assert [launch.name for launch in seen.launches] == ["expand_to_half"] * 3 + ["finish_rounded"]
    assert_linear(xp, Y, X, weights_of(xp, layer), b, activation="gelu")
    if storage == "int4":
        for source in own_sources(seen):
            checked_ptx(source, ARCHITECTURES[0])


def test_decoded_weights_and_their_products_need_not_fit_float16(xp):
    """The first row's weights are subnormal, and the bias brings the second's product back."""
    X, b = np.full((9, 64), 1000, "float16"), np.array([0, -60000], "float16")
    W = np.float16(abs(random((2, 64))) * [[4e-7], [0.2]] + [[0], [1.5]])
    layer = Linear(xp.asarray(W), xp.asarray(b), activation="gelu").freeze("int8")
    wanted = reference.linear(X, weights_of(xp, layer), b, activation="gelu")
    np.testing.assert_allclose(xp.to_numpy(layer(xp.asarray(X))), wanted, rtol=2**-10)


@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_a_float32_result_is_multiplied_in_float32(xp, storage):
    layer, X = Linear(xp.asarray(random((5, 64)))).freeze(storage), random((9, 64), "float16")
    sent = xp.asarray(X)
    with cuda_simulator.record() as seen:
        Y = layer(sent)
    assert dtypes_of(seen) == ["float32"]
    assert_linear(xp, Y, X, weights_of(xp, layer), dtype="float32")


@pytest.mark.parametrize(("dtype", "storage"), [("bfloat16", "int8"), ("float16", None)])
def test_a_frozen_layers_pullback(xp, monkeypatch, dtype, storage):
    monkeypatch.setattr(CuPyLibrary, "expanded_at_once", lambda *_: 4 * 75)
    layer = Linear(xp.asarray(random((21, 75), dtype))).freeze(storage)
    _, pullback = layer.vjp(xp.asarray(random((2, 5, 75), dtype)))
    dY = xp.asarray(random((2, 5, 21), dtype))
    with cuda_simulator.record() as seen:
        dX = pullback(dY)[0]
    assert set(dtypes_of(seen)) == {dtype}
    assert_close(xp, dX, widen(xp.to_numpy(dY)) @ weights_of(xp, layer), dtype, roundings=1)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("dy_size", "x_size"), [(1, 1), (1e4, 1e-3), (1e-6, 1e3)], ids=["usual", "huge", "tiny"]
)
def test_linear_vjp_multiplies_halves_at_any_size(xp, dy_size, x_size, dtype, layout):
    """With the slopes of relu2, a huge dZ overflows float16, and a tiny one is subnormal."""
    X, W = (random((70, 9)) * x_size).astype(dtype), (random((65, 9)) / x_size / 3).astype(dtype)
    b, dY = random(65, dtype), (random((70, 65)) * dy_size).astype(dtype)
    given = [xp.asarray(array) for array in (X, W if layout == "out_in" else W.T.copy(), b, dY)]
    with cuda_simulator.record() as seen:
        Y, pullback = linear_vjp(*given[:3], activation="relu2", layout=layout)
        dX, dW, _ = pullback(given[3])
    assert dtypes_of(seen) == [dtype] * 3
    assert_linear(xp, Y, X, W, b, activation="relu2")
    if (dtype, layout, dy_size) == ("float16", "out_in", 1):
        (source,) = {launch.source for launch in seen.launches if launch.name == "narrow"}
        checked_ptx(source, ARCHITECTURES[0])
    dZ = 2 * reference.linear(X, W, b, activation="relu") * widen(dY)
    assert_close(xp, dW if layout == "out_in" else dW.T, dZ.T @ widen(X), dtype, roundings=1)
    if dy_size == 1:  # otherwise it is beyond float16 itself
        assert_close(xp, dX, dZ @ widen(W), dtype, roundings=1)


def test_nan_in_one_row_of_dy_spares_the_others(xp):
    X, W, dY = (random(shape, "float16") for shape in [(20, 9), (8, 9), (20, 8)])
    dY[0, :2] = np.nan, np.inf
    dX = linear_vjp(xp.asarray(X), xp.asarray(W), activation="tanh")[1](xp.asarray(dY))[0]
    dZ = (1 - reference.linear(X, W, activation="tanh") ** 2) * widen(dY)
    with np.errstate(invalid="ignore"):
        assert_close(xp, dX, dZ @ widen(W), "float16", roundings=1)
