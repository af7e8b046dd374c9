"""`attention` on the kernel under torch.compile, the profiler and a default device."""

import pytest
import torch
from operator_calls import CLOSE, compiled, gradients, needs_operators, profiled, tensors
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from xplinear import attention
from xplinear._backends.torch.operators.attention import ATTENTION, BACKWARD

pytestmark = needs_operators


def operands(queries, keys, **options):
    """Q, K, V, bias and sinks."""
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, keys, 6), (queries, keys), (4,)
    return tensors(*shapes, **options)


def with_every_option(Q, K, V, bias, sinks):
    options = {"causal": "lower_right", "window": (3, 0), "softcap": 5.0, "grouped": True}
    return attention(Q, K, V, mask=bias > -1, bias=bias, sinks=sinks, **options)


@pytest.mark.one_graph
def test_one_compiled_graph_serves_every_length_forward_and_backward():
    function, graphs = compiled(with_every_option, dynamic=True)
    for lengths in (9, 11), (3, 70):
        given = operands(*lengths, requires_grad=True)
        assert_close(gradients(function, *given), gradients(with_every_option, *given), **CLOSE)
    assert len(graphs) == 1
    assert "xplinear.attention" in graphs[0]
    assert "scaled_dot_product" not in graphs[0]


@pytest.mark.one_graph
def test_compiled_under_autocast_with_mixed_dtypes():
    Q, K = tensors((3, 8), (5, 8))

    def attend(Q, K):
        return attention(Q, K.half(), K.int(), scale=-0.5)

    with torch.autocast("cpu"):
        assert_close(compiled(attend)[0](Q, K), attend(Q, K), atol=0, rtol=0)


@pytest.mark.parametrize("lengths", [(9, 11), (1, 5)])
def test_the_profiler_and_a_default_device_change_no_result(lengths):
    given = operands(*lengths, requires_grad=True)
    expected = gradients(with_every_option, *given)
    with profiled() as names:
        assert_close(gradients(with_every_option, *given), expected, **CLOSE)
    assert {"xplinear::attention", "xplinear::attention_backward"} <= set(names)
    with torch.device("cpu"):
        assert_close(gradients(with_every_option, *given), expected, atol=0, rtol=0)


@pytest.mark.parametrize("lengths", [(0, 5), (3, 0)])
def test_nothing_to_attend_gives_zeros(lengths):
    def attend(*given):
        return ATTENTION(*given, None, None, None, 2, None, None, None, None, True)[0]

    given = operands(*lengths, requires_grad=True)[:3]
    shapes = (2, 4, lengths[0], 6), *(each.shape for each in given)
    assert_close(gradients(attend, *given), tuple(map(torch.zeros, shapes)))


def test_the_operators_rules():
    Q, K, V, bias, sinks = operands(3, 5, dtype=torch.float64, requires_grad=True)
    sinks, options = sinks.detach()[:, None, None], (2, None, 2, None, None)
    torch.library.opcheck(ATTENTION, (Q, K, V, None, bias, sinks, *options, True))
    plain = [each if each is None else each.detach() for each in (Q, K, V, None, bias, sinks)]
    Y, saved = ATTENTION(*plain, *options, True)
    torch.library.opcheck(BACKWARD, (Y, saved, *plain, *options, "K bias"))

    def attend(Q, K, bias):
        return ATTENTION(Q, K, V.to(Q.dtype), None, bias, None, *options, False)[0]

    assert torch.autograd.gradcheck(attend, (Q, K, bias), fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, (Q, K, bias), fast_mode=True)
    biases = torch.stack([bias, -bias], -1)
    expected = torch.stack([attend(Q, K, bias), attend(Q, K, -bias)])
    assert_close(torch.vmap(attend, (None, None, -1))(Q, K, biases), expected)
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert attend(Q.float(), K.float(), None).dtype == torch.bfloat16
    assert counter.get_total_flops() == 2 * 8 * 3 * 5 * (8 + 6)
