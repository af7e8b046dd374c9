"""`FrozenLinear`."""

import copy
import os
import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from layer_reference import EAGER, WITH_HALVES
from reference import ACTIVATIONS, assert_close, assert_linear, random, widen

from xplinear import FrozenLinear, Linear, explain

STORAGES = [None, "float16", "bfloat16", "int8", "int8_rotated", "int4"]
storages = pytest.mark.parametrize("storage", STORAGES)
# More than one panel of outputs and one int8 group of inputs, and neither a whole number of them.
X, W, b = random((3, 45)), random((70, 45)), random(70)


def frozen(xp, storage=None, weight=W, bias=b, **options):
    return Linear(xp.asarray(weight), xp.asarray(bias), **options).freeze(storage)


def thawed(xp, layer):
    return xp.to_numpy(layer.thaw().weight)


def has_kernel():
    return explain(X, W).route == "kernel"


@storages
def test_it_computes_with_the_thawed_values(xp, storage):
    layer = frozen(xp, storage, activation="tanh")
    assert (layer.in_features, layer.out_features) == (45, 70)
    assert (layer.activation, layer.storage, layer.thaw().activation) == ("tanh", storage, "tanh")
    assert f"storage={storage!r}" in repr(layer)
    assert_close(xp, layer.thaw().bias, b, "float32", bound=0)
    for _ in range(2):  # planned, then cached
        assert_linear(xp, layer(xp.asarray(X)), X, thawed(xp, layer), b, activation="tanh")


@pytest.mark.parametrize("storage", [None, "float16", "bfloat16"])
def test_half_storage_rounds_to_nearest_even(xp, storage):
    weight = W.copy()
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1 + 3 * 2**-11]
    weight[0, :11] = [*ties, 2 - 2**-20, 3e-7, -0.0, 65504, np.inf, -np.inf, np.nan]
    found = thawed(xp, frozen(xp, storage, weight))
    np.testing.assert_array_equal(found, weight.astype(storage or "f4").astype("f4"), strict=True)


@pytest.mark.only(*EAGER, "dask")
@pytest.mark.parametrize(("storage", "bits"), [("float16", 10), ("bfloat16", 7)])
def test_float64_is_rounded_once(xp, storage, bits):
    """Through float32, each would first become a tie, and then go the wrong way."""
    step = 2.0**-bits
    weight = np.array([[1 + step / 2 + 2.0**-40, -(1 + 3 * step / 2 - 2.0**-40), 0, np.inf]])
    found = thawed(xp, frozen(xp, storage, weight, None))
    np.testing.assert_array_equal(found, [[1 + step, -(1 + step), 0, np.inf]])


def test_int8_is_symmetric_and_an_outlier_blurs_only_its_group(xp):
    weight = W.copy()
    weight[:, 0], weight[1] = 1000, 0
    found = thawed(xp, frozen(xp, "int8", weight))
    np.testing.assert_array_equal(thawed(xp, frozen(xp, "int8", -weight)), -found)
    for group in (slice(0, 32), slice(32, 45)):
        step = np.abs(weight[:, group]).max(axis=1, keepdims=True) / 127
        assert (np.abs(found - weight)[:, group] <= 0.5001 * step).all()


@pytest.mark.only(*EAGER)
@storages
@pytest.mark.parametrize(("m", "n"), [(1, 1), (64, 32), (130, 257), (0, 3), (3, 0)])
def test_shapes(xp, storage, m, n):
    weight, bias = random((m, n)), random(m)
    layer = frozen(xp, storage, weight.T, bias[None], layout="in_out")
    roundings = 2**21 if storage == "int4" else 2**17
    kept = assert_close(xp, layer.thaw().weight, weight, "float32", roundings=roundings)
    for leading in [(), (0,), (2, 35)]:
        rows = random((*leading, n))
        assert_linear(xp, layer(xp.asarray(rows)), rows, kept, bias)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(xp, activation):
    layer = frozen(xp, None, bias=None, activation=activation)
    assert_linear(xp, layer(xp.asarray(X)), X, W, activation=activation)


@storages
def test_storage_never_changes_the_results_dtype(xp, storage):
    dtypes = ("bfloat16", "float16", "float64") if xp.name in EAGER else ("float16",)
    for dtype in set(dtypes) & set(xp.dtypes):
        rows, bias = X.astype(dtype), b.astype(dtype)
        layer = frozen(xp, storage, W.astype(dtype), bias)
        kept = thawed(xp, layer)
        holds_them = dtype == "float64" or storage in (None, dtype)
        assert kept.dtype == (dtype if holds_them else "float32")
        assert_linear(xp, layer(xp.asarray(rows)), rows, kept, bias, dtype=dtype)
        wider = "float64" if dtype == "float64" else "float32"
        assert_linear(xp, layer(xp.asarray(X)), X, kept, bias, dtype=wider)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("storage", [None, "int8"])
def test_other_dtypes_of_x(xp, storage):
    layer = frozen(xp, storage)
    for dtype, result in [("int16", "float32"), ("float64", "float64"), ("complex64",) * 2]:
        rows = random((3, 45), dtype)
        assert_linear(xp, layer(xp.asarray(rows)), rows, thawed(xp, layer), b, dtype=result)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("dtype", ["int8", "complex64"])
def test_integer_and_complex_weights_freeze_only_as_they_are(xp, dtype):
    weight = random((70, 45), dtype)
    result = "float32" if dtype == "int8" else dtype
    assert_linear(xp, frozen(xp, None, weight)(xp.asarray(X)), X, weight, b, dtype=result)
    with pytest.raises(TypeError, match=f"{dtype}.*storage=None"):
        frozen(xp, "float16", weight)


@pytest.mark.parametrize(
    ("storage", "value", "words"),
    [
        ("float16", 65520.0, "overflow.*bfloat16"),
        ("bfloat16", 3.4e38, "overflow"),
        ("int8", np.nan, "NaN"),
        ("int8", -np.inf, "infinite"),
        ("int8_rotated", np.nan, "NaN"),
        ("int8_rotated", 2e38, "beyond ±1.7e"),
        ("int4", np.nan, "NaN"),
        ("int4", -6e5, "overflow its float16 scales"),
    ],
)
def test_weights_that_the_storage_cannot_hold(xp, storage, value, words):
    weight = W.copy()
    weight[69, 44] = value
    with pytest.raises(ValueError, match=words):
        frozen(xp, storage, weight)


@pytest.mark.parametrize("storage", STORAGES[1:])
def test_float64_beyond_float32_is_refused(storage):
    with pytest.raises(ValueError, match="beyond" if storage == "int8_rotated" else "overflow"):
        Linear(np.array([[1.0, 1e39]])).freeze(storage)


@pytest.mark.parametrize("size", [1e-30, 3e38])
def test_int8_spans_float32s_range(size):
    weight = np.float32([[size, -size / 2, 0]])
    np.testing.assert_allclose(Linear(weight).freeze("int8").thaw().weight, weight, rtol=0.01)


@pytest.mark.parametrize("storage", ["int2", "q4_0", "float32", np.float16, 8])
def test_unknown_storage(storage):
    with pytest.raises(ValueError, match='None, "float16", "bfloat16", "int8"'):
        Linear(W).freeze(storage)


def test_it_refuses_what_the_layer_refuses(xp):
    layer = frozen(xp)
    layer(xp.asarray(X))
    with pytest.raises(ValueError, match=r"\(45, 3\).*\(70, 45\).*X\.T"):
        layer(xp.asarray(X.T))
    with pytest.raises(TypeError, match="X is None"):
        layer(None)


@pytest.mark.only(*WITH_HALVES)
def test_nbytes(xp):
    sizes = [frozen(xp, storage).nbytes - b.nbytes for storage in STORAGES]
    assert sizes[:3] == [4 * W.size, 2 * W.size, 2 * W.size]
    assert sizes[3:] == [W.size + 70 * 2 * 4, 70 * (64 + 4), 70 * 2 * 18]


@storages
def test_it_owns_its_weights(xp, storage):
    source = Linear(xp.asarray(W.copy()), xp.asarray(b.copy()))
    layer = source.freeze(storage)
    before = xp.to_numpy(layer(xp.asarray(X)))
    for changed in (source, layer.thaw()):
        changed.weight *= 2
        changed.bias *= 2
    np.testing.assert_array_equal(xp.to_numpy(layer(xp.asarray(X))), before)


def test_it_is_immutable():
    layer = Linear(W, b).freeze()
    for name in ("activation", "storage", "weight", "_bias"):
        with pytest.raises(AttributeError, match="thaw"):
            setattr(layer, name, None)
        with pytest.raises(AttributeError, match="thaw"):
            delattr(layer, name)
    with pytest.raises(TypeError, match="freeze"):
        FrozenLinear(W, b)


@pytest.mark.only(*EAGER)
def test_many_threads_share_one_layer(xp):
    layer = frozen(xp, "int8", activation="relu")
    kept = thawed(xp, layer)
    batches = [random((1 + index % 7, 45), seed=index) for index in range(48)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda rows: layer(xp.asarray(rows)), batches))
    for rows, result in zip(batches, results, strict=True):
        assert_linear(xp, result, rows, kept, b, activation="relu")


@pytest.mark.only(*WITH_HALVES)
@storages
def test_pickle_and_deepcopy(xp, storage):
    layer = frozen(xp, storage, activation="tanh")
    for twin in (pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert (repr(twin), twin.nbytes) == (repr(layer), layer.nbytes)
        assert_close(xp, twin(xp.asarray(X)), xp.to_numpy(layer(xp.asarray(X))), "float32", bound=0)


_RELAY = """
import pickle, sys
X, layers = pickle.load(sys.stdin.buffer)
pickle.dump([(layer, layer(X)) for layer in layers], sys.stdout.buffer)
"""


@pytest.mark.only("numpy")
def test_pickles_cross_between_processes_with_and_without_the_kernel(xp):
    # Nothing but the first layer's own pickle tells the other process about ml_dtypes.
    layers = [Linear(W.astype(ml_dtypes.bfloat16)).freeze("int8")]
    layers += [Linear(W).freeze(storage) for storage in STORAGES]
    relayed = subprocess.run(
        [sys.executable, "-c", _RELAY],
        input=pickle.dumps((X, layers)),
        env={**os.environ, "XPLINEAR_KERNEL": "off" if has_kernel() else ""},
        stdout=subprocess.PIPE,
        check=True,
    )
    for layer, (returned, result) in zip(layers, pickle.loads(relayed.stdout), strict=True):
        assert_linear(xp, result, X, layer.thaw().weight)
        np.testing.assert_array_equal(returned(X), layer(X))


@pytest.mark.only("numpy")
@pytest.mark.parametrize("storage", ["float16", "bfloat16", "int8"])
def test_only_the_kernel_avoids_a_wide_copy(xp, storage):
    layer, row = Linear(random((512, 512))).freeze(storage), random(512)
    tracemalloc.start()
    result = layer(row)
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < layer.nbytes / 4
    assert (peak < layer.nbytes / 4) == has_kernel()
    assert_linear(xp, result, row, widen(layer.thaw().weight))
