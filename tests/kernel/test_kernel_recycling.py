"""The allocator that NumPy's results have."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

from xplinear import Linear, attention, linear
from xplinear._kernel.access import recycling_empty

FLOAT32 = np.dtype(np.float32)
empty = recycling_empty()


def test_a_freed_block_serves_the_next_array_of_about_its_size():
    first = empty((128, 3072), FLOAT32)
    first[:] = 7
    address = first.ctypes.data
    del first
    second = empty((127, 3072), FLOAT32)
    assert second.ctypes.data == address
    assert (second == 7).all()


def test_a_block_is_not_used_again_while_a_view_holds_it():
    view = empty((128, 3072), FLOAT32)[5:]
    assert not np.shares_memory(view, empty((128, 3072), FLOAT32))


def test_only_large_arrays_are_recycled_and_other_arrays_never():
    assert get_handler_name(empty((128, 128), FLOAT32)) == "xplinear"
    assert get_handler_name(empty((127, 128), FLOAT32)) == "default_allocator"
    assert get_handler_name(np.empty((128, 128))) == "default_allocator"


@pytest.mark.parametrize("length", [0, 5, 20_000, 20_001, 100_000, 10_000_000])
def test_an_array_owns_its_data_and_can_be_resized(length):
    array = empty((20_000,), FLOAT32)
    array[:] = expected = np.arange(20_000, dtype=np.float32)
    assert array.flags.owndata
    for each in (array, expected):
        each.resize(length, refcheck=False)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array)), expected)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ((2**40, 2**40), ValueError),
        ((-300, -300), ValueError),
        ((2**15, "2"), TypeError),
        pytest.param((2**30, 2**25), MemoryError, marks=pytest.mark.measures_memory),
    ],
)
def test_a_refusal_is_numpys_and_leaves_its_allocator_in_place(shape, error):
    with pytest.raises(error):
        empty(shape, FLOAT32)
    assert get_handler_name() == "default_allocator"


def test_arrays_of_many_sizes_and_threads_never_overlap():
    def churn(seed):
        rng, held = np.random.default_rng(seed), {}
        for turn in range(150):
            if (slot := int(rng.integers(24))) in held:
                array, mark = held.pop(slot)
                assert (array == mark).all()
            else:
                array = empty((int(2 ** rng.uniform(14, 21.5)),), FLOAT32)
                array[:] = mark = 1000 * seed + turn
                held[slot] = array, mark

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))


def test_results_are_recycled():
    X = np.ones((128, 128), np.float32)
    frozen = Linear(X).freeze()
    for _ in range(2):  # the second time without Python
        names = {get_handler_name(Y) for Y in (linear(X, X), frozen(X), attention(X, X, X))}
        assert names == {"xplinear"}
