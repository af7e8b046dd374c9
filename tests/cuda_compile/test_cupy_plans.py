"""Refusals and plans for real `cupy.ndarray`s, which need no GPU until they compute."""

import itertools
import math

import cupy
import numpy as np
import pytest
import reference
from reference import random

from xplinear import Linear, attention, einlinear, explain, linear, linear_vjp
from xplinear._backends import signature
from xplinear._backends.cupy import bias_repeats, product, working_dtype
from xplinear._plan import plan_linear


def unbacked(shape, dtype="float32", device=0):
    """An array with a shape, strides and a device, over an address that nothing reads."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = cupy.cuda.UnownedMemory(512, size, None, device_id=device)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def planned(X, W, b=None, activation=None, layout="out_in"):
    return plan_linear(X, W, b, activation, layout)[0]


def test_explain():
    found = explain(unbacked((2, 8, 3)), unbacked((5, 3)), unbacked((5,)), activation="gelu")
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
def test_dtypes(x, w, b, activation, result, work):
    X, W = unbacked((8, 3), x), unbacked((5, 3), w)
    b = unbacked((5,), b) if isinstance(b, str) else b
    assert explain(X, W, b, activation=activation).dtype == np.dtype(result)
    assert working_dtype(planned(X, W, b, activation).call) == work


@pytest.mark.parametrize(("x", "w"), [((9,), (9,)), ((1, 9), (1, 9)), ((1, 1, 9), (9,))])
def test_a_single_half_precision_result_is_computed_in_float32(x, w):
    assert working_dtype(planned(unbacked(x, "float16"), unbacked(w, "float16")).call) == "float32"


@pytest.mark.parametrize("x", [(3,), (8, 3), (2, 4, 3), (0, 3), (2, 0, 3), (4, 0)])
@pytest.mark.parametrize("m", [(), (0,), (1,), (5,)])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_the_planned_product_has_the_right_axes(x, m, layout):
    # It calls only `reshape`, `T` and `dot`, which CuPy takes from NumPy.
    w = (*m, x[-1]) if layout == "out_in" else (x[-1], *m)
    call = planned(unbacked(x), unbacked(w), layout=layout).call
    X, W = random(x, "int64"), random(w, "int64", seed=1)
    Y = product(call, "float32")(X, W)
    expected = reference.linear(X, W, layout=layout).astype("int64")
    np.testing.assert_array_equal(Y, expected, strict=True)


def test_bias_repeats_only_where_flat_indexing_is_right():
    for shape in itertools.product([1, 2, 3], repeat=3):
        for kept in itertools.product([False, True], repeat=3):
            full = [length if keep else 1 for length, keep in zip(shape, kept, strict=True)]
            for b_shape in (tuple(full[start:]) for start in range(4)):
                b = np.arange(math.prod(b_shape)).reshape(b_shape)
                repeats = np.array_equal(np.resize(b, shape), np.broadcast_to(b, shape))
                assert bias_repeats(b_shape, shape) == repeats, (b_shape, shape)


def test_a_plan_is_reused_for_other_arrays_and_strides():
    first = planned(unbacked((8, 3)), unbacked((5, 3)), unbacked((5,)))
    assert planned(unbacked((3, 8)).T, unbacked((5, 6))[:, ::2], unbacked((5,))) is first


def test_a_signature_tells_apart_all_that_a_plan_depends_on():
    shapes = [(5, 5), (5, 5), (5,)]
    calls = [[unbacked(shape) for shape in shapes]]
    for position, shape in enumerate(shapes):
        for other in (unbacked((1, *shape)), unbacked(shape, "float16"), unbacked(shape, device=1)):
            calls.append([*calls[0][:position], other, *calls[0][position + 1 :]])
    calls += [[*calls[0][:2], b] for b in (None, 1, 1.0, 1j)]
    assert len({signature(*operands) for operands in calls}) == len(calls)


def test_a_plan_holds_the_operands_device():
    for device in (0, 1):
        call = planned(unbacked((8, 3), device=device), unbacked((5, 3), device=device)).call
        assert call.device == cupy.cuda.Device(device)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (linear, [(8, 3), (5, 3), (5,)]),
        (linear_vjp, [(8, 3), (5, 3), (5,)]),
        (Linear, [(5, 3), (5,)]),
        (lambda *operands: einlinear("bn,mn->bm", *operands), [(8, 3), (5, 3), (5,)]),
        (attention, [(8, 3), (5, 3), (5, 2)]),
    ],
)
def test_two_gpus_are_refused(function, shapes):
    explain(unbacked((8, 3)), unbacked((5, 3)), unbacked((5,)))  # a cached plan is no way around
    for moved in range(len(shapes)):
        operands = [unbacked(shape, device=int(at == moved)) for at, shape in enumerate(shapes)]
        with pytest.raises(ValueError, match=r"(?=.*CUDA Device 0)(?=.*CUDA Device 1)"):
            function(*operands)


@pytest.mark.parametrize("on_host", range(3))
def test_numpy_beside_cupy_is_refused(on_host):
    operands = [unbacked((8, 3)), unbacked((5, 3)), unbacked((5,))]
    explain(*operands)
    operands[on_host] = np.zeros(operands[on_host].shape, "float32")
    with pytest.raises(TypeError, match=r"(?=.*cupy)(?=.*numpy)"):
        linear(*operands)


@pytest.mark.parametrize(
    ("shapes", "mention"),
    [
        ([(8, 3), (3, 5)], 'layout="in_out"'),
        ([(3, 8), (5, 3)], r"X\.T"),
        ([(5, 3), (5, 3), (5, 1)], "column"),
        ([(8, 3), (5, 3), (8,)], r"\(5,\)"),
        ([(8, 3), (2, 5, 3)], "einlinear"),
        ([(), (5, 3)], "X is 0-D"),
    ],
)
def test_shapes_are_refused(shapes, mention):
    with pytest.raises(ValueError, match=mention):
        linear(*map(unbacked, shapes))


def test_dtypes_are_refused():
    with pytest.raises(TypeError, match="uint64"):
        linear(unbacked((8, 3), "uint64"), unbacked((5, 3)))
    with pytest.raises(TypeError, match="complex"):
        linear(unbacked((8, 3), "complex64"), unbacked((5, 3)), activation="relu")


def test_a_layer_holds_views():
    W, b = unbacked((3, 5), "bfloat16"), unbacked((1, 5), "bfloat16")
    layer = Linear(W, b, layout="in_out")
    assert (layer.weight.shape, layer.weight.strides) == ((5, 3), (2, 10))
    assert layer.weight.data.mem is W.data.mem
    assert layer.bias.shape == (5,)
