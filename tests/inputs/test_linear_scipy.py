"""`scipy.sparse` operands."""

import pickle
import tracemalloc

import numpy as np
import pytest
from reference import ACTIVATIONS, assert_close, assert_linear, random
from scipy import sparse

from xplinear import explain, linear

FORMATS = ("csr", "csc", "coo", "bsr", "dia", "dok", "lil")
CLASSES = [getattr(sparse, f"{name}_{kind}") for name in FORMATS for kind in ("array", "matrix")]
only_numpy = pytest.mark.only("numpy")


def thin(shape, dtype="float32"):
    return random(shape, dtype) * (random(shape, seed=1) > 0)


def check(xp, X, W, b=None, **options):
    result = linear(X, W, b, **{name: options[name] for name in options.keys() - {"dtype"}})
    assert type(result) is np.ndarray
    dense = [operand.toarray() if sparse.issparse(operand) else operand for operand in (X, W)]
    assert_linear(xp, result, *dense, b, **options)


@only_numpy
@pytest.mark.parametrize("kind", CLASSES)
def test_every_format_in_every_position(xp, kind):
    for rows, m in [(4, 5), (1, 1), (1, 5), (4, 1)]:
        X, W, b = thin((rows, 6)), thin((m, 6)), random(m)
        check(xp, kind(X), W, b)
        check(xp, X, kind(W), b)
        check(xp, kind(X), kind(W), b)
        check(xp, X, kind(W.T), b, layout="in_out")
        check(xp, kind(X), W[0], 0.5)
        check(xp, X[0], kind(W), b)
        check(xp, np.stack([X, -X]), kind(W), b)


@only_numpy
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_every_bias_and_activation(xp, activation):
    X, W = sparse.csr_array(thin((4, 6))), random((5, 6))
    for b in (None, 2, random(()), random((1, 5)), random((4, 5)), random(5, "int8")):
        check(xp, X, W, b, activation=activation)


@only_numpy
@pytest.mark.parametrize(
    ("x", "w", "dtype"),
    [
        ("bool", "bool", "int64"),
        ("int8", "int8", "int64"),
        ("int64", "float32", "float32"),
        ("int8", "float16", "float16"),
        ("bool", "bfloat16", "bfloat16"),
        ("float32", "float16", "float32"),
        ("float64", "complex64", "complex128"),
    ],
)
def test_the_dtype_table(xp, x, w, dtype):
    check(xp, sparse.csr_array(thin((4, 200), x)), random((5, 200), w), 3, dtype=dtype)


@only_numpy
def test_other_ranks_and_empty_axes(xp):
    W, b = thin((5, 6)), random(5)
    check(xp, sparse.csr_array(thin(6)), W, b)
    check(xp, sparse.coo_array(thin((2, 4, 6))), W, b)
    check(xp, random((4, 6)), sparse.coo_array(W[0]), 1.0)
    check(xp, sparse.coo_array(W[1]), sparse.coo_array(W[0]), activation="tanh")
    check(xp, sparse.csr_array(thin((0, 6))), W, b)
    check(xp, sparse.csr_array(thin((4, 0))), W[:, :0], b)
    check(xp, sparse.csr_array(thin((4, 6))), W[:0], b[:0])
    check(xp, sparse.csr_array(thin((4, 6))), W.tolist(), b.tolist())


@only_numpy
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_duplicate_entries_add_up_and_stay_as_they_are(xp, dtype):
    X = sparse.csr_array((np.array([1, 2, 3], dtype), [1, 0, 1], [0, 3]), shape=(1, 2))
    before = pickle.dumps((X.data, X.indices, X.indptr))
    assert_close(xp, linear(X, np.array([1, 10], "float32")), [42], "float32")
    assert pickle.dumps((X.data, X.indices, X.indptr)) == before


@pytest.mark.parametrize("position", [0, 1])
def test_the_operand_is_not_densified(position):
    operands = [np.ones((2, 20_000)), np.ones((2, 20_000))]
    operands[position] = sparse.eye_array(20_000, format="csr")
    tracemalloc.start()
    try:
        result = linear(*operands, 1.0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (result == 2).all()
    assert peak < 10 * result.nbytes
    assert explain(*operands).route == "sparse"


def test_sparse_operands_get_the_same_refusals():
    X = sparse.csr_array(thin((8, 3)))
    with pytest.raises(ValueError, match='layout="in_out"'):
        linear(X, np.ones((3, 5)))
    with pytest.raises(TypeError, match=r"b\.toarray\(\)"):
        linear(X, np.ones((3, 3)), X)
    with pytest.raises(TypeError, match="uint64"):
        linear(sparse.csr_array(np.ones((8, 3), "uint64")), np.ones(3))


@pytest.mark.only("torch", "cupy", "jax", "dask", "mlx", "strict")
def test_only_numpy_may_accompany_it(xp):
    with pytest.raises(TypeError, match=rf"scipy\.sparse.*{xp.library}"):
        linear(sparse.csr_array(thin((8, 3))), xp.asarray(random((5, 3))))
