"""`attention(..., quantize_inputs=True)`: its error, and that a query minds only what it sees."""

import numpy as np
import pytest
from binding import DTYPES
from test_kernel_masks import laid_out, on_threads, random_mask

from xplinear import _kernel, attention, attention_vjp

PATH = "rounded" if str(_kernel.ISA).endswith("vnni") else "many_queries"
GARBAGE = [np.nan, np.inf, 3e38, -1e20, 1e4, 1e-42, 0]


def operands(queries, keys, depth=32, value_depth=None, seed=0):
    shapes = (queries, depth), (keys, depth), (keys, value_depth or depth)
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((2, *shape), "float32") for shape in shapes]


def rounded(*arrays, **options):
    Y = attention(*arrays, quantize_inputs=True, **options)
    assert _kernel.native.last_path() == PATH
    return Y


def assert_within(bound, Y, *arrays, **options):
    """Of each head's norm, beside the result in float64."""
    wanted = attention(*(array.astype("float64") for array in arrays), **options)
    errors, norms = (np.linalg.norm(each, axis=(-2, -1)) for each in (Y - wanted, wanted))
    assert (errors <= bound * norms).all(), errors / norms


@pytest.mark.parametrize("depth", [8, 32, 64, 81, 128, 576])
@pytest.mark.parametrize(("queries", "keys"), [(16, 16), (128, 128), (49, 1501)])
def test_normal_data(queries, keys, depth):
    given = operands(queries, keys, depth)
    assert_within(1e-3, rounded(*given), *given)


@pytest.mark.parametrize("size", [3, 10, 30, 42, 60, 300])
@pytest.mark.parametrize("kind", ["all", "channel", "token", "sink"])
def test_outliers_of_every_size(kind, size):
    """The sizes lie on both sides of the one from which scores are found in floats."""
    Q, K, V = operands(100, 300, 64)
    if kind == "all":
        Q *= size
    elif kind == "channel":
        Q[..., 5] += size
        K[..., 5] = size + K[..., 5] / size
    elif kind == "token":
        K[:, ::37] *= size
        V[:, ::29] *= size**2
    else:  # a key that takes most of the weight, and has hardly any value
        Q[..., 0], K[..., 0], K[:, 0, 0] = 8, 0, 4 + np.log(size)
        V[:, 0] /= size**2
    assert_within(3.5e-3, rounded(Q, K, V), Q, K, V)


@pytest.mark.parametrize("gap", np.arange(8, 13, 0.5))
def test_many_small_weights_are_not_lost(gap):
    Q, K, V = np.zeros((16, 8), "float32"), np.zeros((128, 8), "float32"), np.ones((128, 8))
    bias = np.where(np.arange(128), -gap, 0)
    np.testing.assert_allclose(rounded(Q, K, V.astype("float32"), bias=bias), 1, rtol=2.5e-3)


@pytest.mark.parametrize("seed", range(48))
def test_any_options_on_any_threads(seed):
    rng = np.random.default_rng(seed)
    queries, keys = [(20, 1100), (70, 31), (140, 330), (200, 200)][seed % 4]
    depth, value_depth = rng.choice([9, 32, 40, 64], 2)
    Q, K, V = (
        laid_out(rng.standard_normal((2, length, heads, width), "float32").swapaxes(1, 2), rng)
        for length, heads, width in [(queries, 4, depth), (keys, 2, depth), (keys, 2, value_depth)]
    )
    is_finite = random_mask((2, 4, queries, keys), rng)
    options = {
        "mask": laid_out(random_mask((2, 4, queries, keys), rng), rng),
        "bias": np.where(is_finite, rng.standard_normal(is_finite.shape), -np.inf),
        "sinks": rng.standard_normal(4),
        "softcap": 2.0,
        "scale": rng.choice([-0.3, 0, 5]),
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.4}
    if rng.random() < 0.5:
        options |= {"causal": "lower_right", "window": (rng.choice([0, 37, 150, 9999]), 0)}
    alone, shared = (
        on_threads(count, lambda: rounded(Q, K, V, grouped=True, **options)) for count in (1, 24)
    )
    np.testing.assert_array_equal(alone, shared)
    assert_within(3.5e-3, alone, Q, K, V, grouped=True, **options)


def test_more_keys_than_a_thread_keeps():
    given = operands(80, 9000, 128)
    assert_within(1e-3, rounded(*given), *given)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_are_rounded_once(dtype):
    given = [array.astype(DTYPES[dtype]) for array in operands(45, 150)]
    wide = rounded(*(array.astype("float32") for array in given))
    assert rounded(*given).tobytes() == wide.astype(DTYPES[dtype]).tobytes()


@pytest.mark.parametrize("values", [1e-37, 1e-25, 1e-14, 1e20, 1e36, 6e37])
@pytest.mark.parametrize(("q", "k"), [(1, 1), (1e-30, 1e30), (1e17, 1e-17), (1e-25, 1e-25)])
def test_operands_of_any_size(q, k, values):
    given = [
        a * np.float32(size) for a, size in zip(operands(40, 200), (q, k, values), strict=True)
    ]
    assert_within(2e-3, rounded(*given), *given)


@pytest.mark.parametrize("level", [-1e9, np.finfo("float32").min, 1e9])
def test_a_huge_bias_everywhere_gives_the_mean(level):
    Q, K, V = operands(20, 300)
    assert_within(2e-3, rounded(0 * Q, K, V, bias=np.full(300, level)), 0 * Q, K, V)


@pytest.mark.parametrize("garbage", GARBAGE)
@pytest.mark.parametrize("how", ["mask", "causal", "window"])
def test_hidden_tokens_change_no_bit(how, garbage):
    """Their own queries are garbage too, and other queries may see them."""
    Q, K, V = operands(150, 150)
    position = np.arange(150)
    options, is_garbage, is_clean = {
        "mask": ({"mask": position % 7 > 0}, position % 7 == 0, position % 7 > 0),
        "causal": ({"causal": True}, position >= 41, position < 41),
        "window": ({"window": (20, 3)}, position < 51, position >= 71),
    }[how]
    clean = rounded(Q, K, V, **options)
    Q[:, is_garbage] = K[:, is_garbage] = garbage
    V[:, is_garbage] = garbage if np.isfinite(garbage) else 1
    np.testing.assert_array_equal(rounded(Q, K, V, **options)[:, is_clean], clean[:, is_clean])


def test_an_unfilled_cache_may_hold_anything():
    Q, K, V = operands(30, 200)
    mask = (np.arange(200) > 6) & (np.arange(200) < 141)
    clean = rounded(Q, K, V, mask=mask)
    K[:, ~mask] = V[:, ~mask] = np.nan
    np.testing.assert_array_equal(rounded(Q, K, V, mask=mask), clean)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", range(4))
def test_what_is_not_finite_spreads_as_in_floats(operand, value):
    Q, K, V, bias = given = [*operands(70, 200), np.zeros((2, 70, 200), "float32")]
    given[operand][0, 33, 3] = value
    Y, wanted = rounded(Q, K, V, bias=bias), attention(Q, K, V, bias=bias)
    np.testing.assert_allclose(Y, wanted, atol=2e-3)


@pytest.mark.parametrize(("dtype", "queries"), [("float64", 50), ("float32", 1), ("float32", 15)])
def test_calls_that_would_not_gain_ignore_it(dtype, queries):
    given = [array.astype(dtype) for array in operands(queries, 100)]
    np.testing.assert_array_equal(attention(*given, quantize_inputs=True), attention(*given))


def test_gradients_ignore_it():
    Q, K, V = operands(50, 100)
    (Y, pullback), (exact, wanted) = (
        attention_vjp(Q, K, V, quantize_inputs=flag) for flag in (True, False)
    )
    np.testing.assert_array_equal(Y, exact)
    np.testing.assert_equal(pullback(Q), wanted(Q))
