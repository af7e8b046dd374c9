"""The kernel's products whose rows choose their weights."""

import indexed_reference as reference
import numpy as np
import pytest
from binding import operation, packed, random_parts
from reference import assert_close, random

from xplinear import Linear, indexed_linear, indexed_linear_vjp
from xplinear._kernel import native


@pytest.fixture
def set_threads():
    before = native.get_threads()
    yield native.set_threads
    native.set_threads(before)


# Few rows; many that are dealt out; one expert cut into groups; buffers too large to keep.
@pytest.mark.parametrize(
    ("tokens", "experts", "n", "m"),
    [(1, 3, 300, 700), (40, 7, 130, 70), (2500, 1, 40, 33), (300, 1, 2100, 3)],
)
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.only("numpy")
def test_results_do_not_depend_on_the_threads(xp, set_threads, tokens, experts, n, m, layout):
    X, W, index, b = reference.operands((tokens, 1), (tokens, 3), experts, n, m, layout=layout)
    dY, results = random((tokens, 3, m)), []
    for threads in (1, 2, 5):
        set_threads(threads)
        Y, pullback = indexed_linear_vjp(X, W, index, b, layout=layout)
        results.append((Y, *pullback(dY)))
        assert native.last_path() == "indexed"
        np.testing.assert_equal(results[-1], results[0])
    Z = reference.indexed_linear(X, W, index, b, layout=layout)
    expected = Z, *reference.gradients(X, W, index, dY, layout)
    for found, wanted in zip(results[0], expected, strict=True):
        assert_close(xp, found, wanted, "float32", roundings=16)


@pytest.mark.parametrize(
    ("storage", "rounds"), [(None, False), ("bfloat16", False), ("int8", True), ("int4", True)]
)
def test_a_frozen_expert_gives_the_bits_of_its_own_call(storage, rounds):
    X, W, index, b = reference.operands((50,), (50,), 3, 96, 70)
    layers = [
        Linear(w, c, activation="gelu").freeze(storage, quantize_inputs=rounds)
        for w, c in zip(W, b, strict=True)
    ]
    Y = indexed_linear(X, layers, index)
    assert native.last_path() == "indexed"
    np.testing.assert_array_equal(Y, [layers[e](x) for x, e in zip(X, index, strict=True)])


def test_an_index_out_of_range_writes_nothing():
    X, W, _, b = reference.operands((2,), ())
    Y, index = np.zeros((2, 11), "float32"), np.array([0, 5])
    assert operation().multiply_stacked(X, W, index, b, Y) is False
    assert operation().sum_by_expert(X, Y + 1, index, None, b) is False
    assert not Y.any()
    np.testing.assert_array_equal(b, random((5, 11)))


def test_the_binding_checks_every_array():
    X, W, _, b = reference.operands((2,), ())
    Y, index = np.zeros((2, 11), "float32"), np.array([0, 0])
    memory = packed("float32", 11, 19, random_parts("float32", 11, 19)[0])
    calls = [
        (native.Operation.multiply_stacked, [operation(), X, W, index, b, Y]),
        (operation().multiply_listed, [(operation(packed=True),), X, (memory,), index, (b[0],), Y]),
        (native.Operation.sum_by_expert, [operation(), X, Y, index, W.copy(), b.copy()]),
    ]
    for function, arguments in calls:
        assert function(*arguments) is True
        for position, argument in enumerate(arguments[1:], 1):
            array = argument[0] if isinstance(argument, tuple) else argument
            for wrong in (np.concatenate([array, array], -1), array.astype("float16")):
                given = (wrong,) if isinstance(argument, tuple) else wrong
                with pytest.raises(ValueError, match="The kernel cannot take this call"):
                    function(*arguments[:position], given, *arguments[position + 1 :])
