"""Quantized layers on inputs of unlike size, and all that works on layers with vectors of n."""

import pickle
import tracemalloc

import numpy as np
import pytest
from layer_reference import EAGER, WITH_HALVES
from reference import assert_close, assert_linear, random, widen
from storages import balanced, in_unlike_units, reordered, storages, weights_of, with_vectors

from xplinear import FrozenLinear, Linear, indexed_linear, indexed_linear_vjp

LIMITS = {"int8": 0.03, "int8_rotated": 0.03, "int4": 0.13}
quantized = pytest.mark.parametrize("storage", LIMITS)


def errors(X, W, storage, axis=None):
    Y, expected = Linear(W).freeze(storage, quantize_inputs=True)(X), widen(X) @ widen(W).T
    return np.linalg.norm(Y - expected, axis=axis) / np.linalg.norm(expected, axis=axis)


def is_balanced(W, storage="int8"):
    return "multipliers" in Linear(np.float32(W)).freeze(storage).state_dict()


@storages(LIMITS)
def test_features_in_unlike_units(xp, storage):
    X, W = in_unlike_units(m=200)
    layer = Linear(xp.asarray(W)).freeze(storage, quantize_inputs=True)
    expected = widen(X) @ widen(W).T
    error = np.linalg.norm(xp.to_numpy(layer(xp.asarray(X))) - expected)
    assert error < LIMITS[storage] * np.linalg.norm(expected)
    on_numpy = Linear(W).freeze(storage).state_dict()
    for name in ("multipliers", "centres"):
        np.testing.assert_array_equal(xp.to_numpy(layer.state_dict()[name]), on_numpy[name])


@pytest.mark.only("numpy")
class TestTheRule:
    @pytest.mark.parametrize("m", [1, 2, 3, 5, 8, 33, 1000])
    @pytest.mark.parametrize("n", [24, 256, 700])
    def test_any_shape(self, m, n):
        found = [errors(*in_unlike_units(m, n, 64, seed), "int8_rotated") for seed in range(4)]
        assert max(found) < 0.03

    @quantized
    @pytest.mark.parametrize("column", [0, 0.3, 0.002 * random(300), 0.3 + 0.002 * random(300)])
    def test_a_few_large_inputs_against_columns_that_barely_vary(self, storage, column):
        X, W = random((16, 320)), random((300, 320))
        X[:, 5::80] *= 500
        W[:, 5::80] = np.reshape(column, (-1, 1))
        Y, expected = Linear(W).freeze(storage, quantize_inputs=True)(X), widen(X) @ widen(W).T
        spread = np.linalg.norm(expected - expected.mean(axis=1, keepdims=True))
        assert np.linalg.norm(Y - expected) < LIMITS[storage] * spread

    @quantized
    @pytest.mark.parametrize("size", [1e-30, 1e-8, 100])
    def test_weights_of_any_size(self, storage, size):
        X, W = in_unlike_units()
        assert errors(X, W * np.float32(size), storage) < LIMITS[storage]

    @pytest.mark.parametrize("sizes", [1e-9, 1e-30, np.logspace(-9, -1, 19)[:, None]])
    def test_int4_keeps_weights_under_its_float16_scales(self, sizes):
        W = np.float32(random((19, 256)) * sizes)
        assert errors(random((64, 256)), W, "int4", axis=0).max() < LIMITS["int4"]

    def test_columns_from_the_least_float32_to_nearly_the_largest(self):
        units = np.logspace(-36, 36, 256)
        X, W = np.float32(random((8, 256)) * units), np.float32(random((40, 256)) / units)
        assert errors(X, W, "int8_rotated") < 0.03
        W[:, 0] = 1e-44
        assert np.isfinite(Linear(W).freeze("int8").thaw().weight).all()

    @quantized
    def test_small_and_zero_rows_lose_nothing_to_a_centre(self, storage):
        X, W = in_unlike_units(m=500, rows=64)
        W[:, 7], X[:, 7] = 1, random(64)
        W[3], W[4] = W[3] / 64, 0
        assert not Linear(W).freeze(storage).rows(4).any()
        assert errors(X, np.delete(W, 4, axis=0), storage, axis=0).max() < 2 * LIMITS[storage]

    def test_a_weight_that_the_sample_misses_does_not_blur_its_row(self):
        W = random((1000, 256))
        W[:, :3] *= [0, 1e-6, 1e-3]
        W[1, :3] = 1
        kept = Linear(W).freeze("int8_rotated").thaw().weight
        assert np.all(np.linalg.norm(kept - W, axis=1) < 0.02 * np.linalg.norm(W, axis=1))

    def test_columns_that_are_large_by_their_mean_do_not_raise_their_inputs(self):
        W = random((500, 256))
        W[:, 5::32] += 16
        W[7] = random(256)  # so they cannot be centred
        assert not is_balanced(W)

    @pytest.mark.parametrize(("m", "count", "factor"), [(2, 4, 500), (2, 8, 100), (1, 16, 500)])
    def test_several_small_columns_of_very_few_outputs(self, m, count, factor):
        for seed in range(8):
            X, W = random((64, 256), seed=seed), random((m, 256), seed=seed + 8)
            X[:, :: 256 // count] *= factor
            W[:, :: 256 // count] /= factor
            assert errors(X, W, "int8_rotated") < 0.03

    def test_a_pruned_matrix(self):
        X, W = in_unlike_units(m=2000)
        assert errors(X, W * (random(W.shape, seed=5) > 2), "int8_rotated") < 0.03

    @pytest.mark.parametrize("m", [1, 2, 3, 4, 8, 19, 64, 1000])
    def test_other_layers_keep_no_vectors(self, m):
        rng = np.random.default_rng(m)
        for n in (16, 35, 256, 2048):
            W = rng.standard_normal((m, n))
            rows = 10 ** rng.uniform(-4, 4, (m, 1))
            alike = [W, rng.uniform(-1, 1, W.shape), W * rows, 1 + W / 100, 0 * W, 0 * W + 1]
            assert [is_balanced(each) for each in alike] == [False] * len(alike)

    @pytest.mark.parametrize("m", [2, 3, 5, 16])
    def test_heavy_tails_lose_nothing(self, m):
        for seed in range(20):
            W = random((m, 100), seed=seed) ** 3
            assert np.linalg.norm(
                Linear(W).freeze("int8").thaw().weight - W
            ) < 0.015 * np.linalg.norm(W)

    def test_blocks_and_lone_outliers_are_no_unlike_columns(self):
        W = random((64, 256))
        assert not is_balanced(np.kron(np.diag([1e-3, 1, 1e3, 1]), W[:16, :64]))
        W[[3, 9], [5, 70]] = 1e4
        assert not is_balanced(W)
        assert not is_balanced(np.eye(64))

    @pytest.mark.parametrize("storage", [None, "float16", "bfloat16"])
    def test_floating_storages_need_none(self, storage):
        assert not is_balanced(in_unlike_units()[1], storage)

    @quantized
    @pytest.mark.parametrize("flaw", [np.nan, np.inf, 1e39])
    @pytest.mark.parametrize("row", [0, 1])  # in the sample, and not
    def test_what_a_storage_cannot_hold_is_still_refused(self, storage, flaw, row):
        W = widen(in_unlike_units(m=300)[1])
        W[row, 9] = flaw
        with pytest.raises(ValueError, match="cannot hold"):
            Linear(W).freeze(storage)

    @quantized
    def test_nbytes_counts_the_vectors(self, storage):
        plain = Linear(random((32, 256))).freeze(storage)
        assert Linear(in_unlike_units(32)[1]).freeze(storage).nbytes == plain.nbytes + 8 * 256

    @pytest.mark.measures_memory
    def test_freezing_needs_little_more_than_its_result(self):
        layer = Linear(np.tile(in_unlike_units(64, 4096)[1], (64, 1)))
        tracemalloc.start()
        frozen = layer.freeze("int8")
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak - kept < 15 << 20
        assert frozen.nbytes == 4096 * (4096 * 9 // 8 + 8)


@storages(LIMITS)
def test_thaw_and_rows_are_in_the_callers_terms(xp, storage):
    layer, on_numpy = (balanced(send, storage) for send in (xp.asarray, np.asarray))
    W = weights_of(xp, layer)
    assert (W[:, 1:3] == [0, 0.75]).all()
    np.testing.assert_allclose(W[:, 3], on_numpy.thaw().weight[:, 3], rtol=1e-3)
    np.testing.assert_array_equal(xp.to_numpy(layer.rows([18, 0, 18])), W[[18, 0, 18]])


@with_vectors
@pytest.mark.parametrize("rows", [pytest.param((), marks=pytest.mark.only(*EAGER)), (2, 7)])
def test_products_and_gradients_are_the_thawed_layers(xp, make, rows):
    X, b, dY = random((*rows, 80)), random(24), random((*rows, 24))
    layer = make(xp.asarray, m=24, b=b)
    W = weights_of(xp, layer)
    np.testing.assert_array_equal(xp.to_numpy(layer.rows([5, 1])), W[[5, 1]])
    Y, pullback = layer.vjp(xp.asarray(X))
    assert_linear(xp, Y, X, W, b)
    assert_linear(xp, pullback(xp.asarray(dY))[0], dY, W, layout="in_out")
    layer = make(xp.asarray, m=24, b=b, activation="relu")
    for _ in range(2):  # the second call is planned already
        assert_linear(xp, layer(xp.asarray(X)), X, W, b, activation="relu")


@pytest.mark.only(*EAGER)
def test_half_precision_weights_and_inputs(xp):
    if "float16" in xp.dtypes:
        layer = balanced(lambda W: xp.asarray(W, "float16"))
        for X in (random(80, "float16"), random((12, 80), "float16")):
            assert_linear(xp, layer(xp.asarray(X)), X, weights_of(xp, layer), dtype="float16")
    layer = balanced(lambda W: xp.asarray(W, "float64"))
    assert_linear(
        xp, layer(xp.asarray(widen(random(80)))), widen(random(80)), weights_of(xp, layer)
    )


@with_vectors
def test_a_layer_that_is_decoded_in_runs(xp, make, monkeypatch):
    layer, X, dY = make(xp.asarray, m=40), random((9, 80)), random((9, 40))
    library = layer._weights.arrangement.backend.library
    monkeypatch.setattr(library, "expanded_at_once", lambda device: 16 * 80)
    Y, pullback = layer.vjp(xp.asarray(X))
    assert_linear(xp, Y, X, weights_of(xp, layer))
    assert_linear(xp, pullback(xp.asarray(dY))[0], dY, weights_of(xp, layer), layout="in_out")


@pytest.mark.only(*EAGER, "dask", "mlx")
@with_vectors
def test_experts_with_and_without_vectors(xp, make):
    X, dY, index = random((5, 80)), random((5, 24)), np.int32([1, 0, 1, 1, 0])
    layers = make(xp.asarray, m=24), Linear(xp.asarray(random((24, 80)))).freeze("int8")
    W = widen([weights_of(xp, layer) for layer in layers])[index]
    expected = np.einsum("rn,rmn->rm", X, W)
    for _ in range(2):
        Y = indexed_linear(xp.asarray(X), layers, xp.asarray(index))
        assert_close(xp, Y, expected, "float32", roundings=16)
    _, pullback = indexed_linear_vjp(xp.asarray(X), layers, xp.asarray(index))
    dX = pullback(xp.asarray(dY))[0]
    assert_close(xp, dX, np.einsum("rm,rmn->rn", dY, W), "float32", roundings=16)


@with_vectors
def test_saving_keeps_the_vectors(xp, make):
    layer, X = make(xp.asarray), xp.asarray(random((3, 80)))
    twins = [FrozenLinear.from_state_dict(layer.state_dict("up."), "up.")]
    twins += [pickle.loads(pickle.dumps(layer))] if xp.name in WITH_HALVES else []
    for twin in twins:
        assert twin.nbytes == layer.nbytes
        np.testing.assert_array_equal(xp.to_numpy(twin(X)), xp.to_numpy(layer(X)))


@pytest.mark.only("numpy", "torch")
def test_a_large_loaded_layer_keeps_them_until_it_packs(xp):
    X, W = in_unlike_units(m=2100, n=1000)
    layer, X = Linear(xp.asarray(W)).freeze("int8_rotated"), xp.asarray(X)
    twin = pickle.loads(pickle.dumps(layer))
    np.testing.assert_array_equal(xp.to_numpy(twin(X)), xp.to_numpy(layer(X)))


@pytest.mark.only("dask")
@with_vectors
def test_a_numpy_layer_on_dask_inputs(xp, make):
    layer, X = make(np.asarray), random((6, 80))
    Y = pickle.loads(pickle.dumps(layer(xp.asarray(X))))
    assert_linear(xp, Y, X, layer.thaw().weight)


@pytest.mark.only("numpy", "torch")
def test_a_reordered_layer_takes_the_route_of_a_plain_one(xp):
    X, plain = xp.asarray(random(80)), Linear(xp.asarray(random((24, 80)))).freeze("int8")
    assert reordered(xp.asarray).explain(X).route == plain.explain(X).route


def test_int8_needs_no_balance_where_only_its_groups_differ(xp):
    rng = np.random.default_rng(0)
    levels = rng.integers(-127, 128, (20, 320))
    levels[:, ::32] = rng.choice([-127, 127], (20, 10))
    W = (levels * np.exp2(np.arange(320) // 32 * 3 - 12)).astype("float32")
    layer = Linear(xp.asarray(W)).freeze("int8")
    np.testing.assert_array_equal(xp.to_numpy(layer.thaw().weight), W)
