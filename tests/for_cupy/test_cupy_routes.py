"""The corners of CuPy's own `dot`, and of the kernels that follow it."""

import cupy
import numpy as np
import pytest
import reference
from reference import ACTIVATIONS, HALVES, assert_close, assert_linear, random

from xplinear import Linear, attention, attention_vjp, einlinear, linear
from xplinear._backends import cupy as backend

REALS = (*HALVES, "float32", "float64")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", REALS)
def test_activation_with_the_gpus_own_functions(xp, dtype, activation):
    Z = np.append(np.linspace(-12, 12, 2401), [-3e4, 3e4, np.nan]).astype(dtype)[:, None]
    Y = linear(xp.asarray(Z), xp.asarray(np.ones((1, 1), dtype)), activation=activation)
    Y, Z = reference.widen(xp.to_numpy(Y)), reference.widen(Z)
    assert np.isnan(Y[-1, 0])
    error = np.abs(Y - reference.activate(Z, activation))[:-1]
    assert (error <= 4 * reference.rounding(dtype) * np.maximum(1, np.abs(Z[:-1]))).all()


@pytest.mark.parametrize("b_shape", [(), (1,), (13,), (1, 13), (5, 13), (4, 1, 13), (4, 5, 13)])
@pytest.mark.parametrize("dtype", [*REALS, "complex64", "int64"])
def test_strided_operands_and_every_bias(xp, dtype, b_shape):
    def strided(values):
        """The same values, backwards in memory and with gaps."""
        return xp.asarray(np.stack([values, values], -1).ravel()[::-1].copy())[::-2].reshape(
            values.shape
        )

    X, W, b = random((4, 5, 7), dtype), random((13, 7), dtype), random(b_shape, dtype)
    assert_linear(xp, linear(*map(strided, (X, W, b))), X, W, b)


@pytest.mark.parametrize("w_shape", [(2,), (1, 2)])
def test_a_single_float16_result_sums_in_float32(xp, w_shape):
    X, W = np.array([300, 300], "float16"), np.array([300, -299], "float16").reshape(w_shape)
    assert xp.to_numpy(linear(xp.asarray(X), xp.asarray(W))).item() == 300


@pytest.mark.parametrize("dtype", [*HALVES, "int8", "complex64"])
def test_batched_product(xp, dtype):
    X, W, b = random((3, 5, 7), dtype), random((3, 9, 7), dtype), random((3, 9), dtype)
    Y = einlinear("hdn,hmn->hdm", *map(xp.asarray, (X, W, b)))
    expected = np.stack([reference.linear(*head) for head in zip(X, W, b, strict=True)])
    assert_close(xp, Y, expected, "int64" if dtype == "int8" else dtype)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_int64_is_exact_and_its_weights_are_read_in_place(xp, layout):
    X, W = random((3, 512), "int64") * 2**45 + 1, random((512, 512), "int64")
    sent, pool = [xp.asarray(X), xp.asarray(W)], cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        Y = linear(*sent, True, layout=layout)
    np.testing.assert_array_equal(xp.to_numpy(Y), X @ (W.T if layout == "out_in" else W) + 1)
    assert pool.total_bytes() < W.nbytes / 4


@pytest.mark.parametrize("storage", [*HALVES, "int8"])
@pytest.mark.parametrize("dtype", REALS)
def test_frozen_storage_holds_what_numpys_does(xp, dtype, storage):
    X, W = random((6, 75), dtype), random((19, 75), dtype)
    frozen, kept = Linear(xp.asarray(W)).freeze(storage), Linear(W).freeze(storage).thaw().weight
    assert_close(xp, frozen.thaw().weight, kept, kept.dtype)
    assert_linear(xp, frozen(xp.asarray(X)), X, kept)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_attention_over_several_blocks(xp, monkeypatch, dtype):
    monkeypatch.setattr(backend, "_ATTENTION_BLOCK", 16)
    shapes = (2, 4, 21, 8), (2, 2, 37, 8), (2, 2, 37, 6), (21, 37), (2, 4, 21, 6)
    arrays = [random(shape, dtype) for shape in shapes]
    mask = random((2, 1, 21, 37)) > -1
    mask[0, 0, 3] = False

    def results(mask, Q, K, V, bias, dY):
        options = {"mask": mask, "bias": bias, "causal": "lower_right", "grouped": True}
        return attention(Q, K, V, **options), *attention_vjp(Q, K, V, **options)[1](dY)

    found, expected = (
        results(*map(xp.asarray, (mask, *arrays))),
        results(mask, *map(reference.widen, arrays)),
    )
    for result, values in zip(found, expected, strict=True):
        assert_close(xp, result, values, dtype, roundings=4 if dtype in HALVES else 32)
