"""`indexed_linear` never waits for the GPU, and is one launch for few rows."""

import cuda_simulator
import indexed_reference as reference
import pytest

from xplinear import indexed_linear, indexed_linear_vjp

pytestmark = pytest.mark.only("cupy-simulated")


def sent(xp, tokens):
    X, W, index, b = reference.operands((tokens, 1), (tokens, 2))
    return [xp.asarray(array) for array in (X, W, index.astype("int64"), b)]


def test_few_rows_are_one_launch(xp):
    given = sent(xp, 3)
    with cuda_simulator.record() as seen:
        Y = indexed_linear(*given, activation="relu")
    assert [launch.name for launch in seen.launches] == ["multiply_chosen"]
    assert seen.allocations == [Y.nbytes]


@pytest.mark.parametrize("tokens", [3, 350])
def test_the_host_never_reads_the_index(xp, tokens):
    given = sent(xp, tokens)
    with cuda_simulator.record() as seen:
        Y, pullback = indexed_linear_vjp(*given, activation="relu")
        pullback(Y)
    assert not seen.waits
    assert not seen.copies
