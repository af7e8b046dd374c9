"""What `linear` and `explain` refuse, and that the messages name the cause and the mend."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from reference import ACTIVATIONS

from xplinear import Linear, einlinear, explain, linear

IN_OUT, OUT_IN = 'layout="in_out"', 'layout="out_in"'
TRANSPOSE, ORDER, COLUMN = "X.T", "X comes first", "is a column"
MENDS = (IN_OUT, OUT_IN, TRANSPOSE, ORDER, COLUMN)


def refusal(error, *operands, **options):
    """The message, which is the same from `linear` and `explain`."""
    messages = set()
    for function in (linear, explain):
        with pytest.raises(error) as caught:
            function(*operands, **options)
        messages.add(str(caught.value))
    (message,) = messages
    return message


def ones(xp, *shapes):
    return [None if shape is None else xp.asarray(np.ones(shape, "float32")) for shape in shapes]


@pytest.mark.parametrize(
    ("x", "w", "b", "layout", "mentions"),
    [
        ((8, 3), (3, 5), None, "out_in", ["(8, 3)", "(3, 5)", IN_OUT]),
        ((2, 8, 3), (3, 5), (5,), "out_in", ["(2, 8, 3)", "(3, 5)", IN_OUT]),
        ((8, 3), (5, 3), (5,), "in_out", ["(8, 3)", "(5, 3)", OUT_IN]),
        ((3, 8), (5, 3), None, "out_in", ["(3, 8)", "(5, 3)", "rows", TRANSPOSE]),
        ((3, 1), (5, 3), (5,), "out_in", ["(3, 1)", "rows", TRANSPOSE]),
        ((3, 8), (3,), None, "out_in", ["(3, 8)", "(3,)", TRANSPOSE]),
        ((3, 1), (5, 3), (5, 1), "out_in", [TRANSPOSE, COLUMN]),
        ((3, 8), (3, 5), (5,), "out_in", [TRANSPOSE, IN_OUT]),
        ((3, 5), (5, 3), None, "out_in", [TRANSPOSE, IN_OUT]),
        ((5, 3), (3,), (5,), "out_in", [ORDER]),
        ((5, 3), (3,), (5, 1), "out_in", [ORDER, COLUMN]),
        ((5, 3), (8, 3), (5,), "out_in", [ORDER]),
        ((5, 3), (3, 1), (5, 1), "out_in", [ORDER, TRANSPOSE, COLUMN]),
        ((5, 3), (3, 8), (5,), "out_in", [ORDER, TRANSPOSE]),
        ((5, 3), (2, 8, 3), (5,), "out_in", [ORDER]),
        ((8, 3), (5, 3), (5, 1), "out_in", ["(5, 1)", COLUMN]),
        ((5, 3), (5, 3), (5, 1), "out_in", ["(5, 1)", COLUMN]),
        ((3,), (5, 3), (5, 1), "out_in", ["(5, 1)", COLUMN]),
        ((8, 3), (5, 3), (8,), "out_in", ["(8,)", "(5,)", ORDER]),
        ((8, 3), (5, 3), (4,), "out_in", ["(4,)", "(5,)"]),
        ((8, 3), (5, 3), (1, 1), "out_in", ["(1, 1)", "(5,)"]),
        ((8, 3), (5, 3), (2, 8, 5), "out_in", ["(2, 8, 5)", "(8, 5)"]),
        ((8, 3), (5, 3), (1, 8, 5), "out_in", ["(1, 8, 5)", "(8, 5)"]),
        ((1, 3), (5, 3), (8, 5), "out_in", ["(8, 5)", "(1, 5)"]),
        ((3,), (5, 3), (2, 5), "out_in", ["(2, 5)", "(5,)"]),
        ((2, 8, 3), (3,), (8,), "out_in", ["(8,)", "scalar"]),
        ((8, 4), (5, 3), None, "out_in", ["(8, 4)", "(5, 3)"]),
        ((8, 1), (5, 3), None, "out_in", ["(8, 1)", "(5, 3)"]),
        ((0, 4), (5, 3), None, "out_in", ["(0, 4)", "(5, 3)"]),
        ((), (5, 3), None, "out_in", ["X is 0-D"]),
        ((8, 3), (), None, "out_in", ["W is 0-D"]),
        ((2, 8, 3), (2, 5, 3), None, "out_in", ["W has shape (2, 5, 3)", "einlinear"]),
        ((8, 3), (2, 5, 3), None, "out_in", ["einlinear", ORDER]),
    ],
    ids=lambda value: "" if isinstance(value, list) else str(value),
)
def test_shapes_get_the_mends_that_fit_and_no_others(xp, x, w, b, layout, mentions):
    message = refusal(ValueError, *ones(xp, x, w, b), layout=layout)
    for mention in mentions:
        assert mention in message
    assert {mend for mend in MENDS if mend in message} <= set(mentions)


def test_exactly_the_calls_whose_shapes_fit_are_accepted():
    shapes = [s for rank in range(4) for s in itertools.product((1, 2, 3), repeat=rank)]
    arrays = {shape: np.ones(shape) for shape in shapes}
    small = [shape for shape in shapes if len(shape) < 3]
    for x, w, b in itertools.product([*small, (2, 3, 2), (1, 2, 3)], [*small, (2, 2, 2)], shapes):
        fits = len(x) > 0 and len(w) in (1, 2) and x[-1] == w[-1]
        y = x[:-1] + w[:-1]
        if fits and b not in ((), (1,)):
            inside = len(b) <= len(y) and all(i in (1, j) for i, j in zip(b[::-1], y[::-1]))  # noqa: B905
            fits = len(w) == 2 and b[-1] == w[0] and (inside or b == (1, w[0]))
        try:
            found = explain(arrays[x], arrays[w], arrays[b]).shape
        except ValueError:
            found = None
        assert found == (y if fits else None), (x, w, b)


@pytest.mark.parametrize("argument", ["X", "W", "b"])
@pytest.mark.parametrize(
    ("value", "error", "cause"),
    [
        ("1.5", TypeError, "text"),
        ([["a", "b", "c"]], TypeError, "text"),
        ([[1.0, None, 3.0]], TypeError, "not machine numbers"),
        ({"weight": 1}, TypeError, "dict"),
        ((value for value in range(3)), TypeError, "generator"),
        ([[1, 2, 3], [4, 5]], ValueError, "ragged"),
        ([[1, 2, 3], 4], ValueError, "ragged"),
        (np.ma.masked_equal([[1.0, 2.0, 3.0]], 2), TypeError, "filled"),
        (list(np.ma.masked_equal([[1.0, 2.0, 3.0]], 2)), TypeError, "filled"),
        ([np.ones(3), np.ma.masked_equal([1.0, 2.0, 3.0], 2)], TypeError, "filled"),
        ([[1.0, 2.0, 3.0], np.ma.masked_equal([1.0, 2.0, 3.0], 2)], TypeError, "filled"),
    ],
)
def test_what_is_not_an_array_of_numbers(xp, argument, value, error, cause):
    operands = dict(zip("XWb", ones(xp, (1, 3), (3, 3), (3,)), strict=True)) | {argument: value}
    message = refusal(error, *operands.values())
    assert message.startswith(f"{argument} ")
    assert cause in message


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 3, 8), [1]), ((3, 3, 4, 8), [0, 1]), ((2, 4, 8), [])]
)
def test_features_on_an_earlier_axis_are_pointed_out(xp, shape, axes):
    message = refusal(ValueError, *ones(xp, shape, (5, 3)))
    assert [axis for axis in range(4) if f"moveaxis(X, {axis}, -1)" in message] == axes


def test_none_and_numbers_are_not_matrices(xp):
    (matrix,) = ones(xp, (3, 3))
    assert refusal(TypeError, None, matrix).startswith("X is None")
    assert refusal(TypeError, matrix, None).startswith("W is None")
    assert refusal(ValueError, 2.0, matrix).startswith("X is 0-D")
    assert refusal(ValueError, matrix, np.float32(2)).startswith("W is 0-D")


@pytest.mark.parametrize("value", ["ReLU", "softmax", "", np.tanh, ["relu"], True, np.ones(2)])
def test_unknown_options_list_the_valid_values(xp, value):
    operands = ones(xp, (2, 3), (3, 3))
    linear(*operands)  # a cached plan must not let a bad option through
    message = refusal(ValueError, *operands, activation=value)
    assert all(f'"{name}"' in message for name in ACTIVATIONS)
    message = refusal(ValueError, *operands, layout=value)
    assert '"out_in"' in message
    assert '"in_out"' in message


def test_options_are_keyword_only():
    with pytest.raises(TypeError, match="positional"):
        linear(np.ones(3), np.ones((3, 3)), None, "relu")


def test_complex_operands_take_no_activation(xp):
    X, W = ones(xp, (2, 3), (3, 3))
    Z = xp.asarray(np.ones((2, 3), "complex64"))
    assert "complex64" in refusal(TypeError, Z, W, activation="tanh")
    assert "complex64" in refusal(TypeError, X, W, 1j, activation="relu")


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        (np.uint64, "uint64"),
        (ml_dtypes.float8_e4m3fn, "float8_e4m3fn"),
        (ml_dtypes.float8_e5m2, "float8_e5m2"),
        (object, "object"),
        ("U3", "str"),
        ("timedelta64[s]", "timedelta64"),
        *([(np.longdouble, "longdouble")] if np.dtype(np.longdouble).itemsize > 8 else []),
    ],
)
def test_unsupported_numpy_dtypes_are_named(position, dtype, name):
    operands = [np.ones((2, 3)), np.ones((3, 3)), np.ones(3)]
    operands[position] = operands[position].astype(dtype)
    assert refusal(TypeError, *operands).startswith(f"{'XWb'[position]} has dtype {name}")


@pytest.mark.only("torch", "torch-cuda", "cupy", "dask", "mlx", "strict")
def test_uint64_is_refused_in_every_library(xp):
    X = xp.asarray(np.ones((2, 3), "uint64"))
    assert "X has dtype uint64" in refusal(TypeError, X, *ones(xp, (3, 3)))


@pytest.mark.only("torch", "torch-cuda", "cupy", "mlx", "strict")
@pytest.mark.parametrize("position", range(3))
def test_two_libraries_are_both_named(xp, position):
    shapes = (2, 3), (3, 3), (3,)
    ours, numpys = ones(xp, *shapes), [np.ones(shape, "float32") for shape in shapes]
    ours[position], numpys[position] = numpys[position], ours[position]
    for operands in (ours, numpys):
        message = refusal(TypeError, *operands)
        assert "numpy" in message
        assert xp.library in message


@pytest.mark.only("torch", "torch-cuda", "cupy", "jax", "dask", "mlx", "strict")
def test_a_list_of_another_librarys_arrays_is_not_copied_to_the_host(xp):
    assert "stack" in refusal(TypeError, ones(xp, (3,), (3,)), *ones(xp, (3, 3)))


@pytest.mark.only("strict")
@pytest.mark.parametrize("position", range(3))
def test_two_devices_are_both_named(xp, position):
    operands = ones(xp, (2, 3), (3, 3), (3,))
    strict = operands[0].__array_namespace__()
    operands[position] = strict.ones(operands[position].shape, device=strict.Device("device2"))
    message = refusal(ValueError, *operands)
    assert "device1" in message
    assert "device2" in message


@pytest.mark.only("dask")
def test_a_lazy_collection_that_is_no_array_is_not_computed(xp):
    import dask

    assert "lazy" in refusal(TypeError, dask.delayed(pytest.fail)("computed"), *ones(xp, (3, 3)))


def test_a_layer_in_place_of_its_weights(xp):
    X, W = ones(xp, (2, 3), (5, 3))
    layer = Linear(W)
    assert "frozen(X)" in refusal(TypeError, X, layer.freeze())
    assert "frozen(X)" in refusal(TypeError, layer.freeze(), X)
    assert "layer(X), or pass layer.weight" in refusal(TypeError, X, layer)
    for call in (lambda W: einlinear("bn,mn->bm", X, W), Linear, lambda W: linear(X, [W, W])):
        with pytest.raises(TypeError, match=r"W holds a FrozenLinear.*frozen\.thaw\(\)\.weight"):
            call(layer.freeze())
