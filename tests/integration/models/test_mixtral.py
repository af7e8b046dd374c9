"""A mixture of experts made of `indexed_linear`, beside transformers' own block."""

import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

from xplinear import indexed_linear, linear


def test_results_and_gradients_equal_mixtrals():
    torch.manual_seed(0)
    config = MixtralConfig(hidden_size=24, intermediate_size=40, experts_implementation="eager")
    block, X = MixtralSparseMoeBlock(config).eval(), torch.randn(1, 21, 24, requires_grad=True)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.2)

    def mixture(X):
        scores, chosen = linear(X, block.gate.weight).topk(config.num_experts_per_tok)
        gate, up = indexed_linear(X[..., None, :], block.experts.gate_up_proj, chosen).chunk(2, -1)
        Y = indexed_linear(torch.nn.functional.silu(gate) * up, block.experts.down_proj, chosen)
        return (scores.softmax(-1)[..., None] * Y).sum(-2)

    found, expected = (
        torch.autograd.grad(function(X).square().mean(), [X, *block.parameters()])
        for function in (mixture, block)
    )
    torch.testing.assert_close(found, expected)
    with torch.no_grad():
        torch.testing.assert_close(mixture(X), block(X))
