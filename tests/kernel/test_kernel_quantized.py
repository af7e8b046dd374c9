"""Quantized weights in the kernel: packing, decoding, and products in floats and in integers."""

import numpy as np
import pytest
from binding import DTYPES, FLOATING, PANEL_FORMATS, aligned_zeros, packed, random_parts
from quantized import GROUPED, KINDS, ROTATION, Quantized, quantized

from xplinear import Linear
from xplinear._kernel import ISA, native

pytestmark = pytest.mark.numerical
every_kind = pytest.mark.parametrize("kind", KINDS, ids=str)


@pytest.fixture(params=native.instruction_sets())
def every_integer_set(request):
    native.select(request.param)
    yield
    native.select(ISA)


@pytest.fixture
def threads():
    before = native.get_threads()
    yield native.set_threads
    native.set_threads(before)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def error(Y, expected):
    return np.linalg.norm(Y.astype(np.float64) - expected) / np.linalg.norm(expected)


def in_float32(W):
    return Quantized("float32", [W], W, packed("float32", *W.shape, [W]))


@every_kind
def test_any_bytes_come_back_and_decode_as_the_oracle_does(kind):
    rng = np.random.default_rng(KINDS.index(kind))
    for _ in range(4):
        w = quantized(kind, int(rng.integers(1, 100)), int(rng.integers(1, 700)), rng, sane=False)
        m, n = w.W.shape
        first = int(rng.integers(m))
        parts = [np.empty_like(part[first:]) for part in w.parts]
        native.unpack(w.format, w.packed, m, n, first, *parts)
        for part, given in zip(parts, w.parts, strict=True):
            assert part.tobytes() == given[first:].tobytes()
        # The oracle overflows in a product that the kernel fuses with its sum.
        finite = np.isfinite(w.W)
        np.testing.assert_allclose(w.look_up(np.arange(m))[finite], w.W[finite], 2e-7, 2e-45)
        for rows, rounds in (1, 0), (7, 0), (1, 1), (13, 1):
            Y = w.multiply(normal(rows, n), rounds=rounds)
            assert not np.isfinite(Y[:, np.isnan(w.look_up(np.arange(m))).all(axis=1)]).any()


@every_kind
def test_rows_are_packed_in_any_runs_and_strides(kind):
    w = quantized(kind, 77, 530)
    again = aligned_zeros(len(w.packed))
    for first, end in (40, 77), (0, 3), (3, 40):
        parts = [np.asfortranarray(part[first:end]) for part in w.parts]
        native.pack(w.format, again, *w.W.shape, first, *parts)
    assert np.array_equal(again, w.packed)


@pytest.mark.parametrize("kind", ["q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k"])
def test_the_common_types_stay_compact(kind):
    w = quantized(kind, 64, 768)
    assert len(w.packed) - 64 <= 1.03 * w.parts[0].nbytes


@every_kind
@pytest.mark.parametrize("n", [608, 77])
def test_float_arithmetic_has_the_bits_of_the_decoded_weights(kind, n):
    w = quantized(kind, 109, n)
    m, n = w.W.shape
    X, b = normal(50, n), normal(m)
    decoded = w.look_up(np.arange(m))
    np.testing.assert_allclose(decoded, w.W, 0 if isinstance(kind, str) else 2e-7)
    expected = in_float32(decoded).multiply(X, b, activation="silu")
    if kind not in GROUPED:  # X is rotated instead of the weights
        rotated = w.multiply(X, b, activation="silu")
        assert error(rotated, expected) < 1e-6
        expected = rotated
    for rows in 1, 2, 3, 4, 5, 50:
        assert np.array_equal(w.multiply(X[:rows], b, activation="silu"), expected[:rows])
        streams = rows <= 4 and (n % 32 == 0 or kind not in GROUPED)
        assert native.last_path() == ("levels" if streams else "staged")
    exact = X.astype(np.float64) @ decoded.T.astype(np.float64)
    assert error(w.multiply(X.astype(np.float64), y="float64", rounds=1), exact) < 1e-14


@every_kind
@pytest.mark.parametrize("n", [608, 77])
@pytest.mark.usefixtures("every_integer_set")
def test_rounded_inputs_add_about_one_percent_whatever_the_batch(kind, n, threads):
    w = quantized(kind, 109, n)
    X = normal(301, w.W.shape[1])
    threads(1)
    whole = w.multiply(X, rounds=1)
    assert native.last_path() == "integer"
    assert 1e-3 < error(whole, X.astype(np.float64) @ w.W.T) < (8e-3 if kind in GROUPED else 0.012)
    threads(3)
    for rows in *range(1, 14), 150, 301:
        assert np.array_equal(w.multiply(X[-rows:], rounds=1), whole[-rows:])


@pytest.mark.parametrize("kind", GROUPED, ids=str)
@pytest.mark.parametrize("fill", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.usefixtures("every_integer_set")
def test_the_largest_levels_and_inputs_do_not_saturate(kind, fill):
    w = quantized(kind, 33, 256, fill=fill)
    patterns = [[1], [-1], [1, -1], [1, 0], [0, -1], [1, 1, -1, -1], [1, -1, -1, -1]]
    X = np.array([np.resize(pattern, 256) for pattern in patterns * 2], np.float32)
    exact, bound = X.astype(np.float64) @ w.W.T, 0.01 * np.abs(w.W).sum(axis=1)
    assert (np.abs(w.multiply(X, rounds=1) - exact) <= bound).all()
    assert (np.abs(w.multiply(X[:7], rounds=1) - exact[:7]) <= bound).all()


@pytest.mark.parametrize("fill", [0x7F, 0x80])
@pytest.mark.usefixtures("every_integer_set")
def test_nor_do_those_that_rotate_into_the_largest(fill):
    w = quantized("int8_rotated", 33, 66_560, fill=fill)  # a whole row's sum would overflow int32
    patterns = [[1], [-1], [1, -1], [1, 0], [0, -1], [1, 1, -1, -1], [1, -1, -1, -1]]
    X = np.array([np.tile(ROTATION @ np.resize(p, 64), 1040) for p in patterns], np.float32)
    exact = X.astype(np.float64) @ w.W.T
    bound = 0.01 * np.abs(X).max() * np.abs(w.W).sum(axis=1)
    assert (np.abs(w.multiply(X, rounds=1) - exact) <= bound).all()
    assert error(w.multiply(X[:2], rounds=1), exact[:2]) < 0.01


@pytest.mark.parametrize("n", [64, 384, 1000, 4096])
@pytest.mark.usefixtures("every_integer_set")
def test_rotating_spreads_outliers(n):
    layer = Linear(normal(96, n)).freeze("int8_rotated", quantize_inputs=True)
    W, X = layer.thaw().weight.astype(np.float64), normal(200, n)
    assert 1e-3 < error(layer(X), X @ W.T) < 0.012
    scattered = np.where(np.random.default_rng(n).random(X.shape) < 0.01, 20 * X, X)
    X[:, ::100] *= 20
    for each in X, scattered, np.ones_like(X), 10 + normal(200, n):
        assert error(layer(each), each @ W.T) < 0.02


@pytest.mark.parametrize("kind", ["q4_0", "q4_k", "q6_k", "q8_0", "int8_rotated"])
@pytest.mark.parametrize("rounds", [0, 1])
@pytest.mark.usefixtures("every_integer_set")
def test_special_rows_stay_to_themselves(kind, rounds):
    w = quantized(kind, 40, 512)
    X = normal(7, 512)
    X[0, 3], X[1, 300], X[2, 511], X[3] = np.nan, np.inf, -np.inf, 0
    X[4] *= 1e-30
    X[5] *= 1e30
    Y = w.multiply(X, rounds=rounds)
    assert not np.isfinite(Y[:3]).any()
    assert not Y[3].any()
    for row in 4, 5, 6:
        assert error(Y[row], X[row].astype(np.float64) @ w.W.T) < 0.015


@pytest.mark.parametrize("dtype", FLOATING)
@pytest.mark.parametrize("rounds", [0, 1])
@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("kind", ["q4_1", "int8_rotated"])
def test_dtypes_strides_bias_and_activation(kind, dtype, rounds, rows):
    w = quantized(kind, 70, 96)
    X, b = normal(192, 2, rows).astype(DTYPES[dtype]).T[:, ::-1, ::2], normal(rows, 2, 70)
    Z = w.multiply(np.ascontiguousarray(X, np.float32), rounds=rounds)
    y = "float32" if dtype == "float64" else dtype
    for bias in b, b[0, 0]:
        Y = w.multiply(X, bias, y=y, activation="relu", rounds=rounds)
        assert np.array_equal(Y, np.maximum(Z + bias, 0).astype(DTYPES[y]))


@pytest.mark.parametrize("rounds", [0, 1])
@pytest.mark.parametrize("kind", ["q4_k", "int8_rotated"])
def test_rows_longer_than_a_fold(kind, rounds):
    w = quantized(kind, 35, 67 * 256)
    X = normal(30, 67 * 256)
    Y = w.multiply(X, rounds=rounds)
    rounded = 8e-3 if kind in GROUPED else 0.012
    assert error(Y, X.astype(np.float64) @ w.W.T) < (rounded if rounds else 1e-6)
    assert np.array_equal(w.multiply(X[:2], rounds=rounds), Y[:2])


def any_weights(kind, m, n):
    if kind in KINDS:
        return quantized(kind, m, n)
    parts, W = random_parts(kind, m, n)
    return Quantized(kind, parts, W, packed(kind, m, n, parts))


@pytest.mark.parametrize("kind", [*KINDS, *PANEL_FORMATS], ids=str)
def test_the_transposed_product_and_chosen_rows(kind):
    w = any_weights(kind, 651, 333)
    for rows, dtype in (1, "float32"), (50, "float32"), (3, "float64"):
        dZ = normal(rows, 651).astype(dtype)
        dX = w.multiply(dZ, y=dtype, transposed=1, rounds=1)
        assert native.last_path() == "staged"
        assert error(dX, dZ.astype(np.float64) @ w.W) < 1e-6
    indices = np.r_[650, 0, 0, 17, 60:140, 5, 4][::-1].copy()[::-1]
    for dtype in FLOATING:
        expected = w.look_up(np.arange(651))[indices]
        assert np.array_equal(w.look_up(indices, dtype), expected.astype(DTYPES[dtype]))
    np.testing.assert_allclose(expected, w.W[indices], 2e-7)


def test_what_does_not_fit_is_refused():
    w = quantized(("affine4", 32, 8, 1), 40, 64)
    for index in -1, 40:
        with pytest.raises(ValueError, match="outside the weights"):
            w.look_up(np.array([0, index]))
    changes = {"group": 24}, {"group": -16}, {"zero": 1 << 40}, {"has_offsets": 2}
    others = "affine4", "q4_k", {"name": "q4_0", "group": 32}, {"name": "float32", "zero": 1}
    for bad in (*(w.format | change for change in changes), *others):
        with pytest.raises(ValueError, match="parameters do not suit"):
            native.packed_size(bad, 40, 64)
    with pytest.raises(ValueError, match="number of parts"):
        native.pack(w.format, w.packed, 40, 64, 0, *w.parts[:2])
    with pytest.raises(ValueError, match=r"offsets are not \(40, 2\)"):
        native.pack(w.format, w.packed, 40, 64, 0, *w.parts[:2], w.parts[2][:, :1])
    with pytest.raises(ValueError, match="packed_size"):
        w._replace(format=w.format | {"group": 16}).multiply(normal(1, 64))
    with pytest.raises(ValueError, match="packed_size"):
        w.multiply(normal(1, 96), rounds=1)


def balanced(w):
    """The same stored weights under multipliers and centres, and the weights that they then are."""
    n = w.W.shape[1]
    rng = np.random.default_rng(n)
    balance = np.zeros((2, -(-n // 64) * 64), np.float32)
    balance[:, :n] = np.exp2(rng.integers(-9, 9, n)) * (np.arange(n) != 1), 0.01 * normal(n)
    balance[1] *= balance[0] + (np.arange(balance.shape[1]) == 1)
    memory = aligned_zeros(len(w.packed) + balance.nbytes)
    memory[:] = np.r_[w.packed, balance.ravel().view(np.uint8)]
    W = w.look_up(np.arange(len(w.W))) * balance[0, :n] + balance[1, :n]
    named = (w.format if isinstance(w.format, dict) else {"name": w.format}) | {"is_balanced": True}
    return Quantized(named, w.parts, W, memory), np.maximum(balance[0, :n], 2**-9)


BALANCED = ["int8", "int8_rotated", "q4_0", ("affine8", 32, 0, 0)]


@pytest.mark.parametrize("kind", BALANCED, ids=str)
@pytest.mark.parametrize(("m", "n"), [(1, 9), (3, 70), (20, 96), (109, 77), (70, 8300)])
def test_balanced_weights_are_in_the_callers_terms(kind, m, n, threads):
    w, sizes = balanced(any_weights(kind, m, n))
    X, b, dZ = normal(70, n) / sizes, normal(70, m), normal(5, m)
    exact = X.astype(np.float64) @ w.W.T + b
    assert np.array_equal(w.look_up(np.arange(m)), w.W)
    assert np.array_equal(w.look_up(np.arange(m), "float64"), w.W)
    assert error(w.multiply(dZ, transposed=1), dZ.astype(np.float64) @ w.W) < 1e-6
    assert error(w.multiply(X.astype(np.float64), b, y="float64"), exact) < 1e-14
    for rounds, most in (0, 1e-6), (1, 0.012):
        threads(1)
        whole = w.multiply(X, b, rounds=rounds)
        assert error(whole, exact) < most
        threads(3)
        for rows in 1, 3, 7, 40, 70:
            assert np.array_equal(w.multiply(X[:rows], b[:rows], rounds=rounds), whole[:rows])


@pytest.mark.parametrize("kind", BALANCED, ids=str)
def test_an_infinity_keeps_its_sign_where_x_is_rotated_or_balanced(kind):
    w, _ = balanced(any_weights(kind, 40, 130))
    X, b = normal(9, 130), normal(9, 40)
    X[2, 1], X[3, 77], X[8, 129], X[6, 5] = np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        exact = (X[:, None].astype(np.float64) * w.W).sum(axis=2) + b
    np.testing.assert_allclose(w.multiply(X, b), exact, atol=1e-2)


def test_more_rows_than_are_adapted_at_once():
    w = quantized("int8_rotated", 32, 4096)
    X, b = normal(3, 200, 4096), normal(200, 32)
    assert error(w.multiply(X, b), X.astype(np.float64) @ w.W.T + b) < 1e-6


@pytest.mark.parametrize("kind", ["q4_k", "q8_0", "int8_rotated"])
@pytest.mark.usefixtures("every_integer_set")
def test_tiny_rows_are_rounded_as_well_as_any(kind):
    w = quantized(kind, 128, 512)
    X = normal(8, 512) * np.float32([[1e-19, 1e-30, 1, 1e-35, 1e-37, 1e-38, 1e-39, 1e-37]]).T
    X[7, :300] = 0
    for y, x in zip(w.multiply(X, rounds=1), X, strict=True):
        assert error(y, x.astype(np.float64) @ w.W.T) < 0.015


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("kind", ["q4_0", "int8_rotated"])
@pytest.mark.usefixtures("every_integer_set")
def test_the_cheaper_gelu_beside_rounded_inputs(kind, activation):
    extremes = [np.inf, -np.inf, np.nan, 3e38, -3e38, 0, 1e-6, -1e-6, 1e-30]
    z = np.float32([*extremes, *np.linspace(-9, 9, 4000)])
    w, X = quantized(kind, len(z), 64), np.zeros((7, 64), np.float32)
    exact = w.multiply(X, z, activation=activation)
    Y = w.multiply(X, z, activation=activation, rounds=1)
    np.testing.assert_allclose(Y, exact, rtol=0, atol=2e-5)
    np.testing.assert_allclose(Y[:, : len(extremes)], exact[:, : len(extremes)], rtol=1e-5)
    assert np.array_equal(
        w.multiply(X, np.tile(z, (7, 1)), activation=activation, rounds=1), Y, equal_nan=True
    )


@every_kind
@pytest.mark.parametrize("m", [1, 2, 7, 16])
def test_few_outputs_hold_no_empty_band_and_keep_their_bits_in_any_batch(kind, m):
    w = quantized(kind, m, 1100)
    assert len(w.packed) - 128 <= 1.55 * native.packed_size(w.format, 32, w.W.shape[1]) * m / 32
    decoded = w.look_up(np.arange(m))
    np.testing.assert_allclose(decoded, w.W, 0 if isinstance(kind, str) else 2e-7)
    X, dZ = normal(70, w.W.shape[1]), normal(3, m)
    assert error(w.multiply(dZ, transposed=1), dZ.astype(np.float64) @ w.W) < 1e-6
    whole = w.multiply(X, rounds=1)
    assert error(whole, X.astype(np.float64) @ w.W.T) < 1e-6
    for part in X[:1], X[:5], np.asfortranarray(X[:67]):
        assert np.array_equal(w.multiply(part, rounds=1), whole[: len(part)])
