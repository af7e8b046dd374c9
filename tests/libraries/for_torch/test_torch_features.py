"""`linear` keeps every framework feature that `F.linear` has."""

import functools
import io
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import ACTIVATIONS
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from xplinear import explain, linear

pytestmark = pytest.mark.only("torch")

OWN = {
    None: lambda Z: Z,
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu2": lambda Z: Z.clamp(min=0) ** 2,
    "quick_gelu": lambda Z: F.silu(1.702 * Z) / 1.702,
    "leaky_relu": F.leaky_relu,
    "softplus": lambda Z: torch.logaddexp(Z, torch.zeros_like(Z)),
}
# Large enough that an eager call takes the kernel.
N, M = 400, 390


def tensors(*shapes, **options):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randint(-8, 9, shape, generator=generator).div(16).to(**options) for shape in shapes
    ]


class Block(torch.nn.Module):
    """Every form of call in one module. With `own`, in torch's spelling."""

    def __init__(self):
        super().__init__()
        self.W, self.b = map(torch.nn.Parameter, tensors((M, N), (M,)))

    def forward(self, X):
        H = linear(X, self.W, self.b, activation="relu")
        Y = linear(H, self.W, X, layout="in_out")
        return Y, linear(X, self.W[0], 0.5), linear(X.half(), self.W, self.b[None])

    def own(self, X):
        Z = F.linear(X, self.W, self.b)
        return Z.relu() @ self.W + X, X @ self.W[0] + 0.5, Z


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize(
    ("w_shape", "b_shape", "layout"),
    [((2, 3), (2,), "out_in"), ((3, 2), (2, 1, 2), "in_out"), ((3,), (1,), "out_in")],
)
def test_backward_double_backward_and_forward_mode(activation, w_shape, b_shape, layout):
    operands = tensors((2, 1, 3), w_shape, b_shape, dtype=torch.float64)
    operands = [(operand + 0.01).requires_grad_() for operand in operands]  # off ReLU's corner
    function = functools.partial(linear, activation=activation, layout=layout)
    with warnings.catch_warnings():
        # torch scripts its forward-mode formulas on first use.
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        assert torch.autograd.gradcheck(function, operands, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


def test_parameters_receive_gradients():
    block, (X,) = Block(), tensors((4, N))
    found, expected = (
        torch.autograd.grad(sum(Y.sum() for Y in outputs), [block.W, block.b])
        for outputs in (block(X), block.own(X))
    )
    assert_close(found, expected)


def test_gradients_pass_through_promotion_and_beside_lists():
    X = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    W = torch.ones(4, 3, dtype=torch.float64, requires_grad=True)
    linear(X, W, [1.0, 2.0, 3.0, 4.0]).sum().backward()
    assert_close(X.grad, torch.full_like(X, 4))
    assert_close(W.grad, torch.full_like(W, 2))


def test_relus_slope_at_zero_is_zero():
    z = torch.tensor([[-1.0], [0.0], [1.0]], requires_grad=True)
    linear(z, [1.0], activation="relu").sum().backward()
    assert z.grad.flatten().tolist() == [0, 0, 1]


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("b_shape", [(M,), (1, M), (4, M), ()], ids=str)
@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_decides_the_dtype_with_any_bias(cast, b_shape, activation):
    X, W, b = tensors((4, N), (M, N), b_shape)
    expected = OWN[activation](X @ W.T + b).to(cast)
    with torch.autocast("cpu", cast):
        for x in (X, X.half(), X.bfloat16()):
            assert_close(linear(x, W, b, activation=activation), expected, atol=0.04, rtol=0.016)
            assert explain(x, W, b).dtype == cast
    assert linear(X, W, b, activation=activation).dtype == torch.float32


@pytest.mark.parametrize(
    ("x", "w", "expected"),
    [
        (torch.float64, torch.float32, torch.float64),
        (torch.int8, torch.int8, torch.int64),
        (torch.int8, torch.float16, torch.bfloat16),
        (torch.complex64, torch.float32, torch.complex64),
    ],
)
@pytest.mark.parametrize("w_shape", [(5, 3), (3,)], ids=str)
def test_autocast_comes_after_promotion(x, w, expected, w_shape):
    operands = torch.ones(4, 3, dtype=x), torch.ones(w_shape, dtype=w), 1
    with torch.autocast("cpu"):
        assert linear(*operands).dtype == explain(*operands).dtype == expected


def test_the_default_dtype_is_read_at_each_call():
    integers = torch.ones(2, 3, dtype=torch.int32)
    assert linear(integers, integers, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert linear(integers, integers, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


FIRST_CALL = """
import warnings
import torch
import xplinear

def layer(X, W, b):
    return xplinear.linear(X, W, b, activation="relu")

compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
W, b = torch.randn(400, 400), torch.randn(400)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    X = torch.randn(4, 400)
    torch.testing.assert_close(compiled(X, W, b), torch.nn.functional.linear(X, W, b).relu())
assert not caught, [str(warning.message) for warning in caught]

# Neither eager calls nor imports may invalidate what was compiled.
layer(X, W, b), layer(X[0], W, b)
import colorsys
with torch.compiler.set_stance("fail_on_recompile"):
    compiled(X, W, b)
"""


@pytest.mark.one_graph
def test_compile_as_the_first_call_of_a_process():
    command = [sys.executable, "-c", FIRST_CALL]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.one_graph
def test_compile_with_dynamic_shapes_makes_one_graph():
    block, graphs = Block(), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for X in tensors((4, N), (7, N), (600, N)):
        assert_close(compiled(X), block.own(X))
    assert len(graphs) == 1


@pytest.mark.one_graph
def test_compile_with_numbers_and_lists():
    def layer(X, scale):
        return linear(X, X, scale), linear(X, [[1.0, 2.0, 3.0]], [4])

    (X,) = tensors((2, 3))
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for scale in (0.5, 1.5, 2, 3):
        assert_close(compiled(X, scale), layer(X, scale))


def test_a_refusal_survives_compile():
    compiled = torch.compile(lambda X, W: linear(X, W), backend="eager")  # noqa: PLW0108
    with pytest.raises(ValueError, match='layout="in_out"'):
        compiled(*tensors((8, 3), (3, 5)))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("leading", [(), (3,)], ids=str)
@pytest.mark.one_graph
def test_export_with_a_dynamic_batch(strict, leading):
    block = Block()
    example, *others = tensors(*((rows, *leading, N) for rows in (4, 1, M, N)))
    dynamic = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(block, (example,), dynamic_shapes=dynamic, strict=strict)
    for X in others:
        assert_close(program.module()(X), block.own(X))


def test_symbolic_tracing_through_vmap():
    X, W, other = tensors((2, 4, 3), (5, 3), (3, 7, 3))
    traced = make_fx(torch.vmap(lambda X, W: linear(X, W), (0, None)), tracing_mode="symbolic")  # noqa: PLW0108
    assert_close(traced(X, W)(other, W), other @ W.T)


def test_a_jit_trace_serves_other_batches():
    block, (X, other) = Block(), tensors((4, N), (7, N))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", ".*torch.jit.*(deprecated|not supported)")
        block(X)
        file = io.BytesIO()
        torch.jit.save(torch.jit.trace(block, X), file)
        assert_close(torch.jit.load(io.BytesIO(file.getvalue()))(other), block.own(other))


@pytest.mark.parametrize("b_shape", [(M,), (4, M), ()], ids=str)
@pytest.mark.parametrize("position", range(3))
def test_vmap_over_any_one_operand(position, b_shape):
    operands = tensors((4, N), (M, N), b_shape)
    operands[position] = torch.stack([operands[position], -operands[position]])
    axes = tuple(0 if index == position else None for index in range(3))
    found = torch.vmap(functools.partial(linear, activation="relu"), axes)(*operands)
    assert_close(found, torch.vmap(lambda X, W, b: (X @ W.T + b).relu(), axes)(*operands))


def test_per_sample_gradients():
    def gradients(layer):
        gradient = torch.func.grad(lambda x, W, b: layer(x, W, b).square().sum(), (1, 2))
        return torch.vmap(gradient, (0, None, None))(*tensors((3, N), (M, N), (M,)))

    assert_close(gradients(linear), gradients(F.linear))


def test_meta_tensors_give_a_meta_result():
    X, W = tensors((4, N), (M, N), device="meta")
    Y = linear(X, W.half(), [0.0] * M, activation="gelu")
    assert (Y.device.type, Y.shape, Y.dtype) == ("meta", (4, M), torch.float32)


@pytest.mark.parametrize("position", range(3))
def test_meta_beside_cpu_is_refused(position):
    operands = tensors((4, 3), (5, 3), (5,))
    linear(*operands)
    operands[position] = operands[position].to("meta")
    with pytest.raises(ValueError, match=r"cpu.*meta|meta.*cpu"):
        linear(*operands)


def test_fake_tensors_and_a_default_device():
    X, W = tensors((4, N), (M, N))
    with FakeTensorMode() as mode:
        assert linear(mode.from_tensor(X), mode.from_tensor(W)).shape == (4, M)
    with torch.device("meta"):
        Y = linear(X, W, [0.0] * M)
    assert_close(Y, X @ W.T)


@pytest.mark.parametrize("position", range(3))
def test_a_subclass_sees_the_call_and_comes_back(position):
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), options=None):
            seen.append(function)
            return super().__torch_function__(function, types, arguments, options)

    operands = tensors((4, N), (M, N), (M,))
    expected = F.linear(*operands)
    operands[position] = operands[position].as_subclass(Logged)
    Y = linear(*operands)
    assert type(Y) is Logged
    assert F.linear in seen
    assert_close(Y.as_subclass(torch.Tensor), expected)


def test_the_flop_counter_agrees_with_explain():
    from torch.utils.flop_counter import FlopCounterMode

    operands = tensors((2, 4, N), (M, N), (M,))
    with FlopCounterMode(display=False) as counter:
        linear(*operands)
    assert counter.get_total_flops() == explain(*operands).flops


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
@pytest.mark.parametrize(
    ("layout", "position"), [(torch.sparse_coo, 0), (torch.sparse_csr, 0), (torch.sparse_csr, 1)]
)
def test_sparse_operands(layout, position):
    X, W, b = operands = tensors((4, N), (M, N), (M,))
    operands[position] = operands[position].to_sparse(layout=layout)
    assert_close(linear(*operands, activation="relu"), F.linear(X, W, b).relu())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_operands(layout):
    *parts, W, b = tensors((2, N), (5, N), (M, N), (M,))
    X = torch.nested.nested_tensor(parts, layout=layout)
    found = linear(X, W, b, activation="gelu").unbind()
    assert_close(list(found), [F.gelu(F.linear(part, W, b)) for part in parts])
    record = explain(X, W, b)
    assert (record.shape[::2], record.flops) == ((2, M), None)
    with pytest.raises(ValueError, match='layout="in_out"'):
        linear(X, W.T)


def test_lazily_conjugated_operands():
    X = torch.tensor([[1 + 2j]])
    assert linear(X, X.conj()).item() == 5


def test_other_dtypes_are_named():
    for dtype in (torch.float8_e4m3fn, torch.uint64):
        with pytest.raises(TypeError, match=f"W has dtype {str(dtype).removeprefix('torch.')}"):
            linear(torch.ones(2, 3), torch.ones(4, 3).to(dtype))


def test_bfloat16_rows_from_numpy_join_torch():
    rows = list(np.ones((2, 3), "bfloat16"))
    ones = torch.ones(4, 3, dtype=torch.bfloat16)
    assert_close(linear(rows, ones), torch.full((2, 4), 3, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("leading", "m", "b_shape"),
    [((), 1, (1,)), ((2,), 1, (1,)), ((2, 3), 1, ()), ((2,), 3, ()), ((2,), 3, (2, 3))],
)
def test_a_half_precision_bias_is_added_before_rounding_as_in_torch(leading, m, b_shape):
    # The product, 90000, overflows float16; the result does not.
    X = torch.full((*leading, 1), 300.0, dtype=torch.float16)
    W = torch.full((m, 1), 300.0, dtype=torch.float16)
    b = torch.full(b_shape, -60000.0, dtype=torch.float16, requires_grad=True)
    Y = linear(X, W, b)
    assert_close(Y, torch.full((*leading, m), 30000.0, dtype=torch.float16))
    Y.sum().backward()
    assert_close(b.grad, torch.full_like(b, Y.numel() / b.numel()))


def test_half_precision_sparse_weights_take_a_residual():
    X, W, b = (torch.ones(shape, dtype=torch.bfloat16) for shape in [(4, 3), (2, 3), (4, 2)])
    assert_close(linear(X, W.to_sparse(), b), 4 * b)
