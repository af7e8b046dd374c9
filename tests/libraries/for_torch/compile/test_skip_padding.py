"""`skip_padding` changes no position that attention sees."""

from functools import partial

import pytest
import torch
from random_models import WIDTH, Encoder, assert_near, batch, compiled
from torch.nn import functional as F

from xplinear import attention
from xplinear.torch import freeze

pytestmark = pytest.mark.one_graph

skipping = partial(compiled, options={"skip_padding": True})


@pytest.mark.parametrize("seed", range(6))
def test_seen_positions_are_unchanged_and_the_rest_finite(kernel, seed):
    model = Encoder(seed, blocks=1 + seed % 2)
    if seed % 3 == 1:
        freeze(model, "int8_rotated", quantize_inputs=True)
    fast = skipping(model, dynamic=seed < 2)
    for lengths in [(9, 1, 4), (20, *range(1, 17))][: 1 + (seed < 2)]:
        x, is_token = batch(*lengths)
        with_hole = is_token & (torch.arange(max(lengths)) != 2)
        for mask in (is_token, is_token.flip(1), with_hole):
            kernel.spans.clear()
            found = fast(x, mask)
            assert_near(found[mask], model(x, mask)[mask], 2e-3 if seed % 3 == 1 else 1e-5)
            assert found.isfinite().all()
            assert mask.sum() <= sum(kernel.spans[1::2]) <= is_token.sum()


def test_a_mask_whose_lengths_are_symbols_of_its_own(kernel):
    def function(x, is_token, W):
        q = F.linear(x, W)[:, None]
        return attention(q, q, q, mask=is_token[:, None, None])[:, 0]

    fast, W = skipping(function), torch.randn(8, WIDTH) / 7
    for lengths in [(5, 2), (9, 3, 4)]:
        kernel.spans.clear()
        x, is_token = batch(*lengths)
        assert_near(fast(x, is_token, W)[is_token], function(x, is_token, W)[is_token])
        assert tuple(kernel.spans[1::2]) == lengths


def test_a_lone_sequence_and_a_batch_without_padding(kernel):
    fast = skipping(model := Encoder(0))
    x, is_token = batch(8)
    assert_near(fast(x, is_token), model(x, is_token))
    assert not kernel.spans
    is_token[:, 5:] = False
    assert_near(fast(x, is_token)[:, :5], model(x, is_token)[:, :5])
    assert kernel.spans == [0, 5]


@pytest.mark.parametrize("head", [lambda y: y[:, 0].tanh(), lambda y: y[:, 0].softmax(-1)])
def test_a_pooled_first_position_is_computed_even_if_it_is_hidden(kernel, head):
    model, (x, is_token) = Encoder(1, head=head), batch(9, 2, 4)
    is_token[1] = torch.tensor([0, 0, 1, 1, 0, 0, 0, 0, 0])
    assert_near(skipping(model)(x, is_token), model(x, is_token))
    assert kernel.spans == [0, 9, 0, 4, 0, 4]


MIXER = torch.arange(81.0).view(9, 9).cos()
MIXING = {
    "mean": lambda y: y.mean(1),
    "last position": lambda y: y[:, -1] * 2,
    "returned last position": lambda y: y[:, -1],
    "convolution": lambda y: F.conv1d(y.mT, torch.ones(2, WIDTH, 3)),
    "product over positions": lambda y: y.mT @ MIXER,
    "norm over positions": lambda y: F.layer_norm(y.mT, (9,)),
    "shift": lambda y: y[:, 1:] + y[:, :-1],
    "other sequence": lambda y: y + y[:1],
    "regrouped": lambda y: y.view(3, WIDTH, 9).mT + y,
    "attention without the mask": lambda y: F.scaled_dot_product_attention(*3 * [y[:, None]]),
}


@pytest.mark.parametrize("head", MIXING.values(), ids=MIXING)
def test_nothing_is_skipped_where_positions_mix(kernel, head):
    model, inputs = Encoder(0, head=head), batch(9, 2, 4)
    assert_near(skipping(model)(*inputs), model(*inputs))
    assert kernel.calls
    assert not kernel.spans


def test_the_queries_of_another_sequence_are_not_padding(kernel):
    def function(x, memory, is_token, W):
        q, k = (F.linear(each, W)[:, None] for each in (x, memory))
        return F.scaled_dot_product_attention(q, k, k, is_token[:, None, None])

    inputs = batch(6, 6)[0], *batch(6, 2), torch.randn(8, WIDTH) / 7
    assert_near(skipping(function)(*inputs), function(*inputs))
    assert not kernel.spans


def test_nothing_is_skipped_before_a_break_in_the_graph(kernel):
    model, inputs = Encoder(0), batch(9, 2, 4)

    def function(*inputs):
        states = model(*inputs)
        torch._dynamo.graph_break()
        return states.mean(1)

    assert_near(skipping(function, fullgraph=False)(*inputs), function(*inputs))
