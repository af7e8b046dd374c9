"""The kernel's attention under masks and biases that hide whole blocks of keys."""

import numpy as np
import pytest

from xplinear import attention, attention_vjp
from xplinear._kernel import native, threads

PATTERNS = ["right", "left", "documents", "causal", "holes", "blind", "none", "all", "scattered"]


def pattern(name, queries, keys, rng):
    i, j = np.ogrid[:queries, :keys]
    position, cut = i * keys // queries, rng.integers(1, keys + 1)
    document = np.cumsum(rng.random(keys) < 4 / keys)
    make = {
        "right": lambda: j < cut,
        "left": lambda: j >= keys - cut,
        "documents": lambda: document[position] == document[j],
        "causal": lambda: j <= position,
        "holes": lambda: (j < 3) | (abs(j - position) < 40) | (j == cut),
        "blind": lambda: i >= rng.integers(queries + 1),
        "none": lambda: False,
        "all": lambda: True,
        "scattered": lambda: rng.random((queries, keys)) < rng.choice([0.002, 0.9]),
    }
    return np.broadcast_to(make[name](), (queries, keys))


def laid_out(array, rng):
    """The same values: contiguous, transposed, reversed or with gaps."""
    return [
        array.copy,
        array.copy,
        lambda: array.mT.copy().mT,
        lambda: array[..., ::-1, ::-1].copy()[..., ::-1, ::-1],
        lambda: np.repeat(array, 2, axis=-1)[..., ::2],
    ][rng.integers(5)]()


def random_mask(shape, rng):
    """Each axis may be one to broadcast."""
    *leading, queries, keys = (n if rng.random() < 0.7 else 1 for n in shape)
    names = rng.choice(PATTERNS, np.prod(leading))
    matrices = [pattern(name, queries, keys, rng) for name in names]
    return np.reshape(matrices, (*leading, queries, keys))


def in_float64(Q, K, V, dY, is_seen, bias, sinks):
    """Y and the gradients of Q, K, V, the scores and the sinks, for two heads to each of K's."""
    Q, dY = Q.astype(float), dY.astype(float)
    K, V = (np.repeat(array.astype(float), 2, axis=1) for array in (K, V))
    scale, sink = Q.shape[-1] ** -0.5, np.exp(sinks.astype(float))[:, None, None]
    P = np.exp(Q @ K.mT * scale + bias) * is_seen
    total = np.maximum(P.sum(axis=-1, keepdims=True) + sink, 1e-300)
    P /= total
    mean = (dY * (Y := P @ V)).sum(axis=-1, keepdims=True)
    dS = P * (dY @ V.mT - mean)
    dK, dV = (d[:, ::2] + d[:, 1::2] for d in (dS.mT @ Q * scale, P.mT @ dY))
    return Y, dS @ K * scale, dK, dV, dS, -(sink / total * mean).sum(axis=(0, 2, 3))


def on_threads(count, compute):
    usual = threads._threads
    native.set_threads(count)
    try:
        return compute()
    finally:
        threads._use(usual)


@pytest.mark.parametrize("seed", range(60))
def test_any_pattern_gives_the_definition_on_any_threads(seed):
    rng = np.random.default_rng(seed)
    queries, keys = [(1, 2300), (3, 900), (20, 1100), (70, 31), (140, 330), (200, 200)][seed % 6]
    dtype, depth = rng.choice(["float32", "float32", "float64"]), rng.choice([5, 16])
    Q, dY, K, V = (
        rng.standard_normal((2, length, heads, depth)).astype(dtype).swapaxes(1, 2)
        for length, heads in 2 * [(queries, 4)] + 2 * [(keys, 2)]
    )
    shape = (2, 4, queries, keys)
    mask, is_finite = random_mask(shape, rng), random_mask(shape, rng)
    terms = rng.standard_normal(is_finite.shape) * rng.integers(2)
    bias = np.where(is_finite, terms, -np.inf).astype(rng.choice(["float16", dtype, "float64"]))
    sinks = rng.standard_normal(4).astype(dtype)
    given = {"mask": laid_out(mask, rng), "bias": laid_out(bias, rng), "sinks": sinks}
    given |= {"window": (120, 0), "causal": "lower_right"}
    for name, chance in {"mask": 0.2, "bias": 0.5, "sinks": 0.5}.items():
        if rng.random() < chance:
            del given[name]
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    is_seen = given.get("mask", True) & (behind >= 0) & (behind <= 120)
    if rng.random() < 0.7:
        del given["window"], given["causal"]
        is_seen = given.get("mask", True)

    def compute():
        Y, pullback = attention_vjp(Q, K, V, grouped=True, **given)
        return attention(Q, K, V, grouped=True, **given), Y, *pullback(dY)

    sinks = given.get("sinks", np.full(4, -np.inf))
    Y, dQ, dK, dV, dS, dsinks = in_float64(Q, K, V, dY, is_seen, given.get("bias", 0), sinks)
    dbias = dS.sum(axis=tuple(a for a in range(4) if bias.shape[a] == 1), keepdims=True)
    wanted = [Y, Y, dQ, dK, dV, dbias if "bias" in given else None]
    wanted += [dsinks] if "sinks" in given else []
    alone, shared = on_threads(1, compute), on_threads(5, compute)
    for found, again, answer in zip(alone, shared, wanted, strict=True):
        np.testing.assert_array_equal(found, again)
        if answer is not None:
            unit = max(np.finfo(dtype).eps * 200, np.finfo(found.dtype).eps)
            np.testing.assert_allclose(found, answer, rtol=0, atol=unit * max(abs(answer).max(), 1))


@pytest.mark.parametrize("queries", [1, 5, 100])
@pytest.mark.parametrize("how", ["row", "rows", "transposed", "bias"])
def test_hidden_blocks_are_not_read(how, queries):
    rng = np.random.default_rng(0)
    Q, K, V = (rng.standard_normal((2, 3, n, 8), "float32") for n in (queries, 1500, 1500))
    is_seen = np.zeros((2, 1, 1, 1500), bool)
    is_seen[0, ..., 77:300] = is_seen[1, ..., :10] = is_seen[1, ..., 1301:1333] = True
    rows = np.repeat(is_seen, queries, axis=-2)
    options = {
        "row": {"mask": is_seen},
        "rows": {"mask": rows},
        "transposed": {"mask": rows.mT.copy().mT},
        "bias": {"bias": np.where(rows, 0, -np.inf)},
    }[how]

    def compute():
        Y, pullback = attention_vjp(Q, K, V, **options)
        return attention(Q, K, V, **options), Y, *pullback(Q)[:3]

    clean = compute()
    K, V = (np.where(is_seen.mT, array, np.float32("nan")) for array in (K, V))
    for found, wanted in zip(compute(), clean, strict=True):
        assert np.isfinite(found).all()
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("queries", [2, 100])
def test_nan_in_a_bias_is_not_taken_for_a_hidden_key(queries):
    Q, K = np.ones((queries, 4), "float32"), np.ones((700, 4), "float32")
    bias = np.full((queries, 700), -np.inf, "float32")
    bias[:, 0], bias[1, 600] = 0, np.nan
    Y = attention(Q, K, K, bias=bias)
    assert np.isnan(Y[1]).all()
    assert (np.delete(Y, 1, axis=0) == 1).all()


def test_any_byte_but_zero_attends():
    rng = np.random.default_rng(0)
    Q, K, V = (rng.standard_normal((n, 4), "float32") for n in (70, 300, 300))
    flags = rng.choice(np.array([1, 2, 128, 255], "uint8"), (70, 300))
    flags[:40, 150:] = 0
    wanted = attention(Q, K, V, mask=flags != 0)
    np.testing.assert_array_equal(attention(Q, K, V, mask=flags.view(bool)), wanted)


def by_distance(row, length):
    """A square matrix whose rows are views of one row, each a step further back."""
    return np.lib.stride_tricks.sliding_window_view(row, length)[::-1]


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_a_window_on_overlapping_rows_takes_linear_memory(name):
    """Two bits for each strip and every key would take 30 GB."""
    length = 2_000_000
    row = np.zeros(2 * length - 1, "float32" if name == "bias" else bool)
    row[length - 2] = 1e4  # so each query takes the value before its own
    Q, V = np.zeros((length, 1), "float32"), np.arange(length, dtype="float32")[:, None]
    Y = attention(Q, Q, V, window=(2, 0), **{name: by_distance(row, length)})
    np.testing.assert_array_equal(Y[1:], V[:-1])
