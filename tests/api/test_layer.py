"""`Linear`."""

import copy
import pickle

import numpy as np
import pytest
from layer_reference import WITH_HALVES
from reference import assert_close, assert_linear, random

from xplinear import Linear

X, W, b = random((4, 3)), random((5, 3)), random(5)
IN_PLACE = ("numpy", "torch", "torch-cuda", "cupy", "strict")
layouts = pytest.mark.parametrize("layout", ["out_in", "in_out"])
bias_shapes = pytest.mark.parametrize("b_shape", [(5,), (1, 5)])


def held(xp, layout="out_in", b_shape=(5,)):
    stored = W if layout == "out_in" else W.T
    return xp.asarray(stored.copy()), xp.asarray(b.reshape(b_shape).copy())


@layouts
@bias_shapes
def test_call_and_members(xp, layout, b_shape):
    layer = Linear(*held(xp, layout, b_shape), activation="tanh", layout=layout)
    assert_linear(xp, layer(xp.asarray(X)), X, W, b, activation="tanh")
    assert_close(xp, layer.weight, W, "float32", bound=0)
    assert_close(xp, layer.bias, b, "float32", bound=0)
    assert (layer.in_features, layer.out_features, layer.activation) == (3, 5, "tanh")
    assert repr(layer) == "Linear(in_features=3, out_features=5, bias=True, activation='tanh')"


@pytest.mark.only(*IN_PLACE)
@layouts
@bias_shapes
def test_updates_in_place_are_seen_both_ways(xp, layout, b_shape):
    own_W, own_b = held(xp, layout, b_shape)
    layer = Linear(own_W, own_b, layout=layout)
    layer(xp.asarray(X))
    for _ in range(2):
        layer.weight *= 2
        layer.bias *= 2
        own_W *= 2
        own_b *= 2
    assert_linear(xp, layer(xp.asarray(X)), X, 16 * W, 16 * b)
    assert_close(xp, own_W, 16 * (W if layout == "out_in" else W.T), "float32", bound=0)
    assert_close(xp, own_b, 16 * b.reshape(b_shape), "float32", bound=0)


@layouts
@bias_shapes
def test_a_descent_step(xp, layout, b_shape):
    layer = Linear(*held(xp, layout, b_shape), layout=layout)
    dY = random((4, 5))
    Y, pullback = layer.vjp(xp.asarray(X))
    assert_linear(xp, Y, X, W, b)
    dX, dW, db = pullback(xp.asarray(dY))
    assert_linear(xp, dX, dY, W.T)
    assert pullback(xp.asarray(dY), wrt=["X"])[1:] == (None, None)
    layer.weight -= dW
    layer.bias -= db
    assert_close(xp, layer.weight, W - dY.T @ X, "float32")
    assert_close(xp, layer.bias, b - dY.sum(axis=0), "float32")


@layouts
def test_assignment_replaces_and_leaves_the_old_arrays(xp, layout):
    own_W, own_b = held(xp, layout)
    layer = Linear(own_W, own_b, layout=layout)
    layer.weight, layer.bias = xp.asarray(2 * W), None
    assert_linear(xp, layer(xp.asarray(X)), X, 2 * W)
    assert list(layer.state_dict()) == ["weight"]
    layer.weight = W.tolist()
    layer.bias = b.tolist()
    assert_linear(xp, layer(xp.asarray(X)), X, W, b)
    assert_close(xp, own_W, W if layout == "out_in" else W.T, "float32", bound=0)


@pytest.mark.parametrize(
    ("member", "value", "error", "words"),
    [
        ("weight", W.T, ValueError, r"\(5, 3\).*\(3, 5\)"),
        ("weight", None, TypeError, "weight"),
        ("bias", b[:3], ValueError, r"\(3,\).*\(5,\)"),
        ("bias", b[:, None], ValueError, "column"),
        ("bias", 1.0, ValueError, r"\(5,\)"),
        ("in_features", 2, AttributeError, "in_features"),
        ("out_features", 2, AttributeError, "out_features"),
        ("activation", None, AttributeError, "activation"),
    ],
)
def test_a_refused_assignment_changes_nothing(xp, member, value, error, words):
    layer = Linear(*held(xp))
    with pytest.raises(error, match=words):
        setattr(layer, member, xp.asarray(value))
    assert_linear(xp, layer(xp.asarray(X)), X, W, b)


@pytest.mark.parametrize(
    ("weight", "bias", "options", "words"),
    [
        (W[0], None, {}, "2 axes"),
        (W[None], None, {}, "einlinear"),
        (W, b[:, None], {}, "column"),
        (W, random((4, 5)), {}, r"\(5,\) or \(1, 5\)"),
        (W.T, b, {}, 'layout="in_out"'),
        (W, b, {"layout": "in_out"}, 'layout="out_in"'),
        (W, b, {"layout": "flax"}, '"in_out"'),
        (W, b, {"activation": "swish"}, '"silu"'),
    ],
)
def test_refusals_come_at_construction(xp, weight, bias, options, words):
    with pytest.raises(ValueError, match=words):
        Linear(xp.asarray(weight), xp.asarray(bias), **options)


def test_a_square_weight_is_transposed_by_assignment(xp):
    square = random((3, 3))
    layer = Linear(xp.asarray(square), layout="in_out")
    layer.weight = xp.asarray(square)
    assert_linear(xp, layer(xp.asarray(X)), X, square)


def test_init_is_uniform_within_torchs_bound():
    layer = Linear.init(400, 300, activation="relu", rng=0)
    assert (layer.weight.shape, layer.bias.shape) == ((300, 400), (300,))
    assert (layer.weight.dtype, layer.bias.dtype, layer.activation) == ("float32",) * 2 + ("relu",)
    for values in (layer.weight, layer.bias):
        assert -0.05 <= values.min() < -0.045
        assert 0.045 < values.max() <= 0.05
    assert layer.weight.std() == pytest.approx(0.05 / 3**0.5, rel=0.01)


def test_init_follows_its_seed_or_generator():
    generator = np.random.default_rng(7)
    first, second = (Linear.init(3, 5, rng=generator).weight for _ in range(2))
    np.testing.assert_array_equal(first, Linear.init(3, 5, rng=7).weight)
    assert (first != second).all()
    assert (Linear.init(3, 5).weight != Linear.init(3, 5).weight).any()


def test_one_seed_gives_the_same_values_on_every_backend(xp):
    for dtype in {"float16", "bfloat16", "float32", "float64"} & set(xp.dtypes):
        layer = Linear.init(3, 5, like=xp.asarray(X, dtype), rng=1)
        expected = Linear.init(3, 5, like=X.astype(dtype), rng=1)
        assert_close(xp, layer.weight, expected.weight, dtype, bound=0)
        assert_close(xp, layer.bias, expected.bias, dtype, bound=0)


def test_init_without_bias_or_features():
    assert Linear.init(3, 5, bias=False).bias is None
    np.testing.assert_array_equal(Linear.init(0, 2)(np.ones((3, 0))), np.zeros((3, 2)))
    assert Linear.init(np.int64(3), 0)(X).shape == (4, 0)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((-1, 2), {}, ValueError, "in_features"),
        ((3, 2.0), {}, TypeError, "out_features"),
        ((3, 2), {"like": np.arange(3)}, TypeError, "floating"),
        ((3, 2), {"like": "float32"}, TypeError, "like"),
        ((3, 2), {"activation": "Relu"}, ValueError, '"relu"'),
    ],
)
def test_init_refusals(arguments, options, error, words):
    with pytest.raises(error, match=words):
        Linear.init(*arguments, **options)


@layouts
@pytest.mark.parametrize("saved_as", ["out_in", "in_out"])
def test_state_dict_round_trip(xp, layout, saved_as):
    layer = Linear(*held(xp, layout, (1, 5)), layout=layout)
    tensors = layer.state_dict("fc.", layout=saved_as)
    assert list(tensors) == ["fc.weight", "fc.bias"]
    layer.weight *= 2
    layer.bias *= 2
    weight = assert_close(xp, tensors["fc.weight"], W if saved_as == "out_in" else W.T, "float32")
    if xp.name in IN_PLACE:
        assert weight.flags.c_contiguous
    assert_close(xp, tensors["fc.bias"], b, "float32", bound=0)
    loaded = Linear.from_state_dict(tensors, "fc.", activation="tanh", layout=saved_as)
    assert_linear(xp, loaded(xp.asarray(X)), X, W, b, activation="tanh")


def test_state_dict_is_native_whatever_the_layer_holds():
    tensors = Linear(W.astype(">f4")[::-1], np.broadcast_to(b[0], 5)).state_dict()
    np.testing.assert_array_equal(tensors["weight"], W[::-1], strict=True)
    assert all(tensor.flags.c_contiguous and tensor.flags.writeable for tensor in tensors.values())


def test_from_state_dict_holds_by_reference_and_needs_no_bias(tmp_path):
    layer = Linear.from_state_dict({"weight": W, "other.bias": b})
    assert layer.weight is W
    assert layer.bias is None
    np.savez(tmp_path / "layer.npz", **Linear(W, b).state_dict())
    with np.load(tmp_path / "layer.npz") as archive:
        np.testing.assert_array_equal(Linear.from_state_dict(archive).bias, b)


def test_from_state_dict_lists_the_nearest_keys():
    tensors = {f"blocks.{index}.norm.scale": b for index in range(50)} | {"head.fc.weight": W}
    with pytest.raises(KeyError, match=r"'head.fcweight'.*\['head.fc.weight'") as refusal:
        Linear.from_state_dict(tensors, "head.fc")
    assert len(str(refusal.value)) < 300
    with pytest.raises(TypeError, match="state_dict"):
        Linear.from_state_dict(Linear(W))


@pytest.mark.only(*WITH_HALVES)
def test_a_layer_follows_the_dtype_table(xp):
    half = W.astype("float16")
    layer = Linear(xp.asarray(half))
    assert_linear(xp, layer(xp.asarray(X)), X, half, dtype="float32")
    assert_linear(xp, layer(xp.asarray(X, "float16")), X.astype("float16"), half)


@pytest.mark.only(*WITH_HALVES)
@layouts
def test_pickle(xp, layout):
    layer = Linear(*held(xp, layout), activation="tanh", layout=layout)
    loaded = pickle.loads(pickle.dumps(layer))
    assert_linear(xp, loaded(xp.asarray(X)), X, W, b, activation="tanh")


def test_copies_keep_added_attributes():
    layer = Linear(W, b)
    layer.name = "head"
    shallow, deep = copy.copy(layer), copy.deepcopy(layer)
    assert shallow.name == deep.name == "head"
    assert shallow.weight is W
    assert not np.shares_memory(deep.weight, W)
