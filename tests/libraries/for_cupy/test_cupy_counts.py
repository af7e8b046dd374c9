"""What a call asks of the GPU: one product, one kernel, no copy of W, and no waiting."""

import cuda_simulator
import pytest
from reference import ACTIVATIONS, HALVES, assert_linear, random
from storages import EVERY, TYPICAL, layer_of, weights_of

from xplinear import Linear, einlinear, explain, linear, linear_vjp
from xplinear._backends.cupy.library import CuPyLibrary

pytestmark = pytest.mark.only("cupy-simulated")

REALS = (*HALVES, "float32", "float64")
N, M = 40, 56


def operands(dtype="float32", leading=(6,), layout="out_in"):
    w_shape = (M, N) if layout == "out_in" else (N, M)
    return random((*leading, N), dtype), random(w_shape, dtype) / 4, random(M, dtype)


def recorded(function, *arguments, **options):
    with cuda_simulator.record() as seen:
        result = function(*arguments, **options)
    assert not seen.waits
    assert not seen.copies
    return result, seen


def assert_one_product(seen, X, Y, *, kernels, W=None):
    """Only the result, and a half one's float32 sums, are allocated: no operand was copied."""
    (product,) = seen.products
    assert product.dtype == Y.dtype.name
    assert X.data.ptr in product.operands
    assert W is None or W.data.ptr in product.operands
    assert len(seen.launches) == kernels, seen.launches
    assert seen.allocations == [2 * Y.nbytes] * (Y.dtype.name in HALVES) + [Y.nbytes]


@pytest.mark.parametrize("leading", [(), (1,), (6,), (2, 3), (2, 1, 3)], ids=str)
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("dtype", REALS)
def test_linear_is_one_product_and_one_kernel(xp, dtype, layout, leading):
    values = [each.astype(dtype) for each in operands(dtype, leading, layout)]
    X, W, b = map(xp.asarray, values)
    Y, seen = recorded(linear, X, W, b, activation="gelu", layout=layout)
    assert_one_product(seen, X, Y, W=W, kernels=1)
    assert_linear(xp, Y, *values, activation="gelu", layout=layout)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("bias", ["none", "number", "vector", "residual"])
def test_any_bias_and_activation_share_that_kernel(xp, bias, activation):
    X, W, vector = map(xp.asarray, operands())
    b = {"none": None, "number": 0.5, "vector": vector, "residual": xp.asarray(random((6, M)))}[
        bias
    ]
    Y, seen = recorded(linear, X, W, b, activation=activation)
    assert_one_product(seen, X, Y, W=W, kernels=0 if b is None and activation is None else 1)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_a_transposed_view_of_w_is_read_in_place(xp, layout):
    X, W, b = map(xp.asarray, operands(layout="in_out" if layout == "out_in" else "out_in"))
    Y, seen = recorded(linear, X, W.T, b, layout=layout)
    assert_one_product(seen, X, Y, W=W, kernels=1)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("dtype", REALS)
def test_layers_cost_what_linear_does(xp, dtype, layout):
    X, W, b = (xp.asarray(values, dtype) for values in operands(dtype, (2, 3), layout))
    layer = Linear(W, b, activation="gelu", layout=layout)
    Y, seen = recorded(layer, X)
    assert_one_product(seen, X, Y, W=W, kernels=1)
    for storage in (None, dtype) if dtype in HALVES else (None,):
        Y, seen = recorded(layer.freeze(storage), X)
        assert_one_product(seen, X, Y, kernels=1)


@pytest.mark.parametrize("storage", [name for name in EVERY if name not in (None, "f32")])
def test_few_rows_read_the_compact_weights_in_one_launch(xp, storage):
    activation = "silu" if storage in TYPICAL else None  # each pair is a compilation
    layer = layer_of(xp.asarray, storage, n=512, b=random(19), activation=activation)
    for leading in [(), (2, 4)]:
        X = random((*leading, 512))
        Y, seen = recorded(layer, xp.asarray(X))
        assert (len(seen.launches), seen.products, seen.allocations) == (1, [], [Y.nbytes])
        assert_linear(xp, Y, X, weights_of(xp, layer), random(19), activation=activation)


@pytest.mark.parametrize(
    ("storage", "n"), [("bfloat16", 2051), ("int8", 4133), ("affine4", 4201), ("mxfp4", 3872)]
)
def test_few_rows_read_long_rows_at_any_alignment(xp, storage, n):
    layer, X = layer_of(xp.asarray, storage, n=n, b=random(19)), random((2, n))
    assert_linear(xp, layer(xp.asarray(X)), X, weights_of(xp, layer), random(19))


@pytest.mark.parametrize("storage", [*HALVES, "int8", "int4"])
def test_many_rows_expand_small_weights_once(xp, storage):
    X, W, b = map(xp.asarray, operands(leading=(9,)))
    Y, seen = recorded(Linear(W, b, activation="gelu").freeze(storage), X)
    assert (len(seen.products), len(seen.launches)) == (1, 2)
    assert seen.allocations == [W.nbytes, Y.nbytes]


@pytest.mark.parametrize("storage", ["f16", "q4_0"])
def test_many_rows_expand_large_weights_a_run_at_a_time(xp, storage, monkeypatch):
    monkeypatch.setattr(CuPyLibrary, "expanded_at_once", lambda *_: 32 * 256)
    layer, X = layer_of(xp.asarray, storage, m=101), xp.asarray(random((9, 256)))
    with cuda_simulator.record() as seen:
        Y, pullback = layer.vjp(X)
        pullback(Y)
    assert (len(seen.products), seen.waits) == (2 * 4, [])
    assert max(seen.allocations) == 32 * 256 * 4


def test_rows_wait_only_for_indices_on_the_device(xp):
    layer = layer_of(xp.asarray, "q4_0")
    for indices, reads in [([1, 2], []), (xp.asarray([1, 2]), [1])]:
        with cuda_simulator.record() as seen:
            layer.rows(indices)
        assert [copy.nbytes for copy in seen.copies if copy.direction == "to host"] == reads


@pytest.mark.parametrize("storage", [None, "float16", "int8", "int8_rotated", "int4"])
def test_freezing_waits_only_to_sample_the_rows_and_check_a_storage(xp, storage):
    layer = Linear(xp.asarray(random((192, N))))
    with cuda_simulator.record() as seen:
        layer.freeze(storage)
    reads = {None: [], "float16": [1]}.get(storage, [64 * N * 4, 1])
    assert [copy.nbytes for copy in seen.copies if copy.direction == "to host"] == reads


@pytest.mark.parametrize(("spec", "layout"), [("bln,mn->blm", "out_in"), ("bln,nm->blm", "in_out")])
def test_einlinear_without_batch_axes_costs_what_linear_does(xp, spec, layout):
    X, W, b = map(xp.asarray, operands(leading=(2, 3), layout=layout))
    Y, seen = recorded(einlinear, spec, X, W, b, activation="gelu")
    assert_one_product(seen, X, Y, W=W, kernels=1)


def test_einlinear_multiplies_a_whole_batch_at_once(xp):
    X, W = xp.asarray(random((3, 6, N))), xp.asarray(random((3, M, N)))
    _, seen = recorded(einlinear, "hdn,hmn->hdm", X, W)
    assert [product.batch for product in seen.products] == [3]


def test_a_pullback_is_one_product_for_each_of_dx_and_dw(xp):
    X, W, b = map(xp.asarray, operands())
    Y, pullback = linear_vjp(X, W, b, activation="gelu")
    _, seen = recorded(pullback, Y)
    assert len(seen.products) == 2
    assert W.data.ptr in {address for product in seen.products for address in product.operands}


def test_explain_and_making_a_layer_ask_nothing_of_the_gpu(xp):
    X, W, b = map(xp.asarray, operands())
    _, seen = recorded(lambda: (explain(X, W, b, activation="gelu"), Linear(W, b)))
    assert seen.launches == seen.products == seen.allocations == []
