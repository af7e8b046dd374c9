"""`FrozenLinear.from_quantized`, and the `quantize_inputs` option."""

import pickle

import numpy as np
import pytest
from layer_reference import EAGER, WITH_HALVES
from reference import assert_close, assert_linear, random, widen
from storages import layer_of, levels_and_factors, storages, weights_of

from xplinear import FrozenLinear, Linear

LEVELS, SCALES, OFFSETS = levels_and_factors("affine4", 5, 64, 2)


def formula(levels, scales, offsets=0.0):
    def spread(factors):
        factors = widen(factors).reshape(np.shape(factors)[0] if np.ndim(factors) else 1, -1)
        return factors.repeat(levels.shape[1] // factors.shape[1], axis=1)

    return spread(scales) * levels + spread(offsets)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "storage"),
    [
        (0, 15, "uint8", "affine4"),
        (-8, 7, "int8", "affine4"),
        *(
            pytest.param(*case, marks=pytest.mark.only(*EAGER))
            for case in [
                (1, 16, "int32", "affine4"),
                (240, 255, "uint16", "affine4"),
                (-128, -113, "int8", "affine4"),
                (0, 1, "bool", "affine4"),
                (-8, 8, "int64", "affine8"),
                (-128, 127, "int8", "affine8"),
            ]
        ),
        (0, 255, "uint8", "affine8"),
    ],
)
def test_levels_take_4_bits_where_they_fit(xp, low, high, dtype, storage):
    levels = np.random.default_rng(0).integers(low, high + 1, (5, 64))
    levels[0, 0], levels[-1, -1] = low, high
    operands = levels.astype(dtype), SCALES, OFFSETS, random(5)
    layer = FrozenLinear.from_quantized(*map(xp.asarray, operands), activation="relu")
    assert layer.storage == storage
    assert layer.nbytes == levels.size * int(storage[-1]) // 8 + 2 * SCALES.nbytes + 20
    W = assert_close(xp, layer.thaw().weight, formula(levels, SCALES, OFFSETS), "float32")
    X = random((3, 64))
    assert_linear(xp, layer(xp.asarray(X)), X, W, random(5), activation="relu")


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize("storage", ["affine4", "affine8"])
@pytest.mark.parametrize(
    ("n", "scales", "offsets"),
    [
        (1, (), None),
        (37, (5,), ()),
        (37, (), (5, 1)),
        (96, (5, 6), None),
        (128, (5,), (5, 2)),
        (96, (5, 3), (5, 2)),
    ],
    ids=str,
)
def test_shapes_of_scales_and_offsets(xp, storage, n, scales, offsets):
    levels, X = levels_and_factors(storage, 5, n, 1)[0], random((3, n))
    factors = [random(scales)] + ([] if offsets is None else [random(offsets, seed=1)])
    layer = FrozenLinear.from_quantized(xp.asarray(levels), *map(xp.asarray, factors))
    W = assert_close(xp, layer.thaw().weight, formula(levels, *factors), "float32")
    assert_linear(xp, layer(xp.asarray(X)), X, W)


def assert_groups(xp, storage, m, n, size, row_counts, **options):
    levels, scales, offsets = levels_and_factors(storage, m, n, -(-n // size))
    arrays = map(xp.asarray, (levels, scales, offsets))
    layer = FrozenLinear.from_quantized(*arrays, group_size=size, **options)
    group = np.arange(n) // size
    expected = widen(scales)[:, group] * levels + offsets[:, group]
    W = assert_close(xp, layer.thaw().weight, expected, "float32")
    for X in (random((rows, n)) for rows in row_counts):
        if layer.quantize_inputs:
            # Signs round exactly; without VNNI, only if those of neighbours cancel.
            signs = np.sign(X)
            signs[:, 1::2] = -signs[:, : n - 1 : 2]
            Y, exact = layer(xp.asarray(signs)), widen(signs) @ W.T
            assert_close(xp, Y, exact, "float32", bound=np.linalg.norm(exact) * 1e-5)
        else:
            assert_linear(xp, layer(xp.asarray(X)), X, W)
    return layer, W


@storages(["affine4", "affine8"])
def test_a_short_last_group(xp, storage):
    layer, W = assert_groups(xp, storage, 19, 576, 256, [2, 11])
    dY = random((3, 19))
    dX = layer.vjp(xp.asarray(random((3, 576))))[1](xp.asarray(dY))[0]
    assert_linear(xp, dX, dY, W.T)
    np.testing.assert_array_equal(xp.to_numpy(layer.rows([18, 0])), W[[18, 0]])
    twins = [FrozenLinear.from_state_dict(layer.state_dict())]
    twins += [pickle.loads(pickle.dumps(layer))] if xp.name in WITH_HALVES else []
    for twin in twins:
        np.testing.assert_array_equal(weights_of(xp, twin), W)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("storage", ["affine4", "affine8"])
@pytest.mark.parametrize(
    ("n", "size"), [(960, 128), (33, 16), (49, 48), (203, 96), (600, 512), (785, 272), (37, 128)]
)
def test_groups_of_any_size_in_rows_of_any_length(xp, storage, n, size):
    assert_groups(xp, storage, 35, n, size, [1, 9])
    assert_groups(xp, storage, 35, n, size, [4, 40], quantize_inputs=True)


@pytest.mark.only(*EAGER)
def test_group_size_with_one_offset_for_a_row_or_with_no_inputs(xp):
    levels, scales = LEVELS[:, :40], xp.asarray(SCALES)
    layer = FrozenLinear.from_quantized(xp.asarray(levels), scales, 0.5, group_size=np.int64(32))
    expected = formula(LEVELS, SCALES, 0.5)[:, :40]
    assert_close(xp, layer.thaw().weight, expected, "float32")
    empty = FrozenLinear.from_quantized(
        xp.asarray(levels[:, :0]), xp.asarray(SCALES[:, :0]), group_size=32
    )
    assert_close(xp, empty(xp.asarray(random((2, 0)))), np.zeros((2, 5)), "float32")


def test_equal_groups_that_might_be_unequal_ones_are_refused(xp):
    levels, scales, _ = levels_and_factors("affine4", 5, 576, 3)
    with pytest.raises(ValueError, match="group_size=256 or group_size=192"):
        FrozenLinear.from_quantized(xp.asarray(levels), xp.asarray(scales))
    # Alike in either reading; and groups of 128 would make five.
    for given, size in [(scales, 192), (np.ones((5, 3), "float32"), None), (random((5, 6)), None)]:
        layer = FrozenLinear.from_quantized(xp.asarray(levels), xp.asarray(given), group_size=size)
        expected = levels * given.repeat(576 // given.shape[1], axis=1)
        np.testing.assert_array_equal(weights_of(xp, layer), expected)


@pytest.mark.parametrize("size", [100, 101, 128])
def test_a_group_may_be_the_whole_row(xp, size):
    levels, scales, _ = levels_and_factors("affine4", 5, 100, 1)
    layer = FrozenLinear.from_quantized(xp.asarray(levels), xp.asarray(scales), group_size=size)
    np.testing.assert_array_equal(weights_of(xp, layer), levels * scales)


def test_numbers_and_lists_join_the_levels_and_never_widen_the_result(xp):
    layer = FrozenLinear.from_quantized(
        xp.asarray([[1, 2], [3, 4]], "int8"), 0.5, [1, 2], [0.0, 1.0]
    )
    assert_close(xp, layer(xp.asarray([1, 1], "float32")), [3.5, 8.5], "float32")


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize(("m", "n"), [(0, 32), (3, 0), (700, 400)])
def test_no_rows_no_inputs_and_several_runs_of_rows(xp, m, n):
    levels, scales = np.zeros((m, n), "int8"), random(m, "float64")
    levels[-1:, -1:] = 100  # only the last run needs 8 bits
    layer = FrozenLinear.from_quantized(xp.asarray(levels), xp.asarray(scales))
    assert_close(xp, layer.thaw().weight, scales[:, None] * levels, "float32")
    assert layer(xp.asarray(random((2, n)))).shape == (2, m)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"levels": LEVELS.astype("float32")}, TypeError, "levels has dtype float32.*integers"),
        ({"levels": LEVELS * 20}, ValueError, "0 to 300.*out of range.*Unpack"),
        ({"levels": LEVELS * 15 - 1}, ValueError, "-1 to 224.*out of range"),
        ({"levels": LEVELS[0]}, ValueError, "levels has shape.*2 axes"),
        ({"scales": SCALES.T}, ValueError, r"scales has shape \(2, 5\).*Transpose"),
        ({"scales": random(64)}, ValueError, r"\(5,\), \(5, 1\) or \(5, groups\)"),
        ({"scales": random((5, 8))}, ValueError, "8 equal groups of a multiple of 16"),
        ({"offsets": random((5, 3))}, ValueError, "offsets has shape.*3 equal groups"),
        ({"offsets": random((5, 0))}, ValueError, "0 equal groups"),
        ({"levels": LEVELS[:, :50]}, ValueError, "2 equal groups.*such as group_size=32"),
        ({"group_size": 16}, ValueError, r"scales has 2 values a row.*\(5, 4\)"),
        ({"group_size": 32, "offsets": random((5, 4))}, ValueError, "offsets has 4 values"),
        ({"group_size": 32, "scales": 1.0, "offsets": None}, ValueError, r"\(5, 2\)"),
        ({"group_size": 24}, ValueError, "positive multiple of 16"),
        ({"group_size": -1}, ValueError, "leave it out"),
        ({"group_size": 32.0}, TypeError, "integer or None"),
        ({"scales": SCALES * np.nan}, ValueError, "scales has NaN"),
        ({"scales": random(5, "complex64")}, TypeError, "must be real"),
        ({"scales": None}, TypeError, "scales is None"),
        ({"b": random((5, 1))}, ValueError, "column"),
        ({"b": 1.0}, ValueError, r"b has shape \(\)"),
    ],
)
def test_refusals(xp, changes, error, words):
    given = {"levels": LEVELS, "scales": SCALES, "offsets": OFFSETS} | changes
    with pytest.raises(error, match=words):
        FrozenLinear.from_quantized(**{name: xp.asarray(value) for name, value in given.items()})


def test_layers_that_differ_only_in_their_groups_or_zero_do_not_share_a_plan(xp):
    X = random((3, 64))
    for levels, scales in [(LEVELS, SCALES), (LEVELS - 8, SCALES), (LEVELS, random((5, 4)))]:
        layer = FrozenLinear.from_quantized(xp.asarray(levels), xp.asarray(scales))
        assert_linear(xp, layer(xp.asarray(X)), X, formula(levels, scales).astype("float32"))


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize("storage", ["int8", "int4", "affine4", "q6_k"])
def test_quantize_inputs_is_kept_and_adds_under_1_percent(xp, storage):
    exact, rough = (layer_of(xp.asarray, storage, quantize_inputs=flag) for flag in (False, True))
    assert (exact.quantize_inputs, rough.quantize_inputs) == (False, True)
    X, W = random((12, 256)), weights_of(xp, exact)
    np.testing.assert_array_equal(weights_of(xp, rough), W)
    expected = widen(X) @ W.T
    assert_close(
        xp, rough(xp.asarray(X)), expected, "float32", bound=np.linalg.norm(expected) / 100
    )
    assert_linear(xp, exact(xp.asarray(X)), X, W)
    if xp.name != "strict":  # whose devices cannot be pickled
        assert pickle.loads(pickle.dumps(rough)).quantize_inputs is True


@pytest.mark.parametrize("storage", [None, "float16", "bfloat16"])
def test_quantize_inputs_needs_quantized_weights(storage):
    with pytest.raises(ValueError, match=r'quantize_inputs=True.*"int8_rotated" or "int4"'):
        Linear(random((2, 3))).freeze(storage, quantize_inputs=True)
