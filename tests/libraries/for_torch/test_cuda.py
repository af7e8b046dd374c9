"""torch on CUDA. What the plan alone decides is tested on the CPU too."""

import numpy as np
import pytest
import torch
from reference import assert_linear, random
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xplinear import explain, linear
from xplinear._dispatch import route
from xplinear._plan.linear.plan import plan_linear


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


class FirstOperandOfLinear(TorchFunctionMode):
    """Stops at `F.linear`, whose own limits are not under test."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            return args[0]
        return function(*args, **(kwargs or {}))


def as_on_cuda(X, W, b, layout="out_in"):
    """The route that these operands would take on a GPU, run wherever they are."""
    (backend, call, _), _ = plan_linear(X, W, b, None, layout)
    return route(backend, call._replace(device=torch.device("cuda", 0))).run(X, W, b)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("b_shape", [(7,), (1, 7)])
@pytest.mark.parametrize("x_shape", [(5, 4, 8), (3, 2, 5, 8)])
def test_strided_input_reaches_addmm_with_its_bias(xp, x_shape, b_shape, layout):
    X, W, b = random(x_shape), random((7, 8) if layout == "out_in" else (8, 7)), random(b_shape)
    operands = xp.asarray(X).transpose(0, 1), xp.asarray(W), xp.asarray(b)
    with Operators() as operators:
        Y = as_on_cuda(*operands, layout)
    assert "addmm" in operators.names
    assert not operators.names & {"add", "add_", "mm", "bmm"}
    assert_linear(xp, Y, X.swapaxes(0, 1), W, b, layout=layout)


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls these layouts prototypes
@pytest.mark.parametrize("form", ["sparse", "strided", "jagged"])
def test_sparse_and_nested_input_is_not_reshaped(xp, form):
    dense, W, b = (xp.asarray(random(shape)) for shape in ((2, 4, 8), (7, 8), 7))
    if form == "sparse":
        X = dense.to_sparse()
    else:
        X = torch.nested.nested_tensor([dense[0], dense[1, :3]], layout=getattr(torch, form))
    with FirstOperandOfLinear():
        assert as_on_cuda(X, W, b) is X


@pytest.mark.only("torch")
def test_cuda_refusals_need_no_gpu():
    with FakeTensorMode():
        X, W = (
            torch.empty(shape, dtype=torch.int32, device="cuda:0") for shape in ((8, 3), (5, 3))
        )
        with pytest.raises(TypeError, match=r"int64 on cuda:0.*floating"):
            linear(X, W)
        assert explain(X, W, activation="relu").dtype == torch.float32
        with pytest.raises(ValueError, match=r"cuda:0.*cuda:1"):
            linear(torch.empty(8, 3, device="cuda:0"), torch.empty(5, 3, device="cuda:1"))


@pytest.mark.only("torch-cuda")
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32", "int64"])
def test_integers_need_a_floating_result(xp, dtype):
    X, W = random((8, 3), dtype), random((5, 3), dtype)
    with pytest.raises(TypeError, match=r"cannot multiply int64 on cuda"):
        linear(xp.asarray(X), xp.asarray(W))
    assert_linear(xp, linear(xp.asarray(X), xp.asarray(W), 0.5), X, W, 0.5, dtype="float32")


@pytest.mark.only("torch-cuda")
def test_a_cpu_operand_is_refused(xp):
    with pytest.raises(ValueError, match=r"cuda:0.*cpu"):
        linear(xp.asarray(random((8, 3))), torch.ones(5, 3))


@pytest.mark.only("torch-cuda")
def test_a_call_can_be_captured_in_a_graph(xp):
    X, W, b = random((2, 4, 8)), random((7, 8)), random(7)
    operands = [xp.asarray(np.zeros_like(X)), xp.asarray(W), xp.asarray(b)]
    linear(*operands, activation="gelu")  # cuBLAS cannot make its handle during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        Y = linear(*operands, activation="gelu")
    operands[0].copy_(xp.asarray(X))
    graph.replay()
    assert_linear(xp, Y, X, W, b, activation="gelu")
