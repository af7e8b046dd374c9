"""The pullbacks, on torch and on NumPy, against torch's autograd of the plain formulas."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_reference import sent
from reference import random

from xplinear import attention, attention_vjp, einlinear_vjp, linear_vjp

ACTIVATIONS = {
    None: lambda Z: Z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda Z: F.gelu(Z, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu2": lambda Z: Z.clamp(min=0) ** 2,
    "quick_gelu": lambda Z: F.silu(1.702 * Z) / 1.702,
    "leaky_relu": F.leaky_relu,
    "softplus": lambda Z: torch.logaddexp(Z, torch.zeros_like(Z)),
}
activations = pytest.mark.parametrize("activation", ACTIVATIONS)
precisions = pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-14)])


def by_autograd(function, tensors):
    """The result, a cotangent, and the gradients, as NumPy arrays."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    Y = function(*leaves)
    dY = random(Y.shape, seed=3)
    gradients = torch.autograd.grad(Y, leaves, torch.from_numpy(dY).to(Y))
    return dY, [tensor.numpy(force=True) for tensor in (Y, *gradients)]


def assert_near(found, expected, tolerance):
    for array, wanted in zip(found, expected, strict=True):
        assert array.shape == wanted.shape
        assert np.linalg.norm(array - wanted) <= tolerance * max(np.linalg.norm(wanted), 10)


def check(xp, vjp, formula, arrays, tolerance):
    dY, expected = by_autograd(formula, [torch.from_numpy(array).double() for array in arrays])
    for send, fetch in [(np.asarray, np.asarray), (xp.asarray, xp.to_numpy)]:
        Y, pullback = vjp(*map(send, arrays))
        assert_near(map(fetch, (Y, *pullback(send(dY))[: len(arrays)])), expected, tolerance)
    return expected


@activations
@precisions
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
def test_linear(xp, activation, layout, dtype, tolerance):
    def formula(X, W, b=0):
        return ACTIVATIONS[activation](X @ (W.T if layout == "out_in" else W) + b)

    def vjp(*operands):
        return linear_vjp(*operands, activation=activation, layout=layout)

    X, W = random((2, 19, 33), dtype) / 4, random((21, 33), dtype)
    for shapes in [[], [()], [(1,)], [(21,)], [(1, 21)], [(19, 21)], [(2, 1, 21)], [(2, 19, 21)]]:
        biases = [random(shape, dtype) for shape in shapes]
        check(xp, vjp, formula, [X, W if layout == "out_in" else W.T.copy(), *biases], tolerance)


@activations
@pytest.mark.parametrize(
    ("spec", "w"), [("bhd,hkd->hbk", (2, 5, 4)), ("bhd,hkdj->jbk", (2, 5, 4, 2))]
)
def test_einlinear(xp, activation, spec, w):
    check(
        xp,
        lambda X, W, b: einlinear_vjp(spec, X, W, b, activation=activation),
        lambda X, W, b: ACTIVATIONS[activation](torch.einsum(spec, X, W) + b[:, None]),
        [random((3, 2, 4)), random(w), random((2, 5))],
        2e-6,
    )


@precisions
@pytest.mark.parametrize(("L", "S"), [(5, 9), (9, 5), (270, 530)])
def test_attention(xp, L, S, dtype, tolerance):
    mask = random((L, S)) > -1
    mask[-2] = False
    options = {"mask": mask, "causal": "lower_right", "grouped": True}

    def formula(Q, K, V, bias):
        K, V = K.repeat_interleave(2, dim=0), V.repeat_interleave(2, dim=0)
        seen = torch.from_numpy(mask).tril(S - L)
        scores = (Q @ K.mT / math.sqrt(8) + bias).masked_fill(~seen, -1e9)
        return (scores.softmax(dim=-1) * seen) @ V

    def vjp(Q, K, V, bias):
        keywords = options if isinstance(Q, np.ndarray) else sent(xp, options)
        return attention_vjp(Q, K, V, bias=bias, **keywords)

    arrays = [random(shape, dtype) for shape in [(4, L, 8), (2, S, 8), (2, S, 3), (4, 1, S)]]
    expected = check(xp, vjp, formula, arrays, tolerance)

    # torch's own autograd through `attention` agrees too, with NaN in a key that nothing attends.
    def attend(Q, K, V, bias):
        return attention(Q, K, V, bias=bias, **sent(xp, options))

    assert_near(by_autograd(attend, map(xp.asarray, arrays))[1], expected, tolerance)
    mask[:, 1] = False
    expected = by_autograd(attend, map(xp.asarray, arrays))[1]
    arrays[1][:, 1] = np.nan
    assert_near(by_autograd(attend, map(xp.asarray, arrays))[1], expected, tolerance)


def test_autograd_reaches_every_operand_when_there_are_no_keys(xp):
    tensors = [xp.asarray(random(shape)) for shape in [(3, 4), (0, 4), (0, 2), (3, 0)]]
    _, found = by_autograd(lambda Q, K, V, bias: attention(Q, K, V, bias=bias), tensors)
    assert_near(found, [np.zeros((3, 2)), *(np.zeros(tensor.shape) for tensor in tensors)], 0)
