"""A damaged pickle is a ValueError, or a layer that computes what its state says."""

import pickle
import random as seeded

import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import FrozenLinear, Linear

STORAGES = [None, "float16", "bfloat16", "int8", "int8_rotated"]
X, W, b = random((3, 45)), random((70, 45)), random(70)
NO_ARRAYS = [None, 0, -1, 2.5, True, "", "int8", "float16", "bfloat16", "float32", [], [1.0], {}]
DTYPES = ["bool", "int8", "uint8", "uint16", "int32", "float16", "float32", "float64", "complex64"]


def loaded(kind, state):
    layer = object.__new__(kind)
    layer.__setstate__(state)
    return layer


def damaged(xp, value, choose):
    if not isinstance(value, xp.array_type) or choose(range(4)) == 0:
        return choose([*NO_ARRAYS, xp.asarray(random((2, 2)))])
    array = xp.to_numpy(value)
    dtype = choose([dtype for dtype in DTYPES if dtype in xp.dtypes])
    changes = [
        lambda: array[:-1],
        lambda: array[..., :-1],
        lambda: array[:0],
        lambda: array.T,
        lambda: array[None],
        array.ravel,
        lambda: array[::-1],
        lambda: np.concatenate([array, array], axis=-1),
        lambda: np.zeros(array.shape, dtype),
    ]
    return xp.asarray(choose(changes)())


@pytest.mark.only("numpy", "torch", "strict")
@pytest.mark.parametrize("storage", [*STORAGES, "not frozen"])
def test_random_damage(xp, storage):
    layer = Linear(xp.asarray(W), xp.asarray(b))
    layer = layer if storage == "not frozen" else layer.freeze(storage)
    choose, refused = seeded.Random(0).choice, 0
    for _ in range(150):
        state = layer.__getstate__()
        for _ in range(choose([1, 1, 2])):
            key = choose(sorted(state))
            state[key] = damaged(xp, state[key], choose)
            if choose(range(20)) == 0:
                del state[key]
        try:
            twin = loaded(type(layer), state)
        except ValueError:
            refused += 1
            continue
        if state.get("quantize_inputs") is True:  # no damage, but it permits a coarser result
            twin = loaded(FrozenLinear, state | {"quantize_inputs": False})
        plain = twin.thaw() if isinstance(twin, FrozenLinear) else twin
        rows = random((3, twin.in_features))
        bias = None if plain.bias is None else xp.to_numpy(plain.bias)
        Y = twin(xp.asarray(rows))
        assert_linear(xp, Y, rows, xp.to_numpy(plain.weight), bias, dtype=xp.to_numpy(Y).dtype)
    assert 100 < refused < 150


@pytest.mark.parametrize(
    ("storage", "changes", "words"),
    [
        ("int8", {"scales": None}, "scales is None.*'int8'"),
        ("int8", {"scales": np.ones((70, 1), "f4")}, r"scales has shape \(70, 1\).*\(70, 2\)"),
        ("int8", {"scales": np.ones((70, 2))}, "scales has dtype float64"),
        ("int8", {"storage": "int8_rotated"}, r"values has shape \(70, 45\).*\(70, 64\)"),
        ("int8_rotated", {"storage": "int8"}, r"values has shape \(70, 64\)"),
        ("int8_rotated", {"in_features": 65}, r"values has shape.*\(70, 128\)"),
        ("int8_rotated", {"parameters": (64, 0, 0)}, "parameters is"),
        ("int8", {"storage": None}, "scales is present"),
        ("int8", {"storage": "int9"}, "Valid values"),
        ("float16", {"storage": "bfloat16"}, "values has dtype float16"),
        ("bfloat16", {"storage": None}, "values has dtype uint16"),
        ("float16", {"like": np.zeros((1, 1), "i4")}, "real floating"),
        (None, {"values": W[0]}, "2 axes"),
        (None, {"values": W.tolist()}, "must be an array"),
        (None, {"values": np.ma.array(W)}, "masked"),
        (None, {"bias": b[:-1]}, r"bias has shape \(69,\)"),
        (None, {"activation": "swish"}, "activation is 'swish'"),
        (None, {"labels": ["age"]}, "each of 45 inputs"),
        (None, {"format": "1"}, "format is '1'"),
    ],
)
def test_the_message_names_the_damage(storage, changes, words):
    state = Linear(W, b).freeze(storage).__getstate__() | changes
    with pytest.raises(ValueError, match=f"damaged.*{words}"):
        loaded(FrozenLinear, state)


@pytest.mark.parametrize("layer", [Linear(W), Linear(W).freeze()], ids=repr)
def test_a_state_that_is_no_dict_or_lacks_a_key(layer):
    with pytest.raises(ValueError, match="damaged"):
        loaded(type(layer), list(layer.__getstate__()))
    with pytest.raises(ValueError, match="lacks labels"):
        loaded(type(layer), {k: v for k, v in layer.__getstate__().items() if k != "labels"})


@pytest.mark.parametrize("storage", STORAGES)
def test_strided_and_big_endian_arrays_are_no_damage(storage):
    layer = Linear(W, b).freeze(storage)
    state = pickle.loads(pickle.dumps(layer.__getstate__()))
    for key, value in state.items():
        if isinstance(value, np.ndarray):
            state[key] = np.asfortranarray(value).astype(value.dtype.newbyteorder())
    np.testing.assert_array_equal(loaded(FrozenLinear, state)(X), layer(X))
