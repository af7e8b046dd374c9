"""`indexed_linear` beside a plain torch loop, and under torch's transforms and compilers."""

import pytest
import torch
import torch.nn.functional as F
from indexed_reference import operands
from torch.testing import assert_close

from xplinear import Linear, indexed_linear, indexed_linear_vjp


def tensors(tokens, dtype="float64"):
    X, W, index, b = map(torch.from_numpy, operands((tokens, 1), (tokens, 2), 5, 4, 3, dtype))
    return X.requires_grad_(), W.requires_grad_(), index.long() % 4, b.requires_grad_()


def ours(X, W, index, b):
    return indexed_linear(X, W, index, b, activation="silu")


def loop(X, W, index, b):
    """As mixtures of experts are written for torch."""
    Y = X.new_zeros((*index.shape, W.shape[1]))
    for expert in range(len(W)):
        token, slot = torch.where(index == expert)
        Y[token, slot] = F.silu(F.linear(X[token, 0], W[expert], b[expert]))
    return Y


def with_gradients(function, X, W, index, b):
    Y = function(X, W, index, b)
    return Y, *torch.autograd.grad(Y.square().sum() / 2, (X, W, b))


def test_autograd_and_the_pullback_agree_with_the_loop():
    given = tensors(9)
    expected = with_gradients(loop, *given)
    assert_close(with_gradients(ours, *given), expected)
    with torch.no_grad():
        Y, pullback = indexed_linear_vjp(*given, activation="silu")
        assert_close((Y, *pullback(Y)), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_double_backward_and_forward_mode():
    X, W, index, b = tensors(2)

    def function(X, W, b):
        return ours(X, W, index, b)

    assert torch.autograd.gradcheck(function, (X, W, b), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (X, W, b), fast_mode=True)


@pytest.mark.one_graph
@pytest.mark.parametrize("tokens", [4, 500])
def test_compile(tokens):
    given = tensors(tokens)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=False)
    assert_close(with_gradients(compiled, *given), with_gradients(loop, *given))
    given[2][1, 0] = 5
    is_nan = compiled(*given).isnan().all(dim=-1)
    assert is_nan.nonzero().tolist() == [[1, 0]]


@pytest.mark.one_graph
@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_number_of_tokens(strict):
    class Experts(torch.nn.Module):
        def forward(self, X, W, index, b):
            return ours(X, W, index, b)

    tokens = {0: torch.export.Dim("tokens")}
    shapes = tokens, None, tokens, None
    program = torch.export.export(Experts(), tensors(6), dynamic_shapes=shapes, strict=strict)
    for count in (3, 500):
        assert_close(program.module()(*tensors(count)), loop(*tensors(count)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_a_trace_follows_the_index_and_the_tokens():
    traced = torch.jit.trace(ours, tensors(6))
    assert_close(traced(*tensors(9)), loop(*tensors(9)))


def test_func_transforms():
    X, W, index, b = given = tensors(6)
    assert_close(torch.vmap(ours, (0, None, 0, None))(*given), loop(*given))
    dW = torch.func.grad(lambda W: ours(X, W, index, b).square().sum() / 2)(W)
    assert_close(dW, with_gradients(loop, *given)[2])


def test_autocast_and_meta():
    given = tensors(6, "float32")
    with torch.autocast("cpu", torch.bfloat16):
        Y = ours(*given)
    assert_close(Y, loop(*given).bfloat16(), atol=0.05, rtol=0.05)
    assert ours(*(tensor.to("meta") for tensor in given)).shape == (6, 2, 3)


@pytest.mark.one_graph
def test_autograd_and_compile_reach_x_through_frozen_experts():
    X, W, index, b = given = tensors(6)
    layers = tuple(Linear(w, c, activation="silu").freeze() for w, c in zip(W, b, strict=True))

    def function(X):
        return indexed_linear(X, layers, index)

    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        Y = each(X)
        (dX,) = torch.autograd.grad(Y.square().sum() / 2, X)
        assert_close((Y, dX), with_gradients(loop, *given)[:2])


@pytest.mark.parametrize("wrong", [7, -1])
def test_a_traced_integer_result_refuses_an_index_out_of_range(wrong):
    X, W = torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 4, 3, dtype=torch.int64)
    function = torch.vmap(lambda index: indexed_linear(X, W, index))
    assert (function(torch.tensor([[0, 1]])) == 3).all()
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        function(torch.tensor([[0, wrong]]))


def test_traced_rows_of_integers_refuse_an_index_out_of_range():
    rows = torch.vmap(Linear(torch.eye(2, dtype=torch.int64)).freeze().rows)
    assert rows(torch.tensor([[1]])).tolist() == [[[0, 1]]]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        rows(torch.tensor([[-1]]))
