"""What CuPy's arrays bring to the rules: their devices, and their own dtypes."""

import cupy
import numpy as np
import pytest
from reference import assert_linear, random

from xplinear import Linear, attention, einlinear, explain, linear, linear_vjp

SHAPES = (8, 3), (5, 3), (5,)


def ones(shape, dtype="float32", device=0):
    with cupy.cuda.Device(device):
        return cupy.asarray(np.ones(shape, dtype))


@pytest.fixture
def _two_gpus():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")


def test_explain():
    found = explain(ones((2, 8, 3)), ones((5, 3)), ones(5), activation="gelu")
    assert (found.backend, found.route, found.shape) == ("cupy", "dot", (2, 8, 5))
    assert (found.dtype, found.flops) == (np.float32, 2 * 16 * 3 * 5)
    assert "one kernel" in str(found)


@pytest.mark.parametrize(
    ("x", "w", "b", "activation", "result", "work"),
    [
        ("float16", "float16", "float16", "relu", "float16", "float16"),
        ("bfloat16", "bfloat16", 0.5, None, "bfloat16", "bfloat16"),
        ("float16", "float16", np.float64(1), None, "float16", "float16"),
        ("float16", "bfloat16", None, None, "float32", "float32"),
        ("float16", "float16", "float32", None, "float32", "float32"),
        ("int32", "float16", None, None, "float16", "float32"),
        ("float16", "float16", "int32", None, "float16", "float32"),
        ("int32", "float32", None, None, "float32", "float32"),
        ("float64", "complex64", None, None, "complex128", "complex128"),
        ("bfloat16", "bfloat16", 1j, None, "complex64", "complex64"),
        ("int8", "bool", 3, None, "int64", "int64"),
        ("int8", "int8", 0.5, None, "float64", "float64"),
        ("int8", "int8", None, "tanh", "float64", "float64"),
    ],
)
def test_the_dtypes_of_the_result_and_of_the_product(xp, x, w, b, activation, result, work):
    X, W, b = random((8, 3), x), random((5, 3), w), random(5, b) if isinstance(b, str) else b
    operands = xp.asarray(X), xp.asarray(W), xp.asarray(b) if isinstance(b, np.ndarray) else b
    found = explain(*operands, activation=activation)
    assert found.dtype == np.dtype(result)
    assert f"one {work} product" in str(found)
    Y = linear(*operands, activation=activation)
    assert_linear(xp, Y, X, W, b, dtype=result, activation=activation)


@pytest.mark.usefixtures("_two_gpus")
def test_the_same_call_on_two_gpus_computes_on_each(xp):
    for device in (0, 1, 0):
        Y = linear(*(ones(shape, device=device) for shape in SHAPES))
        assert Y.device.id == device
        np.testing.assert_array_equal(xp.to_numpy(Y), np.full((8, 5), 4))


@pytest.mark.usefixtures("_two_gpus")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (linear, SHAPES),
        (linear_vjp, SHAPES),
        (Linear, SHAPES[1:]),
        (lambda *operands: einlinear("bn,mn->bm", *operands), SHAPES),
        (attention, [(8, 3), (5, 3), (5, 2)]),
    ],
)
def test_two_gpus_are_refused(function, shapes):
    function(*map(ones, shapes))  # a cached plan is no way around
    for moved in range(len(shapes)):
        operands = [ones(shape, device=int(at == moved)) for at, shape in enumerate(shapes)]
        with pytest.raises(ValueError, match=r"(?=.*CUDA Device 0)(?=.*CUDA Device 1)"):
            function(*operands)


@pytest.mark.parametrize("on_host", range(3))
def test_numpy_beside_cupy_is_refused(on_host):
    operands = [ones(shape) for shape in SHAPES]
    linear(*operands)
    operands[on_host] = operands[on_host].get()
    with pytest.raises(TypeError, match=r"(?=.*cupy)(?=.*numpy)"):
        linear(*operands)


def test_a_layer_holds_views():
    W, b = ones((3, 5), "bfloat16"), ones((1, 5), "bfloat16")
    layer = Linear(W, b, layout="in_out")
    assert (layer.weight.shape, layer.weight.strides) == ((5, 3), (2, 10))
    assert layer.weight.data.mem is W.data.mem
    assert layer.bias.shape == (5,)
