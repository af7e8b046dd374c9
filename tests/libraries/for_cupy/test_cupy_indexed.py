"""`indexed_linear` never waits for the GPU, and is one launch for few rows."""

import cuda_simulator
import indexed_reference as reference
import numpy as np
import pytest
from reference import assert_close, random
from storages import layer_of, weights_of
from test_cupy_sources import ARCHITECTURES, checked_ptx, own_sources

from xplinear import Linear, indexed_linear, indexed_linear_vjp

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


@pytest.mark.parametrize("storage", ["int8", "affine4", "q4_k"])
def test_frozen_experts_are_one_launch_that_reads_the_chosen(xp, storage):
    # An expert's bias is its mark, and one has none.
    biases = [None, *(random(19) + number for number in range(1, 16))]
    layers = [layer_of(xp.asarray, storage, b=b, activation="silu") for b in biases]
    X, index = random((3, 1, 256)), np.array([[0, 15], [7, 0], [16, -1]])
    given = xp.asarray(X), layers, xp.asarray(index)
    indexed_linear(*given)  # uploads the experts' addresses
    with cuda_simulator.record() as seen:
        Y = indexed_linear(*given)
    assert [launch.name for launch in seen.launches] == ["multiply_experts"]
    assert (seen.allocations, seen.copies, seen.waits) == ([Y.nbytes], [], [])
    if storage == "affine4":
        checked_ptx(*own_sources(seen), ARCHITECTURES[0])
    W, b = np.stack([weights_of(xp, layers[0])] * 16), np.stack([np.zeros(19), *biases[1:]])
    expected = reference.indexed_linear(X, W, index % 16, b, activation="silu")
    expected[2] = np.nan
    assert_close(xp, Y, expected, "float32", roundings=8)


def test_frozen_experts_of_the_same_shapes_keep_their_own_weights(xp):
    for seed in range(3):
        X, W, index = random((2, 1, 40)), random((4, 5, 40), seed=seed), np.int32([[3, 1], [0, 3]])
        layers = [Linear(xp.asarray(own)).freeze("int8") for own in W]
        given = xp.asarray(X), layers, xp.asarray(index)
        with cuda_simulator.record() as seen:
            Y = indexed_linear(*given)
        assert (len(seen.launches), seen.waits) == (2, [])  # the first widens the index
        kept = np.stack([weights_of(xp, layer) for layer in layers])
        assert_close(xp, Y, reference.indexed_linear(X, kept, index), "float32")
