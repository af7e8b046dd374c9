"""The operand rules hold for the layers, `einlinear`, `attention` and the pullbacks."""

import numpy as np
import pytest
from layer_reference import EAGER
from reference import assert_close, random

from xplinear import Linear, attention, attention_vjp, einlinear, einlinear_vjp, linear_vjp

# Square, so that the same operands fit every function.
OPERANDS = [random((4, 4), seed=seed) for seed in range(3)]


def _row(matrix):
    return matrix[0] if isinstance(matrix, list) else matrix[0, :]


def _pulled_back(result, dY):
    Y, pullback = result
    return [Y, *(gradient for gradient in pullback(dY) if gradient is not None)]


FUNCTIONS = {
    "Linear": lambda A, B, C: [Linear(B, _row(C), activation="tanh")(A)],
    "Linear.vjp": lambda A, B, C: _pulled_back(Linear(B, layout="in_out").vjp(A), C),
    "FrozenLinear": lambda A, B, C: [Linear(B, _row(C)).freeze(s)(A) for s in (None, "bfloat16")],
    "linear_vjp": lambda A, B, C: _pulled_back(linear_vjp(A, B, C, activation="tanh"), C),
    "einlinear": lambda A, B, C: [einlinear("bn,nm->mb", A, B, _row(C))],
    "einlinear_vjp": lambda A, B, C: _pulled_back(einlinear_vjp("en,en->ne", A, B, C), C),
    "attention": lambda A, B, C: [attention(A, B, C, bias=C, causal=True)],
    "attention_vjp": lambda A, B, C: _pulled_back(attention_vjp(A, B, C, bias=B), C),
}
functions = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def assert_same(xp, results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_close(xp, result, wanted, wanted.dtype, roundings=32)


def _unaligned(array, _):
    moved = np.empty(array.nbytes + 1, "uint8")[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def _memory_mapped(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


FORMS = {
    "strided": lambda array, _: np.repeat(array, 3, axis=1)[:, ::3],
    "column-major": lambda array, _: np.asfortranarray(array),
    "negative strides": lambda array, _: array[::-1, ::-1].copy()[::-1, ::-1],
    "big-endian": lambda array, _: array.astype(">f4"),
    "unaligned": _unaligned,
    "memory-mapped": _memory_mapped,
}


@pytest.mark.only("numpy")
@functions
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_numpy_arrays_in_any_form(xp, function, form, tmp_path):
    given = [form(array, tmp_path / f"{index}.npy") for index, array in enumerate(OPERANDS)]
    for array in given:
        array.flags.writeable = False
    results = function(*given)
    assert_same(xp, results, function(*OPERANDS))
    for result in results:
        assert type(result) is np.ndarray
        assert result.flags.writeable
        assert not any(np.shares_memory(result, array) for array in given)


@pytest.mark.only(*EAGER, "dask")
@functions
def test_views_of_the_librarys_arrays(xp, function):
    A, B, C = OPERANDS
    rows = np.broadcast_to(A[0], (4, 4))
    views = xp.asarray(B.T.copy()).T, xp.asarray(np.repeat(C, 2, axis=1))[:, ::2]
    assert_same(xp, function(xp.asarray(rows), *views), function(rows.copy(), B, C))


@pytest.mark.only(*EAGER, "dask")
@functions
def test_lists_join_the_other_operands_without_widening_them(xp, function):
    A, B, C = OPERANDS
    assert_same(xp, function(A.tolist(), xp.asarray(B), C.tolist()), function(A, B, C))


@pytest.mark.only("numpy")
@functions
def test_lists_alone_become_numpy(xp, function):
    wide = [array.astype("float64") for array in OPERANDS]
    assert_same(xp, function(*(array.tolist() for array in wide)), function(*wide))


@pytest.mark.only("numpy")
@functions
def test_matrices(xp, function):
    with pytest.warns(PendingDeprecationWarning):
        A, B = map(np.matrix, OPERANDS[:2])
    results = function(A, B, OPERANDS[2])
    assert_same(xp, results, function(*OPERANDS))
    assert all(type(result) is np.ndarray for result in results)


@pytest.mark.only("jax", "dask")
@functions
@pytest.mark.parametrize("own", [0, 1])
def test_numpy_operands_may_accompany_jax_and_dask(xp, function, own):
    given = [xp.asarray(array) if index == own else array for index, array in enumerate(OPERANDS)]
    assert_same(xp, function(*given), function(*OPERANDS))


@pytest.mark.only("torch", "torch-cuda", "cupy", "mlx", "strict")
@functions
@pytest.mark.parametrize("stranger", range(3))
def test_two_libraries_are_refused(xp, function, stranger):
    given = [a if index == stranger else xp.asarray(a) for index, a in enumerate(OPERANDS)]
    with pytest.raises(TypeError, match=f"numpy.*{xp.library}|{xp.library}.*numpy"):
        function(*given)


@pytest.mark.only("torch", "cupy", "jax", "dask", "mlx", "strict")
def test_dy_must_be_of_ys_library(xp):
    _, pullback = linear_vjp(*OPERANDS)
    with pytest.raises(TypeError, match=f"dY is a {xp.library}"):
        pullback(xp.asarray(OPERANDS[0]))


@functions
@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("operand", "error", "words"),
    [
        (np.ma.masked_less(OPERANDS[0], 0), TypeError, "filled"),
        ("text", TypeError, "text"),
        ([[1.0, 2.0], [3.0]], ValueError, "ragged"),
        (np.ones((4, 4), "uint64"), TypeError, "uint64"),
    ],
    ids=["masked", "text", "ragged", "uint64"],
)
def test_unusable_operands_are_refused_by_name(function, position, operand, error, words):
    given = [operand if index == position else array for index, array in enumerate(OPERANDS)]
    with pytest.raises(error, match=f"^[{('XQ', 'WK')[position]}] .*{words}"):
        function(*given)


def test_a_mask_may_be_a_list(xp):
    mask = [True, False, True, True]
    Y = attention(*map(xp.asarray, OPERANDS), mask=mask)
    assert_same(xp, [Y], [attention(*OPERANDS, mask=np.array(mask))])
