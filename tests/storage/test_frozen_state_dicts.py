"""`FrozenLinear.state_dict`, and what loading a state dict or a pickle refuses."""

import json
import pickle

import numpy as np
import pytest
from layer_reference import EAGER, EAGER_WITH_HALVES, WITH_HALVES
from reference import random
from storages import EVERY, balanced, layer_of, reordered, storages, weights_of

from xplinear import FrozenLinear, Linear
from xplinear._storage.state_dicts import VERSION

X, b = random((3, 256)), random(19)


def assert_same(xp, twin, layer):
    assert (repr(twin), twin.nbytes) == (repr(layer), layer.nbytes)
    np.testing.assert_array_equal(weights_of(xp, twin), weights_of(xp, layer), strict=True)
    rows = xp.asarray(X[:, : layer.in_features])
    np.testing.assert_array_equal(xp.to_numpy(twin(rows)), xp.to_numpy(layer(rows)), strict=True)


@storages(EVERY)
def test_state_dicts_and_pickles_keep_a_layer_compact_and_exact(xp, storage):
    layer = layer_of(xp.asarray, storage, b=b, activation="relu")
    tensors = layer.state_dict("up.")
    arrays = [xp.to_numpy(tensor) for tensor in tensors.values()]
    assert all(name.startswith("up.") for name in tensors)
    assert sum(array.nbytes for array in arrays) < layer.nbytes + 256
    others = layer_of(xp.asarray, "q8_0").state_dict("down.")
    assert_same(xp, FrozenLinear.from_state_dict(tensors | others, "up."), layer)
    if xp.name in WITH_HALVES:
        assert_same(xp, pickle.loads(pickle.dumps(layer)), layer)


@pytest.mark.only(*WITH_HALVES)
@pytest.mark.parametrize("storage", ["bfloat16", "int8_rotated", "bf16", "f16", "affine8", "q6_k"])
def test_a_state_dict_is_the_same_in_every_library(xp, storage):
    layer, on_numpy = (layer_of(send, storage, b=b) for send in (xp.asarray, np.asarray))
    tensors, expected = layer.state_dict(), on_numpy.state_dict()
    assert list(tensors) == list(expected)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(xp.to_numpy(tensor), expected[name], strict=True)


@EAGER_WITH_HALVES
@pytest.mark.parametrize(
    ("dtype", "storage"),
    [
        ("bfloat16", "int4"),
        ("float64", "int8"),
        ("float16", "int8_rotated"),
        ("float16", None),
        ("int8", None),
    ],
)
@pytest.mark.parametrize(("m", "n"), [(5, 45), (0, 3), (3, 0)])
def test_the_original_dtype_and_width_are_kept(xp, dtype, storage, m, n):
    layer = Linear(xp.asarray(random((m, n), dtype))).freeze(storage)
    twin, rows = FrozenLinear.from_state_dict(layer.state_dict()), xp.asarray(random(n, "float16"))
    assert_same(xp, twin, layer)
    assert twin(rows).dtype == layer(rows).dtype


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("storage", [None, "bfloat16", "affine4"])
def test_neither_layer_shares_memory_with_the_state_dict(xp, storage):
    layer, untouched = (layer_of(xp.asarray, storage, b=b) for _ in range(2))
    tensors = layer.state_dict()
    twin = FrozenLinear.from_state_dict(tensors)
    for tensor in tensors.values():
        tensor[...] = 0
    assert_same(xp, layer, untouched)
    assert_same(xp, twin, untouched)


def test_only_a_layer_that_needs_the_newest_format_is_saved_in_it():
    def numbers(layer):
        description = json.loads(layer.state_dict()["description"].tobytes())
        return layer.__getstate__()["format"], description["version"]

    for storage in EVERY:
        is_new = storage == "int8_rotated"
        assert numbers(layer_of(np.asarray, storage, m=1)) == ((3, 2) if is_new else (2, 1))
    short = FrozenLinear.from_quantized(np.ones((3, 40), "int8"), random((3, 2)), group_size=32)
    assert numbers(short) == (3, 2)
    assert numbers(layer_of(np.asarray, "int8", activation="relu")) == (2, 3)
    assert numbers(balanced(np.asarray)) == numbers(reordered(np.asarray)) == (4, 3)


def test_an_activation_may_be_repeated_or_added_but_not_contradicted():
    tensors = layer_of(np.asarray, "int8", activation="relu").state_dict()
    assert FrozenLinear.from_state_dict(tensors, activation="relu").activation == "relu"
    with pytest.raises(ValueError, match=r"^activation is 'gelu'.*saved with 'relu'"):
        FrozenLinear.from_state_dict(tensors, activation="gelu")
    for bare in (layer_of(np.asarray, "int8"), balanced(np.asarray)):
        assert (
            FrozenLinear.from_state_dict(bare.state_dict(), activation="gelu").activation == "gelu"
        )


def assert_refused(layer, name, change, words):
    """Both as a state dict and as a pickle. A `change` of None drops the array."""
    tensors, state = layer.state_dict(), layer.__getstate__()
    for held in (tensors, state):
        original = held.pop(name)
        held.update({} if change is None else {name: change(original)})
    with pytest.raises(ValueError, match=f"damaged.*{words}"):
        FrozenLinear.from_state_dict(tensors)
    with pytest.raises(ValueError, match=f"damaged.*{words}"):
        object.__new__(FrozenLinear).__setstate__(state)


@pytest.mark.only(*EAGER)
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("storage", "name"),
    [
        ("int8", "scales"),
        ("int8_rotated", "scales"),
        ("affine4", "offsets"),
        ("int4", "values"),
        ("q4_k", "values"),
    ],
)
def test_a_scale_that_is_not_finite_is_refused(xp, storage, name, flaw):
    def change(array):
        array = xp.to_numpy(array).copy()
        (array.view("float16") if name == "values" else array)[-1, 0] = flaw
        return xp.asarray(array)

    assert_refused(layer_of(xp.asarray, storage), name, change, f"{name} has.*NaN")


@pytest.mark.parametrize(
    ("make", "name", "change", "words"),
    [
        (balanced, "multipliers", None, "multipliers is missing"),
        (balanced, "multipliers", lambda a: 3 * a, "power of two"),
        (balanced, "centres", lambda a: a + np.nan, "centres has NaN"),
        (balanced, "centres", lambda a: a[1:], "centres has shape"),
        (balanced, "centres", np.float16, "centres has dtype float16"),
        (reordered, "order", None, "order is missing"),
        (reordered, "order", lambda a: a // 2, "each input once"),
    ],
)
def test_damaged_vectors_are_refused(make, name, change, words):
    assert_refused(make(np.asarray), name, change, words)


def test_quantize_inputs_is_the_loaders_choice():
    tensors = layer_of(np.asarray, "int4", quantize_inputs=True).state_dict()
    assert not FrozenLinear.from_state_dict(tensors).quantize_inputs
    assert FrozenLinear.from_state_dict(tensors, quantize_inputs=True).quantize_inputs
    with pytest.raises(ValueError, match=r"^quantize_inputs=True needs"):
        FrozenLinear.from_state_dict(layer_of(np.asarray, None).state_dict(), quantize_inputs=True)


def redescribed(**changes):
    def change(description):
        fields = json.loads(description.tobytes()) | changes
        return np.frombuffer(json.dumps(fields).encode(), "uint8")

    return change


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("values", None, "values is None"),
        ("offsets", None, "offsets is None"),
        ("bias", None, "bias is missing"),
        ("values", lambda a: a[:, 1:], r"values has shape \(19, 127\)"),
        ("scales", lambda a: a[1:], r"scales has shape \(18, 16\)"),
        ("scales", lambda a: a.astype("int32"), "scales has dtype int32.*float32"),
        ("bias", lambda a: a[1:], "bias has shape"),
        ("description", lambda a: a[:-1], "not JSON"),
        ("description", lambda a: a.astype("float32"), "description is float32"),
        ("description", redescribed(version=0), "version is 0"),
        ("description", redescribed(version=VERSION + 1), "^This state dict.*Upgrade xplinear"),
        ("description", redescribed(storage="q9"), "storage is 'q9'"),
        ("description", redescribed(storage="q4_k", parameters=[]), "scales is present"),
        ("description", redescribed(storage="q4_k", in_features=32), "cuts a block"),
        ("description", redescribed(parameters=[8, 0, 1]), r"parameters is \[8, 0, 1\]"),
        ("description", redescribed(parameters=[16, 999, 1]), "parameters is"),
        ("description", redescribed(in_features=-1), "in_features is -1"),
        ("description", redescribed(out_features="19"), "out_features is '19'"),
        ("description", redescribed(dtype="int8"), "needs real floating"),
        ("description", redescribed(dtype="half"), "dtype is 'half'"),
    ],
)
def test_a_damaged_state_dict_is_refused(xp, name, change, words):
    tensors = layer_of(np.asarray, "affine4", b=b).state_dict()
    original = tensors.pop(name)
    if change is not None:
        tensors[name] = change(original)
    with pytest.raises(ValueError, match=words):
        FrozenLinear.from_state_dict({key: xp.asarray(array) for key, array in tensors.items()})


def test_what_is_no_frozen_layers_state_dict():
    tensors = layer_of(np.asarray, "q4_0").state_dict("up.")
    for error in (KeyError, ValueError):
        with pytest.raises(error, match=r"'down\.description'.*'up\.description'"):
            FrozenLinear.from_state_dict(tensors, "down.")
    with pytest.raises(KeyError, match=r"Linear\.from_state_dict"):
        FrozenLinear.from_state_dict(Linear.init(2, 3).state_dict())
    with pytest.raises(TypeError, match="must map names"):
        FrozenLinear.from_state_dict([tensors])
    with pytest.raises(ValueError, match=r"under 'up\.'.*values is a list"):
        FrozenLinear.from_state_dict(tensors | {"up.values": [[0]]}, "up.")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"in_features": 288}, "values has shape"),
        ({"in_features": 256.0}, "in_features is 256.0"),
        ({"offsets": None}, "offsets is None"),
        ({"parameters": (0, 0, 1)}, "parameters is"),
        ({"parameters": None}, "parameters is None"),
        ({"quantize_inputs": 1}, "True or False"),
        ({"storage": "affine8"}, "values has dtype uint8"),
        ({"format": 1}, "parameters is"),
    ],
)
def test_a_damaged_pickle_is_refused(changes, words):
    state = layer_of(np.asarray, "affine4").__getstate__() | changes
    with pytest.raises(ValueError, match=f"damaged.*{words}"):
        object.__new__(FrozenLinear).__setstate__(state)
