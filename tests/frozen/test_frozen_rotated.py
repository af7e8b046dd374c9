"""What sets "int8_rotated" apart. The tests of all storages cover the rest."""

import numpy as np
import pytest
from layer_reference import EAGER
from reference import assert_close, assert_linear, random, widen
from storages import weights_of

from xplinear import FrozenLinear, Linear, indexed_linear


def rotated(xp, W, **options):
    return Linear(xp.asarray(W)).freeze("int8_rotated", **options)


def documented(values, scales, n):
    """The weights of stored parts, by the formula of docs/api.md."""
    i = np.arange(64)
    H = (-1.0) ** np.bitwise_count(i[:, None] & i)
    signs = (-1.0) ** np.bitwise_count(i % 8 & i // 8)
    blocks = values.reshape(len(values), -1, 64) @ H * signs
    return blocks.reshape(len(values), -1)[:, :n] * scales[:, np.arange(n) // 256]


def error(found, W):
    return np.linalg.norm(widen(found) - W) / np.linalg.norm(widen(W))


@pytest.mark.parametrize(
    "n", [330, *(pytest.param(n, marks=pytest.mark.only(*EAGER)) for n in (1, 63, 64, 257, 512))]
)
def test_every_library_stores_the_same_bits_and_reads_them_as_documented(xp, n):
    W = random((5, n))
    layer, expected = rotated(xp, W), Linear(W).freeze("int8_rotated").state_dict()
    for name, tensor in layer.state_dict().items():
        np.testing.assert_array_equal(xp.to_numpy(tensor), expected[name], strict=True)
    exact = documented(expected["values"], expected["scales"], n)
    np.testing.assert_array_equal(weights_of(xp, layer), exact)


@pytest.mark.only(*EAGER)
def test_any_stored_levels_are_read_exactly(xp):
    tensors = Linear(random((66, 128))).freeze("int8_rotated").state_dict()
    i = np.arange(64)
    # Each row of H, at both ends of int8, makes the largest sums.
    is_negative = np.bitwise_count(i[:, None] & i) % 2 == 1
    tensors["values"][:64] = np.hstack(
        [np.where(is_negative, *e) for e in [(127, -128), (-128, 127)]]
    )
    layer = FrozenLinear.from_state_dict({key: xp.asarray(a) for key, a in tensors.items()})
    W, X = documented(tensors["values"], tensors["scales"], 128), random((2, 128))
    np.testing.assert_array_equal(weights_of(xp, layer), W)
    assert_linear(xp, layer(xp.asarray(X)), X, W.astype("float32"))


@pytest.mark.only("numpy")
def test_outliers_and_constant_rows_lose_no_accuracy(xp):
    W = random((8, 1024))
    outlying = np.where(np.arange(1024) % 100 == 7, 20 * W, W)
    for weights in (W, outlying, np.ones_like(W), W + 10, W * 1e-30, W * 1e37):
        assert error(weights_of(xp, rotated(xp, weights)), weights) < 0.008


@pytest.mark.parametrize("n", [384, 640, 896, 4096])
def test_it_takes_at_most_8_3_bits_a_weight(n):
    assert 8 * Linear(random((64, n))).freeze("int8_rotated").nbytes <= 8.3 * 64 * n


@pytest.mark.only(*EAGER, "dask")
def test_quantize_inputs_keeps_the_weights_and_adds_little(xp):
    W, X = random((40, 600)), random((24, 600), seed=1)
    layer = rotated(xp, W, quantize_inputs=True)
    kept = weights_of(xp, layer)
    np.testing.assert_array_equal(kept, weights_of(xp, rotated(xp, W)))
    for rows, most in [(X, 0.012), (np.where(np.arange(600) % 100 == 7, 20 * X, X), 0.02)]:
        assert error(xp.to_numpy(layer(xp.asarray(rows))), widen(rows) @ kept.T) <= most


def test_as_an_expert_among_others(xp):
    stack, X, index = random((3, 20, 330)), random((6, 330)), np.int32([0, 2, 1, 2, 0, 0])
    storages = "int8_rotated", "int8", "int8_rotated"
    layers = tuple(Linear(xp.asarray(W)).freeze(s) for W, s in zip(stack, storages, strict=True))
    kept = np.stack([weights_of(xp, layer) for layer in layers])
    Y = indexed_linear(xp.asarray(X), layers, xp.asarray(index))
    assert_close(xp, Y, np.einsum("bn,bmn->bm", widen(X), kept[index]), "float32", roundings=16)
