"""The kernel's attention at the edges of the floating-point numbers, in both arrangements."""

import numpy as np
import pytest
from binding import DTYPES
from test_kernel_masks import on_threads

from xplinear import attention, attention_vjp
from xplinear._backends.numpy import BLOCKWISE
from xplinear._core.calls import AttentionGradientCall, AttentionOperands
from xplinear._dispatch import route
from xplinear._kernel import native, threads
from xplinear._plan.attention.plan import AttentionOptions, plan_attention

FLOATS = ["float32", "float64"]


@pytest.fixture(params=[(2, "few_queries"), (9, "many_queries")], ids=lambda case: case[1])
def queries(request):
    count, path = request.param
    yield count
    assert native.last_path() == path


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def weights(scores):
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def roundings(Y, wanted):
    return float(np.max(abs(Y / wanted - 1)) / (np.finfo(Y.dtype).eps / 2))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("keys", [2, 700, 4096])
@pytest.mark.parametrize("size", ["large", "largest", "tiny"])
def test_values_of_any_size_are_averaged(queries, size, keys, dtype):
    info = np.finfo(dtype)
    unit = {"large": info.max / 300, "largest": info.max, "tiny": info.tiny * 300}[size]
    Q, K = normal(queries, 4, dtype=dtype) / 4, normal(keys, 4, dtype=dtype)
    fractions = np.ones((keys, 3), dtype) * np.array([1, -1, 0.5], dtype)
    fractions[::2, 2] = 1
    wanted = weights(Q.astype(np.longdouble) @ K.T / 2) @ fractions
    assert roundings(attention(Q, K, fractions * unit) / unit, wanted) <= 16


def test_the_largest_bfloat16_values_are_averaged(queries):
    V = np.full((3000, 3), 0x7F7F, np.uint16).view(DTYPES["bfloat16"])
    Y = attention(normal(queries, 4).astype(V.dtype), normal(3000, 4).astype(V.dtype), V)
    assert (V[0] == Y).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scores", ["equal", "random", "rising", "falling"])
def test_a_million_keys_cost_a_few_roundings(queries, scores, dtype):
    keys = 1 << 20
    ramp = np.arange(keys) / keys
    bias = {"equal": 0 * ramp, "random": normal(keys), "rising": 4 * ramp, "falling": -4 * ramp}
    bias = bias[scores].astype(dtype)
    noise = np.random.default_rng(0).random(keys)
    V = np.stack([1 + noise, ramp + noise], axis=1).astype(dtype)
    Y = attention(np.zeros((queries, 1), dtype), np.zeros((keys, 1), dtype), V, bias=bias)
    wanted = (weights(bias.astype(np.longdouble)) * V.T.copy()).sum(axis=1)
    assert roundings(Y, wanted) <= 4


@pytest.mark.parametrize("keys", [5, 2000])
def test_nan_and_nothing_to_attend_stay_in_their_rows(queries, keys):
    Q, K, V = normal(queries, 4), normal(keys, 4), normal(keys, 3)
    mask = np.ones((queries, keys), bool)
    ordinary = attention(Q, K, V)
    Q[0, 1], mask[1] = np.nan, False
    Y = attention(Q, K, V, mask=mask)
    assert np.isnan(Y[0]).all()
    assert (Y[1] == 0).all()
    np.testing.assert_array_equal(Y[2:], ordinary[2:])


def test_keys_after_thousands_of_hidden_ones_are_seen(queries):
    Q, K, V = normal(queries, 4), normal(3000, 4), normal(3000, 3) + 9
    Y = attention(Q, K, V, mask=np.arange(3000) >= 2990)
    assert roundings(Y, weights(Q.astype(float) @ K[2990:].T / 2) @ V[2990:]) <= 8


@pytest.mark.parametrize("keys", [5, 2000])
def test_an_infinite_value_stays_infinite(queries, keys):
    V = normal(keys, 3)
    V[1, :2] = np.inf, -np.inf
    Y = attention(normal(queries, 4), normal(keys, 4), V)
    assert (Y[:, :2] == V[1, :2]).all()
    assert np.isfinite(Y[:, 2]).all()


@pytest.mark.parametrize("keys", [4, 2000])
@pytest.mark.parametrize("bias_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_huge_negative_bias_everywhere_gives_the_mean(queries, dtype, bias_dtype, keys):
    Q, K, V = np.zeros((queries, 2), dtype), np.zeros((keys, 2), dtype), normal(keys, 3) + 9
    for value in (-1e9, np.finfo(bias_dtype).min):
        Y = attention(Q, K, V.astype(dtype), bias=np.full((queries, keys), value, bias_dtype))
        assert roundings(Y, V.astype(np.longdouble).mean(axis=0)) <= 8


def test_only_an_infinite_bias_hides_a_key(queries):
    Q, K, V = normal(queries, 2), normal(3, 2), normal(3, 3)
    Y = attention(Q, K, V, bias=np.array([-np.inf, -1e300, -np.inf]))
    np.testing.assert_array_equal(Y, np.tile(V[1], (queries, 1)))
    assert not attention(Q, K, V, bias=np.full(3, -np.inf)).any()


@pytest.mark.parametrize(
    ("q", "k", "bias"),
    [
        ((1, 1, 300), (1, 1, 400), (400,)),
        ((2, 4, 130), (1, 2, 260), (1, 4, 130, 260)),
        ((1, 2, 200), (1, 2, 300), (1, 1)),
        ((1, 8, 2), (1, 1, 2000), (2, 1)),
    ],
)
@pytest.mark.parametrize("window", [None, (150, 0)])
def test_the_backward_pass_is_the_blocks_and_does_not_depend_on_threads(q, k, bias, window):
    Q, K, V, dY = normal(*q, 24), normal(*k, 24), normal(*k, 19), normal(*q, 19)
    options = AttentionOptions("lower_right", None, True, window, 3.0)
    given = AttentionOperands(Q, K, V, bias=normal(*bias), sinks=normal(q[1]))
    (backend, call, _), operands = plan_attention(given, options)
    call = AttentionGradientCall(call, ("Q", "K", "V", "bias", "sinks"))
    expected = BLOCKWISE.gradients(backend.library, call).run(operands, dY)
    runs, usual = [], threads._threads
    try:
        for count in (1, 2, 5):
            native.set_threads(count)
            Y = route(backend, call.forward).run(operands)
            runs.append({**route(backend, call).run(operands, dY), "Y": Y})
            assert native.last_path() == "backward"
    finally:
        threads._use(usual)
    for name, gradient in expected.items():
        np.testing.assert_allclose(runs[0][name], gradient, atol=2e-5 * max(abs(gradient).max(), 1))
    for name, first in runs[0].items():
        assert all(np.array_equal(run[name], first) for run in runs)


@pytest.mark.parametrize("keys", [4, 2000])
@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("level", [-1e9, np.finfo(np.float32).min, 1e9])
def test_the_backward_pass_keeps_the_sum_beside_a_huge_bias(level, count, keys):
    Q, K, bias = normal(count, 2), normal(keys, 2), np.full(keys, level, "float32")
    dV = attention_vjp(Q, K, K, bias=bias)[1](np.ones_like(Q))[2]
    assert roundings(dV, count / keys) <= 8


def test_keys_and_values_outside_the_window_are_not_read(queries):
    Q, K, V = normal(queries, 4), normal(500, 4), normal(500, 3)
    options = {"causal": "lower_right", "window": (99, 0)}
    clean = attention(Q, K, V, **options)
    K[: 401 - queries] = V[: 401 - queries] = np.nan
    np.testing.assert_array_equal(attention(Q, K, V, **options), clean)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("heads", "count", "keys"), [(1, 1, 1024), (2, 3, 4100), (8, 1, 5000)])
def test_split_keys_give_the_same_bits_on_any_threads(heads, count, keys, dtype):
    Q, K, V = (
        normal(*shape, dtype=dtype) for shape in [(4 * heads, count, 16), *2 * [(heads, keys, 16)]]
    )
    sinks, mask = normal(4 * heads, dtype=dtype) + 6, np.arange(keys) % 2000 > 700
    runs = [
        on_threads(n, lambda: attention(Q, K, V + 9, grouped=True, mask=mask, sinks=sinks))
        for n in (1, 2, 16, 64)
    ]
    assert all(np.array_equal(Y, runs[0]) for Y in runs)
    K, V = (np.repeat(array[:, mask].astype(np.longdouble), 4, axis=0) for array in (K, V + 9))
    scores = np.concatenate([Q @ K.mT / 4, np.repeat(sinks[:, None, None], count, axis=1)], -1)
    # Summed in pairs, since on Windows longdouble is only a double.
    terms = np.ascontiguousarray(weights(scores)[..., None, :-1] * V.mT[:, None])
    assert roundings(runs[0], terms.sum(-1)) <= 16


@pytest.mark.parametrize("window", [None, (70, 0)])
@pytest.mark.parametrize("unit", [1, 1e-37, 1e37])
def test_halves_of_panels_have_the_panels_bits(unit, window):
    """Only the last queries see values so large that their sums overflow."""
    Q, K, V = normal(3, 120, 64), normal(3, 1000, 64), normal(3, 1000, 64) * np.float32(unit)
    V[:, -10:] = 3e38
    options = {"causal": "lower_right", "window": window}
    alone, shared = (on_threads(n, lambda: attention(Q, K, V, **options)) for n in (1, 12))
    np.testing.assert_array_equal(alone, shared)
