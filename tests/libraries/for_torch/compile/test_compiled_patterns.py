"""Each pattern is fused; one that nearly fits, is used elsewhere or is written to stays right."""

import math
import random

import pytest
import torch
from random_models import assert_near, compiled
from torch.nn import functional as F

from xplinear import attention

pytestmark = pytest.mark.one_graph


# A pattern passes its intermediate values through `t`, and its constants through `c`.
def product(x, W, b, t, c):
    return F.gelu(t(t(x @ W.T) + c(b, b[:1], b[None, None, None])), approximate=c("none", "tanh"))


def gate(x, W, b, t, c):
    up = t(F.linear(c(x, x.flip(0)), c(W.flip(0), W[:1]), None))
    return t(F.silu(t(F.linear(x, W, b)))) * up


def residual(x, W, b, t, c):
    total = t(torch.add(t(F.linear(x, W)), c(x, x[0], 2.0), **c({}, {"alpha": 2})))
    return F.layer_norm(total, c((6,), (4, 6)), eps=c(1e-5, 0.5))


def rms(x, W, b, t, c):
    z = t(F.linear(x, W, b))
    squares = t(c(lambda: z, lambda: x, lambda: z.half().float())().pow(c(2, 4)))
    mean = t(squares.mean(c(-1, 1, (-2, -1)), keepdim=True))
    return t(z * t(c(torch.rsqrt, torch.sqrt)(t(mean + c(1e-6, 1.0))))) * c(b, x, b[:4, None])


def rotary(x, W, b, t, c):
    z = t(F.linear(x, W, b))
    low, high = c(lambda: (z[..., :3], z[..., 3:]), lambda: (z[..., ::2], z[..., 1::2]))()
    low, high = c((low, high), (high, low), (z[..., :2], z[..., 2:]), (x[..., :3], high))
    turned = t(torch.cat((t(c(torch.neg, torch.abs)(high)), low), -1))
    return c(torch.add, torch.sub)(t(z * W[:4]), t(turned * c(W[2:], 0.5)))


def gelu_tanh(x, W, b, t, c):
    z = t(F.linear(x, W, b))
    inner = t(z + c(0.044715, 0.05) * t(torch.pow(z, c(3.0, 2.0))))
    gate = t(torch.tanh(c(math.sqrt(2 / math.pi), 0.797) * inner))
    return t(c(0.5, 0.51) * c(z, x)) * (c(1.0, 2) + gate)


def quick_gelu(x, W, b, t, c):
    z = t(F.linear(x, W, b))
    return z * t(torch.sigmoid(t(c(1.702, 1.7) * c(z, x))))


def relu2(x, W, b, t, c):
    return t(F.relu(t(F.linear(x, W, b)), inplace=c(False, True))) ** c(2, 3)


def heads(x, W, b, t, c):
    q, k = x.view(2, 2, 4, 3), t(F.linear(x, W[:3], b[:3]))[:, None]
    k = t(k[:, :, None].expand(2, 1, 2, 4, 3).reshape(2, 2, 4, 3).contiguous())
    options = c({}, {"is_causal": True}, {"scale": 2.0}, {"attn_mask": W[:4, :4]})
    y = t(F.scaled_dot_product_attention(q, k, c(k * 2, q), **options))
    return y.transpose(*c((1, 2), (2, 3), (0, 2))).contiguous()


def capped(x, W, b, t, c):
    q = t(F.linear(x, W, b)).view(2, 4, 2, 3).transpose(1, 2)
    options = c({"softcap": 0.5}, {"window": (1, 0)}, {"sinks": b[:2]}, {"bias": W[:4, :4]})
    return t(attention(q, q, q, **options)).transpose(1, 2).reshape(2, 4, 6)


PATTERNS = {
    product: "product",
    gate: "products",
    residual: "product layer_norm",
    rms: "product rms_norm",
    rotary: "product rotary",
    gelu_tanh: "product",
    quick_gelu: "product",
    relu2: "product",
    heads: "product copy multiply attention",
    capped: "product attention",
}
EVENTS = {
    "used": lambda value, extras: extras.append(value),
    "viewed": lambda value, extras: extras.append(value[1:]),
    "written": lambda value, extras: value.mul_(1.5),
    "written through a view": lambda value, extras: value[0].add_(1),
    "earlier one written": lambda value, extras: extras[0].mul_(0.5),
}


def disturbed(pattern, event=None, at=None, constant=None, choice=0):
    def function(x, W, b):
        extras, counts = [x], [0, 0]

        def t(value):
            counts[0] += 1
            if counts[0] == at:
                EVENTS[event](value, extras)
            return value

        def c(usual, *others):
            counts[1] += 1
            return others[choice % len(others)] if counts[1] == constant else usual

        return [pattern(x, W, b, t, c), *extras], counts

    return function


def assert_as_in_torch(function, **options):
    torch.compiler.reset()
    operands = torch.randn(2, 4, 6), torch.randn(6, 6) / 2, torch.randn(6)
    wanted, counts = function(*(each.clone() for each in operands))
    for ours, theirs in zip(compiled(function, **options)(*operands)[0], wanted, strict=True):
        assert_near(ours, theirs)
    return counts


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_is_fused_and_its_neighbours_stay_right(kernel, pattern):
    values, constants = assert_as_in_torch(disturbed(pattern))
    assert kernel.calls == [PATTERNS[pattern]]
    rng = random.Random(pattern.__name__)
    for constant in range(1, constants + 1):
        for choice in rng.sample(range(6), 2):
            assert_as_in_torch(disturbed(pattern, constant=constant, choice=choice))
    for at in range(1, values + 1):
        for event in rng.sample(sorted(EVENTS), 2):
            assert_as_in_torch(disturbed(pattern, event, at))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, W, b: F.linear(x, W, b).unsqueeze_(0).tanh(),
        lambda x, W, b: torch.clone(input=F.linear(input=x, weight=W)).mul(other=b),
        lambda x, W, b: F.linear(x, W, b).transpose_(0, 1) * 2,
        lambda x, W, b: F.linear(x, W, b).half().float() - F.linear(x, W, b).bfloat16(),
        lambda x, W, b: F.linear(x.double(), W.double()).float().relu(),
        lambda x, W, b: F.linear(x, W).view(torch.int32) // (1 << 30) * 1.0,
        lambda x, W, b: torch.cat(
            [F.linear(x, W), torch.tensor([]), x.transpose(0, 1)[:2].mT[..., :0].sum() + x], 1
        ),
        lambda x, W, b: 1 / (3 - F.linear(x, W).mT.sigmoid()) / x.mT.shape[1],
        lambda x, W, b: F.linear(x[:0], W, b).sum() + torch.addmm(b, x[0], W)[:, ::2],
        lambda x, W, b: F.dropout(F.linear(x, W)[1:], 0.3, training=False).reshape(-1).add_(1),
        lambda x, W, b: F.linear(x, F.linear(W, W), F.linear(b, W)).unbind(1)[2] * b,
        lambda x, W, b: F.layer_norm(x.mT, (4,), None, b[:4]).mT.clone() + b.expand(2, 4, 6),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_unusual_graphs(function, dynamic):
    assert_as_in_torch(lambda *operands: ([function(*operands)], None), dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 1), (3, 15), (70, 64), (2, 5003)])
def test_norms_and_arithmetic_on_any_rows(kernel, dtype, shape):
    def function(x, residual, weight):
        total = x + residual
        return F.layer_norm(total, shape[1:], weight, weight) / weight[:1] - x[:, :1], total

    x, residual = torch.randn(shape) + 30, torch.randn(shape[::-1]).T
    operands = [each.to(dtype) for each in (x, residual, torch.rand(shape[1]) + 1)]
    wanted = function(*(each.double() for each in operands))
    for ours, true in zip(compiled(function)(*operands), wanted, strict=True):
        assert_near(ours, true.to(dtype), 2 * torch.finfo(dtype).eps)
    assert kernel.calls == ["layer_norm divide subtract"]


def test_a_transposed_residual_and_copied_heads_cost_no_steps(kernel):
    def block(x, W):
        x = x.mT + W[:4]  # transposed, as after a convolution
        z = F.linear(F.layer_norm(x, (6,)), W)
        q = z.view(2, 4, 2, 3).transpose(1, 2).contiguous()
        k = (2 * z).view(2, 4, 2, 3).transpose(1, 2).contiguous()
        y = F.scaled_dot_product_attention(q, k, z.view(2, 4, 2, 3).transpose(1, 2).contiguous())
        x = x + F.linear(y.transpose(1, 2).reshape(2, 4, 6), W)
        return F.layer_norm(x, (6,)), x + 1

    x, W = torch.randn(2, 6, 4), torch.randn(6, 6)
    for found, wanted in zip(compiled(block)(x, W), block(x, W), strict=True):
        assert_near(found, wanted)
        assert found.stride() == wanted.stride()
    assert "copy" not in kernel.calls[0]
