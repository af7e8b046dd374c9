"""`window`, `softcap` and `sinks`, against the float64 reference."""

import layer_reference
import numpy as np
import pytest
from layer_reference import CHAINED_ROUNDINGS, EAGER, EAGER_WITH_HALVES, sent
from reference import HALVES, assert_close, random, widen

from xplinear import attention, attention_vjp
from xplinear._plan import cache

Q, K, V = random((2, 4, 3, 5)), random((2, 2, 6, 5)), random((2, 2, 6, 2))
SINKS = random(4)
ALL = {"causal": "lower_right", "grouped": True, "window": (2, 0), "softcap": 0.8}
eager = pytest.mark.only(*EAGER)


def check(xp, Q, K, V, *, bias=None, sinks=None, **options):
    """The result is right, and so is each gradient's slope in a random direction."""

    def function(Q, K, V, bias, sinks):
        return layer_reference.attention(Q, K, V, bias=bias, sinks=sinks, **options)

    arrays = Q, K, V, bias, sinks
    expected, keywords = function(*arrays), sent(xp, {"bias": bias, "sinks": sinks, **options})
    Y, pullback = attention_vjp(*map(xp.asarray, arrays[:3]), **keywords)
    Y = assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)
    if xp.name in EAGER:
        assert_close(xp, attention(*map(xp.asarray, arrays[:3]), **keywords), Y, "float32", bound=0)
    dY = random(expected.shape, seed=3)
    gradients = pullback(xp.asarray(dY))
    assert len(gradients) == 4 + (sinks is not None)
    for position, (array, found) in enumerate(zip(arrays, gradients, strict=False)):
        if array is None:
            assert found is None
            continue
        gradient = xp.to_numpy(found)
        assert (gradient.shape, gradient.dtype) == (array.shape, "float32")
        direction = random(gradient.shape, "float64", seed=4)
        slope = layer_reference.slope(function, arrays, position, direction, dY)
        tolerance = 1e-5 * max(np.linalg.norm(widen(gradient)), 1)
        assert np.sum(gradient * direction) == pytest.approx(slope, abs=tolerance)


def test_everything_at_once(xp):
    check(xp, Q, K, V, bias=random((3, 6)), mask=random(6) > -0.5, sinks=SINKS, **ALL)


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize(
    "window", [(0, 0), (1, 2), (None, 1), (2, None), (None, None), (10**30, 0)]
)
@pytest.mark.parametrize(
    ("causal", "L", "S"), [(False, 6, 6), ("lower_right", 3, 7), ("upper_left", 7, 3)]
)
def test_windows(xp, window, causal, L, S):
    arrays = random((2, L, 4)), random((2, S, 4), seed=1), random((2, S, 3))
    check(xp, *arrays, causal=causal, window=window)


@eager
@pytest.mark.parametrize("seed", range(12))
def test_random_calls_that_span_blocks(xp, seed):
    rng = np.random.default_rng(seed)

    def pick(*values):
        return values[rng.integers(len(values))]

    L, S = pick((1, 300), (4, 70), (70, 70), (40, 150), (150, 40))
    heads, shared = pick((1, 1), (4, 1), (4, 2))
    options = {
        "causal": pick("lower_right", "upper_left", "lower_right" if L != S else False),
        "window": pick(None, (0, 0), (17, 3), (100, None)),
        "softcap": pick(None, 1.5),
        "sinks": pick(None, random(heads), random(())),
        "bias": pick(None, random(S), random((L, 1)), random((heads, L, S))),
        "mask": pick(None, random((L, S)) > -1),
    }
    arrays = random((heads, L, 8)), random((shared, S, 8), seed=1), random((shared, S, 5))
    check(xp, *arrays, grouped=True, **options)


@EAGER_WITH_HALVES
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_rounded_once(xp, dtype):
    arrays = [array.astype(dtype) for array in (Q, K, V, SINKS, random((2, 4, 3, 2)))]

    def results(Q, K, V, sinks, dY):
        Y, pullback = attention_vjp(Q, K, V, sinks=sinks, **ALL)
        return Y, *(gradient for gradient in pullback(dY) if gradient is not None)

    pairs = zip(results(*map(xp.asarray, arrays)), results(*map(widen, arrays)), strict=True)
    for found, expected in pairs:
        assert_close(xp, found, expected, dtype, roundings=2)


@eager
def test_a_sink_is_a_key_with_no_value(xp):
    zeros, ones = xp.asarray(np.zeros((3, 2), "float32")), xp.asarray(np.ones((3, 1), "float32"))
    for sink, expected in [(0.0, 0.75), (-np.inf, 1), (1e30, 0), (-1e30, 1)]:
        Y = attention(zeros, zeros, ones, sinks=sink)
        assert_close(xp, Y, np.full((3, 1), expected), "float32")
    hidden = xp.asarray(np.zeros(3, bool))
    Y, pullback = attention_vjp(zeros, zeros, ones, sinks=0.0, mask=hidden)
    assert not any(xp.to_numpy(a).any() for a in (Y, *pullback(ones)) if a is not None)


@eager
def test_only_with_sinks_is_there_a_fifth_gradient(xp):
    arrays = [xp.asarray(array) for array in (Q, K, V)]
    Y, pullback = attention_vjp(*arrays, sinks=xp.asarray(SINKS), **ALL)
    *others, dsinks = pullback(Y, wrt="sinks")
    assert others == [None] * 4
    assert_close(xp, dsinks, xp.to_numpy(pullback(Y)[4]), "float32")
    with pytest.raises(ValueError, match="Valid names"):
        attention_vjp(*arrays, **ALL)[1](Y, wrt="sinks")


@eager
@pytest.mark.parametrize("queries", [2, 20])
def test_nan_in_keys_outside_the_window_stays_out_under_a_cap(xp, queries):
    keys, values = random((30, 4)), xp.asarray(random((30, 3)))

    def results():
        Y, pullback = attention_vjp(
            xp.asarray(random((queries, 4))), xp.asarray(keys), values, **{**ALL, "grouped": False}
        )
        return [xp.to_numpy(array) for array in (Y, *pullback(Y)[:3])]

    clean = results()
    keys = np.where(np.arange(30)[:, None] < 28 - queries, np.float32("nan"), keys)
    for found, expected in zip(results(), clean, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("queries", [2, 20])
def test_a_finite_float64_bias_never_hides_a_key(xp, queries):
    zeros, bias = np.zeros((queries, 2), "float32"), np.array([-1e300, -np.inf, -1e200])
    values, dY = random((3, 2)), np.ones((queries, 2), "float32")
    bias = bias if xp.name == "jax" else xp.asarray(bias)
    arrays = zeros, np.zeros((3, 2), "float32"), values
    Y, pullback = attention_vjp(*map(xp.asarray, arrays), bias=bias)
    assert_close(xp, Y, dY * widen(values[::2]).mean(axis=0), "float32")
    dV = np.array([[1, 1], [0, 0], [1, 1]]) * queries / 2
    assert_close(xp, pullback(xp.asarray(dY), wrt="V")[2], dV, "float32")


@pytest.mark.only("numpy", "torch", "cupy")
def test_the_pullback_does_not_read_the_result(xp):
    X = xp.asarray(random((2, 20, 8)))
    Y, pullback = attention_vjp(X, X, X, causal=True)
    before = xp.to_numpy(pullback(X)[0])
    Y *= 0
    np.testing.assert_array_equal(xp.to_numpy(pullback(X)[0]), before)


@pytest.mark.only("numpy", "torch", "torch-cuda", "cupy")
def test_a_longer_cache_is_not_planned_afresh(xp, monkeypatch):
    keys, values, keep = random((2, 2, 12, 5)), random((2, 2, 12, 2)), random(12) > -1

    def step(S, S_of_values=None, S_of_mask=None):
        arrays = Q[:, :, :1], keys[:, :, :S], values[:, :, : S_of_values or S]
        options = {**ALL, "mask": keep[: S_of_mask or S], "sinks": SINKS}
        Y = attention(*map(xp.asarray, arrays), **sent(xp, options))
        expected = layer_reference.attention(*arrays, **options)
        assert_close(xp, Y, expected, "float32", roundings=CHAINED_ROUNDINGS)

    cache.PLANS.clear()
    step(4)
    plans = len(cache.PLANS)
    with monkeypatch.context() as patch:
        patch.setattr("xplinear._plan.attention.plan.gather", None)
        for S in (2, 3, 3, 12, 5):
            step(S)
    assert len(cache.PLANS) == plans
    with pytest.raises(ValueError, match="one row for each key"):
        step(7, S_of_values=5)
    with pytest.raises(ValueError, match="mask has shape"):
        step(7, S_of_mask=5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 4}, TypeError, r"sliding_window=4\) pass \(3, 0\).* pass \(4, 4\)"),
        ({"window": (1, 2, 3)}, TypeError, "pair"),
        ({"window": (2.0, 0)}, TypeError, "integers"),
        ({"window": (2, False)}, TypeError, "integers"),
        ({"window": (-1, 0)}, ValueError, "None leaves a side open"),
        ({"causal": False}, ValueError, "L = 3 and S = 6.*lower_right"),
        *[({"softcap": cap}, ValueError, "positive") for cap in (0, -1.0, np.inf, np.nan, True)],
        ({"softcap": "50"}, TypeError, "real number"),
        ({"sinks": random(2)}, ValueError, r"\(H,\) = \(4,\)"),
        ({"sinks": random((4, 1, 1))}, ValueError, r"\(H,\) = \(4,\)"),
        ({"sinks": np.zeros(4, "int32")}, TypeError, "real floating"),
    ],
)
def test_refusals(xp, options, error, message):
    arrays = [xp.asarray(array) for array in (Q, K, V)]
    attention(*arrays, **ALL)  # whose plan must not serve them
    for function in (attention, attention_vjp):
        with pytest.raises(error, match=message):
            function(*arrays, **sent(xp, {**ALL, **options}))
