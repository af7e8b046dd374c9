"""`explain` reports the plan that `linear` runs, and computes nothing."""

import contextlib
import dataclasses
import io

import numpy as np
import pytest
from reference import random

from xplinear import Linear, _kernel, explain, linear

pytestmark = pytest.mark.usefixtures("capsys")  # which is UTF-8, even under -s on Windows


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "layout", "shape", "flops"),
    [
        ((4, 3), (5, 3), "out_in", (4, 5), 120),
        ((2, 4, 3), (3, 5), "in_out", (2, 4, 5), 240),
        ((3,), (5, 3), "out_in", (5,), 30),
        ((4, 3), (3,), "in_out", (4,), 24),
        ((0, 3), (5, 3), "out_in", (0, 5), 0),
    ],
)
def test_the_record_matches_the_result(xp, x_shape, w_shape, layout, shape, flops):
    X, W = xp.asarray(random(x_shape, "int8")), xp.asarray(random(w_shape))
    record, result = explain(X, W, 1.0, layout=layout), linear(X, W, 1.0, layout=layout)
    assert record.backend == xp.library
    assert record.shape == tuple(result.shape) == shape
    assert record.dtype == result.dtype
    assert record.flops == flops


def test_the_text_shows_both_formulas_and_the_reason(xp):
    record = explain(*(xp.asarray(random(s)) for s in ((8, 3), (5, 3), 5)), activation="relu")
    paper, batched, result, route = str(record).splitlines()
    assert paper == "paper:   y = relu(W x + b)    x (3,), W (5, 3) → y (5,)"
    assert batched == "batched: Y = relu(X Wᵀ + b)    X (8, 3), W (5, 3), b (5,) → Y (8, 5)"
    assert result == f"result:  float32 on {xp.library}, 240 flops"
    heading, _, reason = route.partition(", because ")
    assert heading == f"route:   {record.route}"
    assert reason


def test_the_text_follows_the_layout():
    assert "Y = X W    X (8, 3), W (3, 5)" in str(
        explain(random((8, 3)), random((3, 5)), layout="in_out")
    )
    assert "y = w · x + b" in str(explain(random((8, 3)), random(3), 1.0))


@pytest.mark.parametrize("encoding", ["cp1252", "cp932", "ascii"])
def test_a_stream_without_the_symbols_gets_ascii(encoding):
    X = random((8, 3))
    matrix, vector = explain(X, random((5, 3))), explain(X, random(3))
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        print(matrix, vector, [matrix], Linear(X), Linear(X).freeze("int8"), flush=True)
    printed = stream.buffer.getvalue().decode("ascii")
    assert "Y = X W^T    X (8, 3), W (5, 3) -> Y (8, 5)" in printed
    assert "y = w . x" in printed


@pytest.mark.parametrize("stream", [None, io.StringIO()], ids=["none", "StringIO"])
def test_a_stream_without_an_encoding_gets_the_symbols(stream):
    with contextlib.redirect_stdout(stream):
        assert "X Wᵀ" in str(explain(random((8, 3)), random((5, 3))))


@pytest.mark.only("jax", "mlx", "strict")
def test_other_libraries_take_the_portable_route(xp):
    assert explain(xp.asarray(random((4, 3))), xp.asarray(random((5, 3)))).route == "portable"


@pytest.mark.only("numpy", "torch")
def test_a_layer_on_the_cpu_takes_the_kernel_where_there_is_one(xp):
    record = explain(xp.asarray(random((4, 384))), xp.asarray(random((384, 384))))
    assert (record.route == "kernel") == (_kernel.ISA is not None)
    assert (_kernel.ISA or _kernel.ABSENCE) in str(record)


def test_numpy_routes_outside_the_kernel():
    assert explain(random((4, 3), "complex64"), random((5, 3))).route == "blas"
    assert explain(random((4, 3), "int8"), random((5, 3), "bool")).route == "integer"


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_a_layer_explains_its_own_call(xp, layout):
    X, W, b = (xp.asarray(random(shape)) for shape in ((8, 3), (3, 3), 3))
    options = {"activation": "relu", "layout": layout}
    assert str(Linear(W, b, **options).explain(X)) == str(explain(X, W, b, **options))


@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_frozen_layer_explains_its_own_call(xp, storage):
    X, W, b = (xp.asarray(random(shape)) for shape in ((8, 3), (5, 3), 5))
    frozen = Linear(W, b, activation="relu").freeze(storage)
    record, plain = frozen.explain(X), explain(X, W, b, activation="relu")
    assert str(record).splitlines()[:3] == str(plain).splitlines()[:3]
    is_packed = xp.name in ("numpy", "torch") and _kernel.ISA is not None
    is_fused = xp.name == "cupy" and storage is not None
    assert record.route == ("kernel" if is_packed else "fused" if is_fused else plain.route)
    with pytest.raises(ValueError, match=r"X\.T"):
        frozen.explain(xp.asarray(random((3, 8))))


@pytest.mark.only("torch")
def test_a_frozen_layer_says_why_it_leaves_the_kernel(xp):
    X = xp.asarray(random((8, 3)))
    record = Linear.init(3, 5, like=X).freeze("int8").explain(X.to_sparse())
    assert record.route == "F.linear"
    assert ("not in dense storage" if _kernel.ISA else _kernel.ABSENCE) in str(record)


def test_nothing_is_computed():
    X = np.broadcast_to(np.float32(1), (10**9, 10**6))
    record = explain(X, X)
    assert (record.shape, record.flops) == ((10**9, 10**9), 2 * 10**24)


def test_the_record_is_read_only():
    with pytest.raises(dataclasses.FrozenInstanceError):
        explain([1.0], [1.0]).route = "kernel"
