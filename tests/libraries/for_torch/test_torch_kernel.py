"""One test for each condition under which a CPU tensor may go to the compiled kernel.

All of them must hold without the kernel too, where every call goes to `F.linear`.
"""

import itertools
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from xplinear import _kernel, explain, linear
from xplinear._backends.torch import heuristics, states
from xplinear._plan.cache import FastPath
from xplinear._plan.linear.plan import plan_linear

pytestmark = pytest.mark.only("torch")
each_operand = pytest.mark.parametrize("position", range(3), ids=list("XWb"))


@pytest.fixture
def operands():
    """X, W and b with exact sums, whose plan is cached and takes the kernel."""
    generator = torch.Generator().manual_seed(0)
    shapes = (4, 512), (512, 512), (512,)
    tensors = [torch.randint(-4, 5, shape, generator=generator).float() for shape in shapes]
    assert takes_kernel(*tensors) == (_kernel.ISA is not None)
    return tensors


def takes_kernel(*operands):
    return explain(*operands).route == "kernel"


def test_the_route_that_is_reported_is_the_one_that_runs(operands):
    with torch.profiler.profile(acc_events=True) as profile:
        Y = linear(*operands)
    names = {event.name for event in profile.events()}
    assert ("aten::linear" not in names) == takes_kernel(*operands)
    assert_close(Y, F.linear(*operands))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_take_the_kernel_where_no_gradient_is_needed(operands, mode):
    parameters = [torch.nn.Parameter(operand) for operand in operands]
    with mode():
        assert takes_kernel(*parameters) == (_kernel.ISA is not None)
        assert_close(linear(*parameters), F.linear(*operands))


def test_operands_keep_their_version_and_resizable_storage(operands):
    linear(*operands)
    assert all(t._version == 0 and t.untyped_storage().resizable() for t in operands)


@pytest.mark.one_graph
def test_compiling(operands):
    compiled = torch.compile(lambda X: linear(X, *operands[1:]), fullgraph=True, backend="eager")
    assert_close(compiled(operands[0]), F.linear(*operands))


def test_tracing(operands):
    X, W, b = operands
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.*(deprecated|not supported)")
        traced = torch.jit.trace(lambda X: linear(X, W, b), X, check_trace=False)
    assert_close(traced(-X), F.linear(-X, W, b))


def test_autocast(operands):
    with torch.autocast("cpu"):
        assert_close(linear(*operands), F.linear(*operands))


def test_a_function_mode(operands):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            return 2 * result if function is F.linear else result

    with Doubling():
        Y = linear(*operands)
    assert_close(Y, 2 * F.linear(*operands))


def test_a_dispatch_mode(operands):
    class Doubling(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            return 2 * result if function is torch.ops.aten.addmm.default else result

    with Doubling():
        Y = linear(*operands)
    assert_close(Y, 2 * F.linear(*operands))


def test_a_transform_that_wraps_only_the_result(operands):
    gradient = torch.func.grad(lambda scale: (scale * linear(*operands)).sum())
    assert_close(gradient(torch.tensor(1.0)), F.linear(*operands).sum())


@each_operand
def test_a_subclass_that_only_dispatches(operands, position):
    class Doubling(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            with torch._C._DisableTorchDispatch():
                result = function(*arguments, **(options or {}))
                if function is torch.ops.aten.addmm.default:
                    return 2 * result
            return torch.Tensor._make_subclass(cls, result)

    expected = 2 * F.linear(*operands)
    operands[position] = torch.Tensor._make_subclass(Doubling, operands[position])
    assert_close(linear(*operands), expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_whose_parts_have_one_length(operands):
    X, W, b = operands
    Y = linear(torch.nested.nested_tensor([X, -X]), W, b)
    assert Y.is_nested
    assert_close(Y.unbind(), (F.linear(X, W, b), F.linear(-X, W, b)))


@pytest.mark.filterwarnings("ignore:Sparse .* beta state")
@pytest.mark.parametrize("convert", ["to_sparse", "to_sparse_csr"])
def test_a_sparse_tensor(operands, convert):
    X, W, b = operands
    assert_close(linear(getattr(X, convert)(), W, b), F.linear(X, W, b))


@each_operand
def test_a_gradient(operands, position):
    wanted = operands[position].requires_grad_()
    assert_close(*(torch.autograd.grad(f(*operands).sum(), wanted) for f in (linear, F.linear)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@each_operand
def test_a_tangent_even_under_no_grad(operands, position):
    with forward_ad.dual_level(), torch.no_grad():
        operands[position] = forward_ad.make_dual(operands[position], operands[position] + 1)
        assert_close(*(forward_ad.unpack_dual(f(*operands)).tangent for f in (linear, F.linear)))


@each_operand
def test_a_lazily_negated_view(operands, position):
    expected = F.linear(*operands)
    operands[position] = (-1j * operands[position]).conj().imag
    assert operands[position].is_neg()
    assert_close(linear(*operands), expected)


@each_operand
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("freed", [False, True])
def test_storage_that_is_freed_or_one_element_short(operands, position, step, freed):
    shape = operands[position].shape
    view = torch.zeros(1 + step * shape.numel())[step::step].view(shape)
    operands[position] = view
    assert takes_kernel(*operands) == (_kernel.ISA is not None)
    view.untyped_storage().resize_(0 if freed else view.untyped_storage().nbytes() - 4)
    found = takes_kernel(*operands)  # outside the assert, whose report would read the tensor
    assert not found


def test_a_zero_tensor_with_no_memory(operands):
    X, W, b = operands
    zeros = torch._efficientzerotensor(X.shape)
    assert not takes_kernel(zeros, W, b)
    assert_close(linear(zeros, W, b), b.expand(4, -1))


def test_a_wrapper_that_outlived_its_transform(operands):
    X, W, b = operands
    kept = []
    torch.func.grad(lambda X: kept.append(X) or X.sum())(X)
    with torch.no_grad():
        assert_close(linear(kept[0], W, b), F.linear(X, W, b))


def test_other_devices_and_dtypes(operands):
    assert "on the CPU" in str(explain(*(operand.to("meta") for operand in operands)))
    for dtype in (torch.int64, torch.complex64):
        cast = [operand.to(dtype) for operand in operands]
        assert_close(linear(*cast), F.linear(*operands).to(dtype))


def test_a_tiny_call_stays_with_torch_where_python_must_make_the_checks():
    assert takes_kernel(torch.ones(1, 16), torch.ones(16, 16)) == states.KERNEL_READS_TENSORS


needs_shortcuts = pytest.mark.skipif(
    not states.KERNEL_READS_TENSORS, reason="needs the kernel, and DLPack's C table in torch"
)


@needs_shortcuts
@each_operand
@pytest.mark.parametrize("missing", [0, 4, None], ids=["whole", "short", "freed"])
def test_the_kernels_own_check_of_storage(operands, position, missing):
    shape = operands[position].shape
    operands[position] = view = torch.zeros(1 + 2 * shape.numel())[2::2].view(shape)
    path, plan = FastPath(3, "rows"), plan_linear(*operands, None, "out_in")[0]
    path.add(operands, plan.route.shortcut.bind(), None)
    storage = view.untyped_storage()
    storage.resize_(0 if missing is None else storage.nbytes() - missing)
    declined = path.repeat(*operands) is None
    assert declined == (missing != 0)


def test_small_products_with_a_gradient_skip_only_a_decision_that_is_sure():
    lengths = [1, 16, 33, 500, 512, 4096]
    for dtype, n, m in itertools.product(["float32", "float16", "float64"], lengths, lengths):
        least = heuristics.least_repaying_rows(n, m)
        assert not any(
            heuristics.repays(dtype, rows, n, m)
            for rows in {0, 1, 2, least - 1}
            if 0 <= rows < least
        )


_TEAM = """
import os, torch, xplinear
from concurrent.futures import ThreadPoolExecutor
torch.set_num_threads(2)
X = torch.ones(256, 512)
X.exp()
threads = set(os.listdir("/proc/self/task"))
assert (xplinear.linear(X, X) == 512).all()
assert set(os.listdir("/proc/self/task")) == threads, "the kernel started threads of its own"
for _ in range(2):
    if os.fork() == 0:
        os._exit(0 if (xplinear.linear(X, X) == 512).all() else 1)
    assert os.wait()[1] == 0
    assert (xplinear.linear(X, X) == 512).all()
def request():
    xplinear.linear(X, X)
    # The kernel's workers block signals, and an OpenMP runtime's do not.
    statuses = [open(f"/proc/self/task/{t}/status").read() for t in os.listdir("/proc/self/task")]
    return sum(int(status.partition("SigBlk:")[2].split()[0], 16) > 0 for status in statuses)
with ThreadPoolExecutor(1) as pool:
    assert pool.submit(request).result() == 1, "a request thread made a team of its own"
    assert pool.submit(lambda: (xplinear.linear(X, X).exp2() > 0).all()).result()
    assert (xplinear.linear(X, X) == 512).all()
"""


@pytest.mark.skipif(sys.platform != "linux" or _kernel.ISA is None, reason="is for Linux's kernel")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older OpenMP runtime cannot be paused")
def test_it_runs_on_torchs_threads_and_survives_a_fork():
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment["XPLINEAR_NUM_THREADS"] = "2"
    subprocess.run([sys.executable, "-c", _TEAM], env=environment, check=True, timeout=120)


@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize(
    ("dtype", "most"),
    [("bool", 1), ("int8", 127), ("uint16", 65535), ("int64", 2**20 + 1), ("int64", 2**28 + 1)],
)
def test_large_integer_products_are_exact(dtype, most, layout):
    rng = np.random.default_rng(0)
    X, W, b = (rng.integers(most // 2, most + 1, s).astype(dtype) for s in ((90, 81), (81, 81), 81))
    wanted = np.int64(X) @ np.int64(W.T if layout == "out_in" else W) + b
    for rows in (2, 90, 3):  # a small call's plan does not serve a large one
        operands = [torch.asarray(array) for array in (X[:rows], W, b)]
        np.testing.assert_array_equal(linear(*operands, layout=layout), wanted[:rows], strict=True)
        assert (explain(*operands, layout=layout).route == "integer") == (rows == 90)
