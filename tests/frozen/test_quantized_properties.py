"""Whatever the bytes: a layer that agrees with itself, or a refusal that says why."""

import json

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random, widen
from storages import EVERY, KINDS, arbitrary_bytes, layer_of

from xplinear import FrozenLinear, Linear

seeds = st.integers(0, 2**32 - 1)
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-300, 300) | st.integers() | st.sampled_from(EVERY),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=4,
)


def assert_consistent(layer, rows):
    W, X = layer.thaw().weight, random((rows, layer.in_features))
    np.testing.assert_array_equal(layer.rows(np.arange(layer.out_features)), W)
    Y, pullback = layer.vjp(X)
    assert pullback(np.ones_like(Y))[0].shape == X.shape
    is_tame = (np.abs(W) < 1e30).all(axis=1)
    tame, b = widen(W[is_tame]), 0 if layer.thaw().bias is None else layer.thaw().bias[is_tame]
    # Rounding X to 8 bits errs by a share of its largest entry, for every weight.
    bound = (0.03 if layer.quantize_inputs else 1e-4) * np.abs(tame).sum(axis=1) + 1e-6
    assert (np.abs(Y[:, is_tame] - (X @ tame.T + b)) <= bound).all()


@settings(max_examples=100)
@given(
    st.sampled_from(KINDS), st.integers(1, 40), st.sampled_from([1, 4, 33]), st.booleans(), seeds
)
def test_arbitrary_bytes(kind, m, rows, quantize_inputs, seed):
    data = arbitrary_bytes(kind, m, 256, seed)
    layer = FrozenLinear.from_gguf(data, kind, quantize_inputs=quantize_inputs)
    assert_consistent(layer, rows)
    np.testing.assert_array_equal(layer.state_dict()["values"].view("uint8"), data)


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(1, 100), st.floats(-12, 4.5), st.integers(1, 5), seeds)
def test_int4_is_within_a_step_of_any_weights(m, n, exponent, power, seed):
    W = random((m, n), seed=seed) ** power
    W *= np.float32(10**exponent) / np.abs(W).max()
    layer = Linear(W).freeze("int4")
    assert np.abs(layer.thaw().weight - W).max() <= np.abs(W).max() / 4 + 2**-22
    assert_consistent(layer, 2)


@settings(max_examples=200)
@given(st.sampled_from(EVERY), st.data())
def test_a_damaged_state_dict_is_refused_or_makes_a_working_layer(storage, data):
    tensors = layer_of(np.asarray, storage, m=3, b=random(3)).state_dict()
    fields = json.loads(tensors["description"].tobytes())
    name = data.draw(st.sampled_from(sorted(tensors)))
    damage = data.draw(st.sampled_from(["drop", "cut", "cast", "flatten", "byte", "field"]))
    if damage == "drop":
        del tensors[name]
    elif damage == "cut":
        tensors[name] = tensors[name][..., : data.draw(st.integers(-3, 3))]
    elif damage == "cast":
        dtype = data.draw(st.sampled_from(["bool", "int8", "uint16", "uint64", "float16", "U1"]))
        tensors[name] = np.zeros(tensors[name].shape, dtype)
    elif damage == "flatten":
        tensors[name] = tensors[name].reshape(data.draw(st.sampled_from([(-1,), (1, 1, -1)])))
    elif damage == "byte":
        text = tensors["description"]
        text[data.draw(st.integers(0, len(text) - 1))] = data.draw(st.integers(0, 255))
    else:
        fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(anything)
        tensors["description"] = np.frombuffer(json.dumps(fields).encode(), "uint8")
    refusal = None
    try:
        layer = FrozenLinear.from_state_dict(tensors)
    except ValueError as error:
        refusal = str(error)
    if refusal is None:
        assert_consistent(layer, 2)
    else:
        assert any(words in refusal for words in ("damaged", "no tensor", "Upgrade"))
