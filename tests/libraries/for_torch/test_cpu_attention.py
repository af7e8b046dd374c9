"""`attention` on CPU tensors: its memory, its gradients, and the features that it keeps."""

import contextlib
import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from xplinear import _kernel, attention, attention_vjp
from xplinear._backends.torch import cpu_flash, heuristics
from xplinear._backends.torch.operators import attention as operators
from xplinear._core.settings import PORTABLE
from xplinear._kernel import routes as kernel
from xplinear._plan import cache

pytestmark = [pytest.mark.only("torch"), pytest.mark.numerical]
own_routes = pytest.mark.skipif(PORTABLE, reason="the definition holds all the scores")
FORMS = [
    "causal", "padded", "lower_right", "bias", "learned bias", "dense mask", "dense bias",
    "grouped", "E != D", "broadcast", "strided", "five axes", "mixed", "bfloat16", "window",
    "softcap", "sinks",
]  # fmt: skip


def form(name, S, dtype=torch.float32):
    """Operands, all of which need gradients, and options."""
    torch.manual_seed(0)
    Q, K, V = (torch.randn(1, 2, S, 4, dtype=dtype) for _ in range(3))
    options, padding = {"causal": True}, torch.arange(S) % 5 != 0
    if name == "padded":
        options["mask"] = padding
    elif name == "lower_right":
        Q, options = Q[..., 2:, :], {"causal": name}
    elif name in ("bias", "learned bias"):
        options["bias"] = torch.randn(1, 2, 1, S, dtype=dtype).requires_grad_(name != "bias")
    elif name == "dense mask":
        options = {"mask": padding & padding[:, None]}
    elif name == "dense bias":
        options["bias"] = torch.randn(S, dtype=dtype).repeat(S, 1)
    elif name == "grouped":
        Q, options = Q.repeat(1, 2, 1, 1), {**options, "grouped": True, "mask": padding}
    elif name == "E != D":
        V = V[..., :3]
    elif name == "broadcast":
        K, V = K[0, 0], V[:, :1]
    elif name == "strided":
        Q, K, V = (array.mT.contiguous().mT for array in (Q, K, V))
    elif name == "five axes":
        Q, options["mask"] = Q.view(2, 1, 1, S, 4), padding.view(1, 1, 1, 1, S)
        K, V = K[:, :1], V[:, :1]
    elif name == "window":
        options = {"window": (9, 1)}
    elif name == "softcap":
        options["softcap"] = 0.7
    elif name == "sinks":
        options["sinks"] = torch.randn(2, dtype=dtype, requires_grad=True)
    elif name == "mixed":
        K = K.half()
    elif name == "bfloat16":
        Q, K, V, options["mask"] = Q.bfloat16(), K.bfloat16(), V.bfloat16(), padding
    return [array.detach().requires_grad_() for array in (Q, K, V)], options


def formula(
    Q,
    K,
    V,
    mask=None,
    bias=None,
    causal=False,
    grouped=False,
    window=None,
    softcap=None,
    sinks=None,
):
    Q, K, V = Q.double(), K.double(), V.double()
    if grouped:
        K, V = (array.repeat_interleave(2, dim=-3) for array in (K, V))
    scores = Q @ K.mT / math.sqrt(Q.shape[-1])
    scores = scores if softcap is None else softcap * (scores / softcap).tanh()
    scores = scores + (0 if bias is None else bias)
    L, S = scores.shape[-2:]
    seen = torch.ones(L, S, dtype=torch.bool).tril(S - L if causal else S)
    seen = seen if mask is None else seen & mask
    seen = seen if window is None else seen.triu(-window[0]).tril(window[1])
    scores = scores.masked_fill(~seen, -1e300)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(1, -1, L, 1)], -1)
    return (scores.softmax(-1)[..., :S] * seen) @ V


def with_gradients(function, operands, options):
    Y = function(*operands, **options)
    given = *operands, options.get("bias"), options.get("sinks")
    learned = [t for t in given if t is not None and t.requires_grad]
    dY = torch.arange(Y.numel()).view(Y.shape).sin().to(Y.dtype)
    return Y, *torch.autograd.grad(Y, learned, dY)


@pytest.fixture(params=["kernel", "no kernel"])
def _with_and_without_kernel(request, monkeypatch):
    if request.param == "no kernel":
        monkeypatch.setattr(kernel, "ISA", None)
        monkeypatch.setattr(kernel, "ABSENCE", "the test leaves it out")
    cache.PLANS.clear()
    yield
    cache.PLANS.clear()


def peak_bytes(function):
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@own_routes
@pytest.mark.parametrize("name", [*FORMS, "autocast"])
def test_memory_is_linear(name, monkeypatch):
    """One head's scores would take 4 MiB. The limits on blocks and masks are scaled down too."""
    monkeypatch.setattr(cpu_flash, "_MOST_MASK_ENTRIES", 1 << 16)
    monkeypatch.setattr(operators, "_BLOCKWISE", operators._BLOCKWISE._replace(side=256))
    operands, options = form("padded" if name == "autocast" else name, 1024)

    def every_way():
        with torch.autocast("cpu") if name == "autocast" else contextlib.nullcontext():
            attention(*operands, **options).sum().backward()
            Y, pullback = attention_vjp(*operands, **options)
            pullback(Y, wrt=("Q", "K", "V"))
            with torch.no_grad():
                attention(*operands, **options)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # torch's kernel has a buffer for each
    try:
        assert peak_bytes(every_way) < 2 << 20
    finally:
        torch.set_num_threads(threads)


@pytest.mark.usefixtures("_with_and_without_kernel")
@pytest.mark.parametrize("may_fuse", [True, False])
@pytest.mark.parametrize("name", FORMS)
def test_autograd(name, may_fuse, monkeypatch):
    if not may_fuse:
        monkeypatch.setattr(cpu_flash, "_suits", lambda *_: False)
    operands, options = form(name, 37)
    tolerance = {"bfloat16": 0.05, "mixed": 2e-3}.get(name, 1e-5)
    found, expected = (with_gradients(f, operands, options) for f in (attention, formula))
    assert_close(found, expected, atol=tolerance, rtol=tolerance, check_dtype=False)
    with torch.no_grad():
        assert_close(attention(*operands, **options), found[0], atol=tolerance, rtol=tolerance)


@own_routes
@pytest.mark.usefixtures("_with_and_without_kernel")
@pytest.mark.parametrize("name", ["causal", "padded", "lower_right", "bias", "bfloat16"])
def test_common_training_calls_have_a_fused_backward_pass(name):
    operands, options = form(name, 512)
    with torch.autograd.profiler.profile() as profile:
        attention(*operands, **options).sum().backward()
    if kernel.ISA is None or (name == "bfloat16" and heuristics.torch_attends_faster(name, 512)):
        assert any("flash_attention_for_cpu_backward" in e.name for e in profile.function_events)
    else:
        assert _kernel.native.last_path() == "backward"


@pytest.mark.usefixtures("_with_and_without_kernel")
@pytest.mark.parametrize("level", [-1e4, -1e9, 1e9, torch.finfo(torch.float32).min])
def test_a_large_bias_on_a_whole_row_leaves_the_gradient_right(level):
    zeros, V = torch.zeros(4, 2), torch.randn(4, 2, requires_grad=True)
    attention(zeros, zeros, V, bias=torch.full((4, 4), level)).sum().backward()
    assert_close(V.grad, torch.ones(4, 2))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("level", [-1e4, -1e9, 1e9, torch.finfo(torch.float32).min])
def test_a_large_bias_leaves_the_gradient_of_torchs_own_function_right(level):
    zeros, V = torch.zeros(1, 4, 2), torch.randn(1, 4, 2, requires_grad=True)

    def total(V):
        return attention(zeros, zeros, V, bias=torch.full((4, 4), level)).sum()

    torch.vmap(total)(V[None]).sum().backward()
    assert_close((V.grad, torch.func.grad(total)(V)), (torch.ones_like(V),) * 2)


@pytest.mark.usefixtures("_with_and_without_kernel")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_extreme_operands_under_autograd():
    Q, K = torch.zeros(2, 2, requires_grad=True), torch.zeros(4096, 2)
    assert_close(attention(Q, K, K + 1e36), torch.full((2, 2), 1e36), atol=0, rtol=1e-5)
    Q = torch.tensor([[math.nan, 0], [0, 0]], requires_grad=True)
    for attend in (attention, torch.vmap(attention)):
        Y = attend(Q[None], K[None, :4], K[None, :4] + 1)[0]
        assert_close(Y, torch.tensor([[math.nan] * 2, [1, 1]]), equal_nan=True)
    keys = torch.tensor([[0, 0], [math.nan, 0]])
    Y = attention(torch.ones(2, 2, requires_grad=True), keys, K[:2] + 1, causal=True)
    assert_close(Y, torch.tensor([[1, 1], [math.nan] * 2]), equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:Please use `torch.vmap`")
@pytest.mark.parametrize("name", ["E != D", "strided", "learned bias", "grouped", "softcap"])
def test_higher_derivatives_forward_mode_and_batched_gradients(name):
    operands, options = form(name, 3, torch.float64)
    bias = [options.pop("bias")] if "bias" in options else []

    def attend(Q, K, V, bias=None):
        return attention(Q, K, V, bias=bias, **options)

    checks = {"fast_mode": True, "check_batched_grad": True}
    # torch's fused kernel has neither, and its users turn it off to get them.
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradcheck(attend, operands + bias, check_forward_ad=True, **checks)
        assert torch.autograd.gradgradcheck(attend, operands + bias, **checks)


def test_a_pullback_is_differentiable_with_one_tensor_in_every_role():
    def pulled_back(X):
        return attention_vjp(X, X, X, causal=True)[1](X)[:3]

    X = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(pulled_back, [X], fast_mode=True)
    assert torch.autograd.gradgradcheck(pulled_back, [X], fast_mode=True)


@pytest.mark.parametrize("name", ["padded", "E != D"])
def test_checkpoints_and_changes_to_the_result(name):
    def doubled(*operands, **options):
        return checkpoint(attention, *operands, use_reentrant=False, **options).mul_(2)

    operands, options = form(name, 9)
    expected = [2 * array for array in with_gradients(attention, operands, options)]
    assert_close(with_gradients(doubled, operands, options), expected)


@pytest.mark.parametrize("name", ["padded", "learned bias", "E != D"])
def test_autocast(name):
    operands, options = form(name, 9)
    with torch.autocast("cpu"):
        found = with_gradients(attention, operands, options)
    assert [array.dtype for array in found[:2]] == [torch.bfloat16, torch.float32]
    expected = with_gradients(formula, operands, options)
    assert_close(found, expected, atol=0.05, rtol=0.05, check_dtype=False)
