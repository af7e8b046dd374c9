"""`indexed_linear` and its gradients, on every backend."""

import tracemalloc
import weakref

import indexed_reference as reference
import numpy as np
import pytest
import storages
from indexed_reference import choices, operands
from reference import activate, assert_close, random

from xplinear import Linear, indexed_linear, indexed_linear_vjp

# The leading axes of X, and the index's shape. The last has rows enough for tiles.
ROUTINGS = [((7,), (7,)), ((6, 1), (6, 2)), ((3, 4), (3, 1)), ((), (3,)), ((4,), ())]
ROUTINGS += [((), ()), ((230,), (230,))]
LAYOUTS = ["out_in", "in_out"]


def send(xp, *arrays):
    return [xp.asarray(array) for array in arrays]


def raises_for_its_own_index(xp):
    return xp.name in ("numpy", "torch", "jax", "strict")


@pytest.mark.parametrize(("x_leading", "index_shape"), ROUTINGS)
def test_values_and_gradients(xp, x_leading, index_shape):
    layout = LAYOUTS[len(index_shape) % 2]
    X, W, index, _ = given = operands(x_leading, index_shape, layout=layout)
    Y, pullback = indexed_linear_vjp(*send(xp, *given), layout=layout)
    expected = reference.indexed_linear(*given, layout=layout)
    assert_close(xp, Y, expected, "float32", roundings=8)
    dY = random(expected.shape, seed=1)
    for found, wanted in zip(
        pullback(xp.asarray(dY)), reference.gradients(X, W, index, dY, layout), strict=True
    ):
        assert_close(xp, found, wanted, "float32", roundings=8)


@pytest.mark.parametrize("tokens", [3, 350])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_top_k_with_an_activation(xp, tokens, layout):
    X, W, index, _ = given = operands((tokens, 1), (tokens, 2), layout=layout)
    options = {"activation": "relu", "layout": layout}
    expected = reference.indexed_linear(*given, **options)
    assert_close(xp, indexed_linear(*send(xp, *given), **options), expected, "float32", roundings=8)
    Y, pullback = indexed_linear_vjp(*send(xp, *given), **options)
    assert_close(xp, Y, expected, "float32", roundings=8)
    dY = random(expected.shape, seed=1)
    dX, dW, db = pullback(xp.asarray(dY), wrt=["b"])
    assert dX is dW is None
    wanted = reference.gradients(X, W, index, dY * (expected > 0), layout)[2]
    assert_close(xp, db, wanted, "float32", roundings=8)


@pytest.mark.parametrize("sizes", [(230, 0, 0, 0, 0), (0, 0, 0, 0, 230), (47, 47, 47, 47, 42)])
def test_any_balance_of_rows(xp, sizes):
    X, W, _, b = operands((230,), ())
    index = np.random.default_rng(0).permutation(np.repeat(np.arange(5, dtype="int32"), sizes))
    Y = indexed_linear(*send(xp, X, W, index, b))
    assert_close(xp, Y, reference.indexed_linear(X, W, index, b), "float32", roundings=8)


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "dtype"),
    [
        ("float64", "float32", "float64"),
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float32", "float16", "float32"),
        ("int16", "float32", "float32"),
        ("int8", "int8", None),
        ("complex64", "float32", "complex64"),
    ],
)
def test_dtypes_are_those_of_linear(xp, x_dtype, w_dtype, dtype):
    if not {x_dtype, w_dtype} <= set(xp.dtypes) or not (dtype or xp.multiplies_integers):
        pytest.skip("the library lacks this dtype")
    X, W, b = random((7, 19), x_dtype), random((5, 11, 19), w_dtype), random((5, 11), w_dtype)
    index = choices((7,), 5, "uint8")
    expected = reference.indexed_linear(X, W, index, b)
    Y = indexed_linear(*send(xp, X, W, index, b))
    assert_close(xp, Y, expected, dtype or xp.default_integer, roundings=8)
    if dtype not in (None, "complex64"):
        Y, pullback = indexed_linear_vjp(*send(xp, X, W, index, b))
        dY = random(expected.shape, dtype)
        dX, dW, db = pullback(xp.asarray(dY))
        _, wanted_dW, wanted_db = reference.gradients(X, W, index, dY)
        assert (dX is None) == (x_dtype == "int16")
        assert_close(xp, dW, wanted_dW, w_dtype)
        assert_close(xp, db, wanted_db, w_dtype)


@pytest.mark.parametrize(("rows", "n", "m"), [(0, 3, 2), (4, 0, 2), (4, 3, 0)])
def test_empty_axes(xp, rows, n, m):
    given = operands((rows,), (rows,), 2, n, m)
    Y, pullback = indexed_linear_vjp(*send(xp, *given))
    assert_close(xp, Y, reference.indexed_linear(*given), "float32")
    dX, dW, _ = map(xp.to_numpy, pullback(Y))
    assert (dX.shape, dW.shape) == ((rows, n), (2, m, n))
    assert not dX.any()
    assert not dW.any()


def test_strides_do_not_matter(xp):
    X, W = random((38, 40)).T[::2, ::-2], random((19, 10, 22)).transpose(1, 2, 0)[::-2, ::2]
    index, b = choices((40,), 5, "int64")[::-2], random((11, 5)).T
    for rows in (20, 4):
        Y = indexed_linear(*send(xp, X[:rows], W, index[:rows], b))
        expected = reference.indexed_linear(X[:rows], W, index[:rows], b)
        assert_close(xp, Y, expected, "float32", roundings=8)


@pytest.mark.parametrize("rows", [7, 230])
def test_nan_stays_with_its_own_row_and_expert(xp, rows):
    X, W, _, b = operands((rows,), ())
    index = np.arange(rows, dtype="int32") % 4
    X[0], W[4], b[4] = np.nan, np.nan, np.nan
    Y, pullback = indexed_linear_vjp(*send(xp, X, W, index, b))
    assert_close(xp, Y, reference.indexed_linear(X, W, index, b), "float32", roundings=8)
    dX, dW, db = map(xp.to_numpy, pullback(xp.asarray(random((rows, 11)))))
    assert np.isfinite(dX).all()
    assert np.isfinite(dW[1:]).all()
    assert not dW[4].any()
    assert not db[4].any()


@pytest.mark.parametrize("rows", [7, 230])
@pytest.mark.parametrize("wrong", [-1, 5, 2**31 - 1])
def test_an_index_out_of_range(xp, rows, wrong):
    X, W, index, b = operands((rows,), (rows,))
    expected = reference.indexed_linear(X, W, index, b, activation="relu")
    index[2], expected[2] = wrong, np.nan
    message = f"index holds {wrong}, which is out of range for 5 experts"
    with pytest.raises(IndexError, match=message):
        indexed_linear(*send(xp, X, W), index.tolist())
    if raises_for_its_own_index(xp):
        with pytest.raises(IndexError, match=message):
            indexed_linear(*send(xp, X, W, index, b))
        return
    Y = indexed_linear(*send(xp, X, W, index, b), activation="relu")
    assert_close(xp, Y, expected, "float32", roundings=8)
    dY, others = random(expected.shape), np.arange(rows) != 2
    dW = indexed_linear_vjp(*send(xp, X, W, index))[1](xp.asarray(dY), wrt=["W"])[1]
    wanted = reference.gradients(X[others], W, index[others], dY[others])[1]
    assert_close(xp, dW, wanted, "float32", roundings=8)


def assert_like_each_layer(xp, layers, tokens=9):
    thawed = [layer.thaw() for layer in layers]
    W = np.stack([xp.to_numpy(layer.weight) for layer in thawed])
    b = np.stack([np.zeros(19) if t.bias is None else xp.to_numpy(t.bias) for t in thawed])
    X, index = random((tokens, 1, 256)), choices((tokens, 2), len(layers))
    Z = reference.indexed_linear(X, W, index, b)
    expected = activate(Z, layers[0].activation)
    Y = indexed_linear(xp.asarray(X), layers, xp.asarray(index))
    assert_close(xp, Y, expected, "float32", roundings=16)
    Y, pullback = indexed_linear_vjp(xp.asarray(X), layers, xp.asarray(index))
    dY = random(Z.shape)
    dX, dW, db = pullback(xp.asarray(dY))
    assert dW is db is None
    dZ = dY * (Z > 0) if layers[0].activation else dY
    assert_close(xp, dX, reference.gradients(X, W, index, dZ)[0], "float32", roundings=16)


def test_frozen_layers_of_mixed_storage(xp):
    biases = [random(19, seed=1), None, random(19, seed=2)]
    layers = [
        storages.layer_of(xp.asarray, storage, b=b, activation="relu")
        for storage, b in zip([None, "int8", "q4_k"], biases, strict=True)
    ]
    assert_like_each_layer(xp, tuple(layers))


@pytest.mark.only("numpy")
def test_frozen_layers_of_every_storage(xp):
    layers = [storages.layer_of(xp.asarray, storage) for storage in storages.EVERY]
    assert_like_each_layer(xp, layers, tokens=90)


@pytest.mark.only("numpy", "torch")
def test_a_few_choices_among_many_frozen_layers(xp):
    W, b, X = random((40, 3, 5)), random((40, 3), seed=1), random((2, 1, 5), seed=2)

    def layers_of(weights):
        return [Linear(*send(xp, *pair)).freeze() for pair in zip(weights, b, strict=True)]

    def check(layers, weights, index):
        index = np.array(index, np.int32)
        Y = indexed_linear(xp.asarray(X), layers, xp.asarray(index))
        assert_close(xp, Y, reference.indexed_linear(X, weights, index, b), Y_dtype)

    layers, Y_dtype = layers_of(W), "float32"
    for index in ([[39, 0], [7, 8]], [[5, 5], [1, 5]], [[2, 3], [3, 2]]):
        check(layers, W, index)
    with pytest.raises(IndexError, match="40 experts"):
        check(layers, W, [[0, 1], [2, 40]])
    with pytest.raises(IndexError, match="holds -1"):
        check(layers, W, [[0, 1], [2, -1]])
    # A layer that no row chooses still counts, also at the address of one that was dropped.
    del layers[30]
    layers.insert(30, layers_of(W.astype(np.float64))[30])
    Y_dtype = "float64"
    for _ in range(2):
        check(layers, W, [[0, 1], [2, 3]])
    layers[30] = Linear(xp.asarray(W[0, :2])).freeze()
    with pytest.raises(ValueError, match=r"W\[30\]"):
        check(layers, W, [[0, 1], [2, 3]])


@pytest.mark.only("numpy")
def test_remembering_layers_does_not_keep_them_alive(xp):
    layers = tuple(frozen() for _ in range(40))
    for _ in range(2):
        indexed_linear(np.ones((1, 4), np.float32), layers, np.array([3]))
    reference_to_one = weakref.ref(layers[3])
    del layers
    assert reference_to_one() is None


@pytest.mark.only("numpy", "torch")
@pytest.mark.parametrize("rows", [5, 300])
def test_far_more_experts_than_rows(xp, rows):
    X, W, b = random((rows, 2)), random((70_000, 1, 2), seed=1), random((70_000, 1), seed=2)
    index = np.random.default_rng(0).integers(0, 70, rows) * 1013
    Y = indexed_linear(*send(xp, X, W, index, b))
    assert_close(xp, Y, np.einsum("rn,rmn->rm", X, W[index]) + b[index], "float32")


def test_lists_and_numbers_serve():
    W = [[[1.0, 0.0]], [[0.0, 2.0]]]
    assert indexed_linear([[3, 4], [5, 6]], W, [1, 0]).tolist() == [[8], [5]]
    assert indexed_linear([3, 4], W, 1, [[0], [1]]).tolist() == [9]
    assert indexed_linear(np.ones((0, 2)), W, []).shape == (0, 1)


@pytest.mark.only("numpy", "strict")
def test_no_matrix_is_copied_for_each_row(xp):
    given = send(xp, *operands((2000,), (2000,), 4, 64, 64))
    indexed_linear_vjp(*given)
    tracemalloc.start()
    Y, pullback = indexed_linear_vjp(*given)
    pullback(Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2000 * 64 * 64 * 4 / 4


def frozen(m=3, n=4, **options):
    return Linear.init(n, m, rng=0, **options).freeze()


X, W, INDEX = np.ones((6, 4)), np.ones((2, 3, 4)), np.zeros(6, int)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, W[0], INDEX), {}, ValueError, "For one matrix use linear"),
        ((X, W[:0], INDEX), {}, ValueError, "no expert to choose"),
        ((X, W.swapaxes(1, 2), INDEX), {}, ValueError, 'pass layout="in_out"'),
        ((X[0, 0], W, 0), {}, ValueError, "X is 0-D"),
        ((X, W, np.zeros((6, 2), int)), {}, ValueError, r"pass X\[\.\.\., None, :\]"),
        ((np.ones((6, 5, 4)), W, INDEX), {}, ValueError, r"pass index\[\.\.\., None\]"),
        ((X, W, INDEX[:5]), {}, ValueError, "does not broadcast"),
        ((X, W, INDEX * 1.0), {}, TypeError, "must hold integers"),
        ((X, W, INDEX > 0), {}, TypeError, "must hold integers"),
        ((X, W, None), {}, TypeError, "index is None"),
        ((X, W, INDEX, np.ones(3)), {}, ValueError, r"broadcast_to\(b, \(2, 3\)\)"),
        ((X, W, INDEX, 1.0), {}, ValueError, "a row for each expert"),
        ((X, W, INDEX, np.ones((3, 2))), {}, ValueError, r"Pass b\.T"),
        ((X, W, INDEX), {"activation": "swish"}, ValueError, "Valid values"),
        ((X, W, INDEX), {"layout": []}, ValueError, "Valid values"),
        ((X, frozen(), INDEX), {}, TypeError, "Pass a tuple"),
        ((X, (frozen(), frozen().thaw()), INDEX), {}, TypeError, r"W\[1\] is a Linear"),
        ((X, (frozen(), frozen(m=5)), INDEX), {}, ValueError, "must have one shape"),
        ((X, (frozen(), frozen(activation="relu")), INDEX), {}, ValueError, "one activation"),
        ((X, (frozen(n=5),), INDEX), {}, ValueError, "1 experts that take 5"),
        ((X, (frozen(),), INDEX, np.ones((1, 3))), {}, TypeError, "their own biases"),
        ((X, (frozen(),), INDEX), {"activation": "relu"}, ValueError, "bring their own"),
        ((X, (frozen(),), INDEX), {"layout": "in_out"}, ValueError, "know their own"),
        ((X, (frozen(),), INDEX + 1), {}, IndexError, "out of range for 1 experts"),
    ],
)
def test_refusals(arguments, options, error, message):
    for function in (indexed_linear, indexed_linear_vjp):
        with pytest.raises(error, match=message):
            function(*arguments, **options)


def test_gradients_need_real_operands():
    with pytest.raises(TypeError, match="not defined for complex"):
        indexed_linear_vjp(X * 1j, W, INDEX)


@pytest.mark.parametrize("wrong", [7, -1])
def test_an_integer_result_refuses_an_index_out_of_range(xp, wrong):
    if not xp.multiplies_integers:
        pytest.skip("this device has no integer product")
    X, W = xp.asarray(np.ones((2, 3), "int32")), xp.asarray(np.ones((2, 4, 3), "int32"))
    index = xp.asarray(np.int32([0, wrong]))
    with pytest.raises(IndexError, match=f"index holds {wrong}"):
        xp.to_numpy(indexed_linear(X, W, index))
    layers = (Linear(W[0, ...]).freeze(),) * 2
    with pytest.raises(IndexError, match=f"index holds {wrong}"):
        xp.to_numpy(indexed_linear(X, layers, index))
