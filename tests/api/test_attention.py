"""`attention` and `attention_vjp`, against the float64 reference."""

import tracemalloc

import layer_reference
import numpy as np
import pytest
from layer_reference import (
    CHAINED_ROUNDINGS,
    EAGER,
    EAGER_WITH_HALVES,
    WITH_HALVES,
    assert_gradients,
    sent,
)
from reference import assert_close, random, widen

from xplinear import attention, attention_vjp

Q, K, V = random((2, 4, 3, 5)), random((2, 4, 6, 5)), random((2, 4, 6, 2))
dY = random((2, 4, 3, 2))
SHAPES_OF_MASKS = [(6,), (3, 6), (1, 6), (3, 1), (2, 1, 1, 6), (1, 4, 3, 6), (2, 4, 3, 6)]
not_compiled = pytest.mark.only(*EAGER, "dask")
with_halves = pytest.mark.only(*WITH_HALVES)


def visible(shape):
    return random(shape, seed=5) > -0.5


def check(xp, Q, K, V, *, bias=None, **options):
    """The result is right, and so is each gradient's slope in a random direction."""

    def function(Q, K, V, bias):
        return layer_reference.attention(Q, K, V, bias=bias, **options)

    arrays, expected = (Q, K, V, bias), function(Q, K, V, bias)
    given, keywords = map(xp.asarray, arrays[:3]), sent(xp, {"bias": bias, **options})
    Y, pullback = attention_vjp(*given, **keywords)
    Y = assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)
    if xp.name in EAGER:
        assert_close(xp, attention(*map(xp.asarray, arrays[:3]), **keywords), Y, "float32", bound=0)
    dY = random(expected.shape, seed=3)
    gradients = [g if g is None else xp.to_numpy(g) for g in pullback(xp.asarray(dY))]
    assert (gradients[3] is None) == (bias is None)
    for position, gradient in enumerate(gradients[: 3 if bias is None else 4]):
        assert (gradient.shape, gradient.dtype) == (arrays[position].shape, "float32")
        direction = random(gradient.shape, "float64", seed=4)
        slope = layer_reference.slope(function, arrays, position, direction, dY)
        tolerance = 1e-5 * max(np.linalg.norm(widen(gradient)), 1)
        assert np.sum(gradient * direction) == pytest.approx(slope, abs=tolerance)
    return Y, gradients


@pytest.mark.parametrize("causal", [False, "lower_right", "upper_left"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_causality_mask_and_bias_combine(xp, causal, masked, biased):
    mask, bias = visible((3, 6)) if masked else None, random((3, 6)) if biased else None
    check(xp, Q, K, V, mask=mask, bias=bias, causal=causal)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("shape", SHAPES_OF_MASKS, ids=str)
@pytest.mark.parametrize("heads", [4, 2])
def test_shapes_of_mask_and_bias(xp, shape, heads):
    shared = K[:, :heads], V[:, :heads]
    check(xp, Q, *shared, mask=visible(shape), grouped=heads < 4)
    check(xp, Q, *shared, bias=random(shape), grouped=heads < 4)


@not_compiled
@pytest.mark.parametrize(
    ("q", "k", "v", "grouped"),
    [
        ((), (), (), False),
        ((3,), (), (), False),
        ((), (3,), (2, 1), False),
        ((2, 1, 3), (2, 1), (3,), False),
        ((6,), (2,), (2,), True),
        ((2, 6), (3,), (2, 1), True),
        ((6,), (2, 1), (2, 1), True),
        ((2, 3), (2, 3), (2, 3), True),
        ((2, 2, 4), (2, 1, 2), (2, 2), True),
    ],
)
def test_leading_axes_broadcast_and_group(xp, q, k, v, grouped):
    arrays = random((*q, 4, 5)), random((*k, 4, 5), seed=1), random((*v, 4, 2))
    if xp.name in EAGER:
        check(xp, *arrays, causal=True, grouped=grouped)
    scores = (*layer_reference.attention(*arrays, grouped=grouped).shape[:-1], 4)
    check(xp, *arrays, mask=visible(scores), bias=random(scores), grouped=grouped)


@not_compiled
def test_every_entry_of_the_grouped_gradients(xp):
    arrays = Q, K[:, :2], V[:, :2], random((3, 6))
    options = {"mask": visible((3, 6)), "causal": "lower_right", "grouped": True, "scale": 0.7}
    expected = layer_reference.finite_differences(
        lambda Q, K, V, bias: layer_reference.attention(Q, K, V, bias=bias, **options), arrays, dY
    )
    _, pullback = attention_vjp(
        *map(xp.asarray, arrays[:3]), **sent(xp, {"bias": arrays[3], **options})
    )
    assert_gradients(xp, pullback(xp.asarray(dY)), expected)
    for name, position in [("Q", 0), ("K", 1), ("V", 2), ("bias", 3), ((), None)]:
        alone = [wanted if index == position else None for index, wanted in enumerate(expected)]
        assert_gradients(xp, pullback(xp.asarray(dY), wrt=name), alone)


@not_compiled
@pytest.mark.parametrize("causal", [False, "lower_right"])
@pytest.mark.parametrize("empty", ["batch", "L", "S", "D", "E"])
def test_empty_axes(xp, empty, causal):
    B, L, S, D, E = (0 if name == empty else 3 for name in ("batch", "L", "S", "D", "E"))
    arrays = random((B, L, D)), random((B, S, D), seed=1), random((B, S, E), seed=2)
    check(xp, *arrays, causal=causal)
    check(xp, *arrays, mask=visible((L, S)), bias=random((B, L, S)), causal=causal)


# Around the kernel's blocks of 64 queries, and the 256 queries by 512 keys of the NumPy route.
@pytest.mark.only("numpy", "cupy", "torch", "torch-cuda")
@pytest.mark.parametrize(
    ("L", "S", "D", "E", "causal"),
    [
        (1, 1100, 64, 64, "lower_right"),
        (2, 513, 7, 33, False),
        (5, 130, 17, 1, "lower_right"),
        (17, 63, 1, 19, "upper_left"),
        (63, 64, 16, 16, False),
        (64, 64, 80, 3, True),
        (65, 257, 8, 70, "lower_right"),
        (129, 40, 5, 5, "lower_right"),
        (129, 40, 5, 5, "upper_left"),
        (520, 520, 4, 4, True),
        (515, 530, 3, 2, False),
        (3, 4, 2050, 2, False),
    ],
)
def test_sizes_across_block_boundaries(xp, L, S, D, E, causal):
    heads = 1 if L > 500 else 4
    arrays = random((heads, L, D)), random((-(-heads // 2), S, D), seed=1), random((1, S, E))
    check(xp, *arrays, causal=causal, grouped=True)
    # The first block of keys is hidden whole, from some queries by the mask and others by the bias.
    mask, bias = visible((L, S)), random((L, S))
    mask[::2, : S - 3], bias[1::3, : S - 3] = False, -np.inf
    check(xp, *arrays, mask=mask, bias=bias, causal=causal, grouped=True)


@pytest.mark.only("numpy", "cupy")
def test_more_heads_than_one_block_holds(xp):
    check(xp, random((2, 9, 130, 4)), random((1, 3, 140, 4)), random((2, 3, 140, 3)), grouped=True)


@pytest.mark.parametrize("scale", [1, -0.5, 0.0, np.float64(0.25), np.array(0.25)], ids=repr)
def test_scale(xp, scale):
    Y = attention(*map(xp.asarray, (Q, K, V)), causal="upper_left", scale=scale)
    expected = layer_reference.attention(Q, K, V, causal="upper_left", scale=scale)
    assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)


@pytest.mark.parametrize("hidden_by", ["mask", "bias", "both"])
def test_a_row_with_nothing_to_attend_gives_zeros(xp, hidden_by):
    mask, bias = np.ones((3, 6), bool), np.zeros((3, 6), "float32")
    split = {"mask": 6, "bias": 0, "both": 3}[hidden_by]
    mask[1, :split], bias[1, split:] = False, -np.inf
    Y, (dQ, _, _, dbias) = check(xp, Q, K, V, mask=mask, bias=bias)
    assert not Y[:, :, 1].any()
    assert not dQ[:, :, 1].any()
    assert not dbias[1].any()


@pytest.mark.parametrize("hidden_by", ["mask", "causality", "both"])
@pytest.mark.parametrize("queries", [3, pytest.param(70, marks=pytest.mark.only(*EAGER))])
def test_hidden_keys_may_hold_anything(xp, hidden_by, queries):
    rows, keys = random((2, 4, queries, 5)), random((2, 4, queries + 3, 5))
    values, dY = random((2, 4, queries + 3, 2)), xp.asarray(random((2, 4, queries, 2), seed=3))
    mask = np.ones((queries, queries + 3), bool)
    mask[:, -3:], mask[1] = hidden_by == "both", False
    options = {
        "mask": None if hidden_by == "causality" else mask,
        "causal": False if hidden_by == "mask" else "upper_left",
    }
    Y, gradients = check(xp, rows, keys, values, **options)
    keys[:, :, -3:] = [[np.nan], [np.inf], [-np.inf]]
    if options["mask"] is not None:
        rows[:, :, 1] = np.nan
    found, pullback = attention_vjp(*map(xp.asarray, (rows, keys, values)), **sent(xp, options))
    assert_close(xp, found, Y, "float32", bound=0)
    assert_gradients(xp, pullback(dY), gradients)


def test_nan_reaches_the_rows_that_attend_it(xp):
    keys = K.copy()
    keys[0, 1, 2, 3] = np.nan
    Y = attention(*map(xp.asarray, (Q, keys, V)))
    expected = layer_reference.attention(Q, keys, V)
    assert np.isnan(expected).sum() == 6
    assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)


def test_huge_scores_do_not_overflow(xp):
    Y = attention(*map(xp.asarray, (Q * 1e15, K * 1e15, V)))
    assert_close(xp, Y, layer_reference.attention(Q * 1e15, K * 1e15, V), "float32")


def test_a_bias_of_the_lowest_float_is_not_a_mask(xp):
    bias = np.where(visible((3, 6)), 0, np.finfo("float32").min).astype("float32")
    bias[1] = np.finfo("float32").min
    Y = attention(*map(xp.asarray, (Q, K, V)), bias=xp.asarray(bias))
    expected = layer_reference.attention(Q, K, V, bias=bias)
    assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)


@pytest.mark.parametrize(
    ("dtype", "queries"),
    [
        pytest.param("float16", 3, marks=with_halves),
        pytest.param("float16", 70, marks=EAGER_WITH_HALVES),
        pytest.param("bfloat16", 3, marks=EAGER_WITH_HALVES),
        pytest.param("bfloat16", 70, marks=EAGER_WITH_HALVES),
    ],
)
def test_half_precision_scores_are_kept_in_float32(xp, dtype, queries):
    # Every score is 65536, beyond float16, plus a part that half precision would round away.
    rows, keys = random((2, 4, queries, 5)).round(), K.round()
    rows[..., 0] = keys[..., 0] = 512
    arrays = [array.astype(dtype) for array in (rows, keys, V)]
    dY = random((2, 4, queries, 2), dtype)
    for bias in (None, np.float32(4096 + np.arange(6) / 4)):
        options = {"bias": bias, "scale": 0.25}
        Y, pullback = attention_vjp(*map(xp.asarray, arrays), **sent(xp, options))
        assert_close(xp, Y, layer_reference.attention(*arrays, **options), dtype)
        weights = layer_reference.attention(*arrays[:2], np.eye(6), **options)
        dQ, dK, dV, dbias = pullback(xp.asarray(dY))
        assert_close(xp, dV, weights.mT @ widen(dY), dtype)
        assert xp.to_numpy(dQ).dtype == xp.to_numpy(dK).dtype == dtype
        assert bias is None or xp.to_numpy(dbias).dtype == "float32"


@pytest.mark.parametrize(
    ("dtypes", "result"),
    [
        pytest.param(("float64", *["float32"] * 3), "float64", marks=not_compiled),
        pytest.param((*["float32"] * 3, "float64"), "float32", marks=not_compiled),
        pytest.param(("bfloat16", *["float16"] * 3), "float32", marks=with_halves),
        (("float32", "int8", "bool", "float32"), "float32"),
        (("int8", "int8", "int8", "float32"), None),
    ],
)
def test_the_dtype_table(xp, dtypes, result):
    shapes = Q.shape, K.shape, V.shape, (3, 6)
    *arrays, bias = (random(*pair) for pair in zip(shapes, dtypes, strict=True))
    Y, pullback = attention_vjp(*map(xp.asarray, arrays), bias=xp.asarray(bias), scale=0.125)
    expected = layer_reference.attention(*arrays, bias=bias, scale=0.125)
    assert_close(xp, Y, expected, result or xp.default_floating, roundings=CHAINED_ROUNDINGS)
    found = [g if g is None else xp.to_numpy(g).dtype.name for g in pullback(Y)]
    assert found == [dtype if "float" in dtype else None for dtype in dtypes]


def test_the_pullback_does_not_rely_on_y(xp):
    Y, pullback = attention_vjp(*map(xp.asarray, (Q, K, V)))
    expected = [xp.to_numpy(gradient) for gradient in pullback(xp.asarray(dY))[:3]]
    Y *= 0
    assert_gradients(xp, pullback(xp.asarray(dY)), [*expected, None])


def _peak_beyond_results(function):
    tracemalloc.start()
    results = function()
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return results, peak - kept


@pytest.mark.parametrize(
    ("q", "k", "options"),
    [
        ((1, 4096, 8), (1, 4096, 8), {"causal": True, "mask": visible(4096)}),
        ((64, 1, 64), (2, 4096, 64), {"grouped": True}),
    ],
    ids=["scores", "repeated heads"],
)
@pytest.mark.measures_memory
def test_memory_is_bounded(q, k, options):
    """The whole scores, or K repeated for each query head, would take 64 MiB."""
    rows, keys = random(q), random(k)
    (Y, pullback), forward = _peak_beyond_results(
        lambda: attention_vjp(rows, keys, keys, **options)
    )
    _, backward = _peak_beyond_results(lambda: pullback(Y))
    assert max(forward, backward) < 8 << 20


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"Q": Q[0, 0, 0]}, ValueError, r"Q\[None, :\]"),
        ({"K": K.mT}, ValueError, r"\(2, 4, 3, 5\).*\(2, 4, 5, 6\).*not its transpose"),
        ({"V": V[:, :, :5]}, ValueError, "one row for each key"),
        ({"K": K[:, :2], "V": V[:, :2]}, ValueError, "grouped=True"),
        ({"K": K[:, :3], "V": V[:, :3]}, ValueError, "do not broadcast"),
        ({"K": K[:, :3], "V": V[:, :3], "grouped": True}, ValueError, "multiple"),
        ({"K": K[0, 0], "V": V[0, 0], "grouped": True}, ValueError, "heads"),
        ({"grouped": 2}, ValueError, "False, True"),
        ({"mask": np.ones((3, 6), "int32")}, TypeError, "mask != 0.*bias"),
        ({"mask": np.zeros((3, 6), "float32")}, TypeError, "mask != 0.*bias"),
        ({"bias": visible((3, 6))}, TypeError, "as mask"),
        ({"bias": np.ones(6, "int32")}, TypeError, "floating"),
        ({"mask": visible((2, 3, 6))}, ValueError, r"mask\[:, None\].*\(2, 1, 3, 6\)"),
        ({"bias": random((4, 3, 6))}, ValueError, r"bias\[None\].*\(1, 4, 3, 6\)"),
        ({"mask": visible((2, 6))}, ValueError, r"mask\[:, None, None, :\]"),
        ({"mask": visible((6, 3))}, ValueError, r"\(6, 3\).*\(3, 6\)"),
        ({"mask": visible((1, 2, 4, 3, 6))}, ValueError, r"\(2, 4, 3, 6\)"),
        ({"bias": random(())}, ValueError, r"bias has shape \(\)"),
        ({"causal": True}, ValueError, '"lower_right".*cache.*"upper_left".*torch'),
        ({"causal": "lower"}, ValueError, 'False, True, "lower_right", "upper_left"'),
        ({"scale": "0.5"}, TypeError, "scale"),
        ({"scale": random(5)}, TypeError, "scale"),
        ({"V": V.astype("complex64")}, TypeError, "complex"),
        ({"K": None}, TypeError, "K is None"),
    ],
)
def test_refusals(xp, changes, error, words):
    for function in (attention, attention_vjp):
        with pytest.raises(error, match=words):
            function(**sent(xp, {"Q": Q, "K": K, "V": V, **changes}))


def test_the_pullbacks_refusals(xp):
    Y, pullback = attention_vjp(*map(xp.asarray, (Q, K, V)))
    with pytest.raises(ValueError, match=r"\(2, 4, 3, 5\).*\(2, 4, 3, 2\)"):
        pullback(xp.asarray(Q))
    with pytest.raises(ValueError, match=r"\('Q', 'K', 'V', 'bias'\)"):
        pullback(Y, wrt=("mask",))
