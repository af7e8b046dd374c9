"""Operands as users hold them: views, files and lists. None is ever changed or aliased."""

import array
import tracemalloc

import numpy as np
import pytest
from reference import assert_close, assert_linear, random

from xplinear import linear


def strided(values):
    return np.repeat(values, 2, axis=-1)[..., ::2]


def reversed_in_memory(values):
    return np.flip(np.flip(values).copy())


def broadcast(values):
    return np.broadcast_to(values[:1], values.shape)


def read_only(values):
    return np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def unaligned(values):
    memory = bytearray(b"\0" + values.tobytes())
    return np.frombuffer(memory, values.dtype, offset=1).reshape(values.shape)


def record_field(values):
    records = np.zeros(values.shape, [("flag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def big_endian(values):
    return values.astype(values.dtype.newbyteorder(">"))


class Subclass(np.ndarray):
    pass


def subclass(values):
    return values.view(Subclass)


VIEWS = [np.asfortranarray, strided, reversed_in_memory, broadcast, read_only]
SHAPES = (2, 5, 150), (130, 150), (130,)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_views(xp, view, layout):
    X, W, b = (random(shape) for shape in SHAPES)
    X, W, b = view(X), view(W if layout == "out_in" else W.T.copy()), view(b)
    result = linear(*map(xp.asarray, (X, W, b)), layout=layout)
    assert_linear(xp, result, X, W, b, layout=layout)


@pytest.mark.only("numpy")
@pytest.mark.parametrize("view", [*VIEWS, unaligned, record_field, big_endian, subclass])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32"])
def test_numpy_arrays_of_any_memory_layout(xp, view, dtype):
    for b_shape in [(130,), (2, 5, 130)]:
        for position in range(3):
            operands = [random(shape, dtype) for shape in (*SHAPES[:2], b_shape)]
            operands[position] = view(operands[position])
            result = linear(*operands)
            assert type(result) is np.ndarray
            assert_linear(xp, result, *operands, dtype="int64" if dtype == "int32" else dtype)


@pytest.mark.only("numpy")
def test_memory_mapped_files(xp, tmp_path):
    operands, mapped = [random(shape) for shape in SHAPES], []
    for name, operand in zip("XWb", operands, strict=True):
        np.save(tmp_path / name, operand)
        mapped.append(np.load(tmp_path / f"{name}.npy", mmap_mode="r"))
    result = linear(*mapped, activation="relu")
    assert type(result) is np.ndarray
    assert_linear(xp, result, *operands, activation="relu")


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize("n", [0, 3, 200])
@pytest.mark.parametrize("b_shape", [(200,), (1, 200), (4, 200)], ids=str)
def test_operands_are_neither_changed_nor_aliased(xp, n, b_shape, activation):
    originals = [random((4, n)), random((200, n)), random(b_shape)]
    operands = [xp.asarray(original.copy()) for original in originals]
    result = linear(*operands, activation=activation)
    again = linear(*operands, activation=activation)
    expected = xp.to_numpy(again).copy()
    if xp.library != "jax":  # whose arrays cannot be written to
        result[...] = 7
    for operand, original in zip([*operands, again], [*originals, expected], strict=True):
        np.testing.assert_array_equal(xp.to_numpy(operand), original)


def test_one_array_may_be_every_operand(xp):
    A = random((3, 3))
    assert_linear(xp, linear(*[xp.asarray(A)] * 3), A, A, A)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("listed", ["X", "W", "b", "XW", "Wb"])
def test_lists_join_the_library_and_do_not_widen(xp, listed, dtype):
    dtype = dtype if dtype in xp.dtypes else "float32"
    arrays = {"X": random((4, 3), dtype), "W": random((5, 3), dtype), "b": random(5, dtype)}
    operands = [a.tolist() if name in listed else xp.asarray(a) for name, a in arrays.items()]
    assert_linear(xp, linear(*operands), *arrays.values())


def test_lists_of_every_kind_of_number(xp):
    W = xp.asarray([[1, 2], [3, 4]], "float32")
    assert_close(xp, linear([True, False], W), [1, 3], "float32")
    assert_close(xp, linear((1, 2.5), W, range(2)), [6, 14], "float32")
    assert_close(xp, linear([1j, 0], W), [1j, 3j], "complex64")
    assert_close(xp, linear([2**40, 0], W), [2**40, 3 * 2**40], "float32")
    assert_close(xp, linear([0.5, 0], xp.asarray([[1, 2]], "int8")), [0.5], xp.default_floating)


def test_lists_of_numpy_rows_and_matrices_join_the_library(xp):
    X, W = random((4, 3)), random((5, 3))
    assert_linear(xp, linear(list(X), xp.asarray(W)), X, W)
    assert_linear(xp, linear(xp.asarray(X), W.view(np.matrix)), X, W)
    assert_linear(xp, linear(array.array("f", X[0]), xp.asarray(W)), X[0], W)


@pytest.mark.only("numpy")
def test_array_likes_alone_give_numpy_arrays(xp):
    assert_close(xp, linear([[1, 2]], [[3, 4]], [5]), [[16]], "int64")
    assert_close(xp, linear([1, 2], [3, 4], 0.5), 11.5, "float64")
    assert_close(xp, linear([[0.1, 0]], [[1, 0]]), [[0.1]], "float64", bound=0)
    assert_close(xp, linear([], [[], []], [1, 2]), [1, 2], "float64")
    matrix = np.array([[1.0, 2.0]]).view(np.matrix)
    result = linear(matrix, matrix, matrix[:, :1])
    assert type(result) is np.ndarray
    assert_close(xp, result, [[6]], "float64")


@pytest.mark.only("jax", "dask")
@pytest.mark.parametrize("own", ["X", "W", "b"])
def test_numpy_operands_may_accompany_jax_and_dask(xp, own):
    # Twice: the plan for the first b must not serve the second.
    for b_shape in [(5,), (4, 5)]:
        arrays = {"X": random((4, 3)), "W": random((5, 3)), "b": random(b_shape)}
        operands = [xp.asarray(a) if name == own else a for name, a in arrays.items()]
        assert_linear(xp, linear(*operands), *arrays.values())


@pytest.mark.only("numpy")
@pytest.mark.parametrize(
    ("dtype", "activation"),
    [
        ("float16", "gelu"),
        ("float32", None),
        ("float32", "gelu_tanh"),
        ("float64", "relu"),
        ("float64", "gelu"),
        ("complex64", None),
        ("int8", None),
    ],
)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.measures_memory
def test_no_second_array_of_the_results_size(xp, dtype, activation, residual):
    X, W = random((4, 4096, 4), dtype), random((512, 4), dtype)
    b = random((4, 1, 512) if residual else 512, dtype)
    tracemalloc.start()
    try:
        result = linear(X, W, b, activation=activation)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.nbytes <= peak < result.nbytes + 10 * 2**20 < 2 * result.nbytes
    sample = result[:, ::127]
    assert_linear(xp, sample, X[:, ::127], W, b, dtype=result.dtype, activation=activation)
