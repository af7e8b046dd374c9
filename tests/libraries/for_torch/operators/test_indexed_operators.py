"""`indexed_linear` on the kernel under torch.compile, the profiler and a default device."""

import pytest
import torch
from operator_calls import CLOSE, compiled, gradients, needs_operators, profiled, tensors
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from xplinear import Linear, indexed_linear
from xplinear._backends.torch.operators.indexed import LISTED, STACKED, SUMS

pytestmark = needs_operators


def operands(rows=5, **options):
    X, W, b = tensors((rows, 1, 32), (3, 7, 32), (3, 7), **options)
    return X, W, torch.arange(2 * rows).view(rows, 2) % 3, b


def frozen(W, b):
    biases, storages = (b[0], None, b[2]), ("int8", "int4", None)
    layers = zip(W, biases, storages, strict=True)
    return tuple(Linear(*own, activation="silu").freeze(storage) for *own, storage in layers)


@pytest.mark.one_graph
def test_one_compiled_graph_serves_every_length_forward_and_backward():
    layers = frozen(*operands()[1::2])

    def model(X, W, index, b):
        return indexed_linear(X, W, index, b, activation="tanh") + indexed_linear(X, layers, index)

    function, graphs = compiled(model, dynamic=True)
    for rows in (5, 40):
        given = operands(rows, requires_grad=True)
        assert_close(gradients(function, *given), gradients(model, *given), **CLOSE)
    given[2][0, 1] = 3
    assert function(*given).isnan().any(dim=-1).nonzero().tolist() == [[0, 1]]
    assert len(graphs) == 1
    assert "xplinear.indexed_linear" in graphs[0]
    assert "xplinear.frozen_indexed_linear" in graphs[0]


def test_the_profiler_and_a_default_device_change_no_result():
    X, W, index, b = operands()
    layers = frozen(W, b)

    def both():
        return indexed_linear(X, W, index.int(), b), indexed_linear(X, layers, index)

    expected = both()
    with profiled() as names, torch.device("cpu"):
        assert_close(both(), expected, atol=0, rtol=0)
        with pytest.raises(IndexError, match="index holds 3"):
            indexed_linear(X, W, index + 1)
    assert {"xplinear::indexed_linear", "xplinear::frozen_indexed_linear"} <= set(names)


def test_the_operators_rules():
    X, W, index, b = operands(dtype=torch.float64, requires_grad=True)
    torch.library.opcheck(STACKED, (X, W, index, b, None, "out_in"))
    (dZ,) = tensors((5, 2, 7), dtype=X.dtype, requires_grad=True)
    torch.library.opcheck(SUMS, (X, dZ, index, 3, "in_out"))
    held = [layer._weights for layer in frozen(W, b)]
    packed, described = [each.tensor for each in held], ";".join(each.packing for each in held)
    biases = [b[0].detach().clone(), None, None]
    torch.library.opcheck(LISTED, (X, packed, index, biases, described, "tanh", X.dtype, False))

    def function(X, W, b, index=index):
        listed = LISTED(X / 8, packed, index, biases, described, "tanh", X.dtype, False)
        return STACKED(X / 8, W, index, b, "tanh", "out_in") + listed

    assert torch.autograd.gradcheck(function, (X, W, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (X, W, b), fast_mode=True)
    expected = torch.stack([function(X, W, b, column) for column in index], 1)
    assert_close(torch.vmap(function, (None, None, None, 0), 1)(X, W, b, index), expected)
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert function(X.float(), W.float(), None).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 2 * 10 * 32 * 7
