"""The corners of CuPy's own `dot`, and of the kernels that follow it."""

import itertools

import cupy
import numpy as np
import pytest
import reference
from reference import HALVES, assert_close, assert_linear, random

from xplinear import Linear, attention, attention_vjp, einlinear, linear

REALS = (*HALVES, "float32", "float64")


@pytest.mark.parametrize("x_shape", [(3,), (8, 3), (2, 4, 3), (0, 3), (2, 0, 3), (4, 0)])
@pytest.mark.parametrize("m", [(), (0,), (1,), (5,)])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_product_has_the_right_axes(xp, dtype, layout, m, x_shape):
    w_shape = (*m, x_shape[-1]) if layout == "out_in" else (x_shape[-1], *m)
    X, W = random(x_shape, "int64").astype(dtype), random(w_shape, "int64", seed=1).astype(dtype)
    Y = xp.to_numpy(linear(xp.asarray(X), xp.asarray(W), layout=layout))
    np.testing.assert_array_equal(
        Y, reference.linear(X, W, layout=layout).astype(dtype), strict=True
    )


def test_a_bias_broadcasts_along_any_of_the_leading_axes(xp):
    for shape in itertools.product([1, 2, 3], repeat=3):
        X, W = random((*shape[:2], 4)), random((shape[2], 4))
        for leading in itertools.product(*({1, length} for length in shape[:2])):
            for b in (random((*leading, shape[2])[start:]) for start in range(4)):
                assert_linear(xp, linear(*map(xp.asarray, (X, W, b))), X, W, b)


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


@pytest.mark.parametrize("x_shape", [(2,), (1, 2), (1, 1, 2)])
@pytest.mark.parametrize("w_shape", [(2,), (1, 2)])
def test_a_single_float16_result_sums_in_float32(xp, w_shape, x_shape):
    X, W = np.full(x_shape, 300, "float16"), np.array([300, -299], "float16").reshape(w_shape)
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
@pytest.mark.parametrize(
    ("L", "S"), [(5, 3100), (1600, 7), pytest.param(1600, 3200, marks=pytest.mark.hardware)]
)
def test_attention_over_several_blocks(xp, dtype, L, S):
    # A causal block has at most 1536 queries and 3072 keys.
    shapes = (2, 4, L, 8), (2, 2, S, 8), (2, 2, S, 6), (L, S), (2, 4, L, 6)
    arrays = [random(shape, dtype) for shape in shapes]
    mask = random((2, 1, L, S)) > -1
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


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_a_float16_product_may_pass_its_range_until_the_bias_is_added(xp, layout):
    X, W, b = (
        xp.asarray(np.full(shape, value, "float16"))
        for shape, value in (((2, 9, 9), 100), ((2, 9, 9), 100), ((2, 9), -60000))
    )
    layer = Linear(W[0], b[0], layout=layout)
    for Y in (layer(X), layer.freeze()(X), einlinear("hdn,hmn->hdm", X, W, b)):
        np.testing.assert_array_equal(xp.to_numpy(Y), np.full((2, 9, 9), 30000, "float16"))
