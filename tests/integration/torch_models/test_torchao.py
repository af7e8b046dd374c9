"""torchao's weights are tensor subclasses that can multiply, and little else."""

import pytest
import torch
from torchao import quantization

from xplinear import Linear

X = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "float8": quantization.Float8WeightOnlyConfig,
    "intx": quantization.IntxWeightOnlyConfig,
}


def weight(kind):
    torch.manual_seed(0)
    module = torch.nn.Linear(256, 64)
    if kind == "nf4":
        return quantization.to_nf4(module.weight.detach())
    quantization.quantize_(module, CONFIGS[kind.removesuffix(", smoothed")]())
    if kind.endswith("smoothed"):
        module.weight.act_pre_scale = torch.linspace(0.5, 2, 256)
    return module.weight


@pytest.mark.parametrize("kind", [*CONFIGS, "nf4", "int8, smoothed"])
def test_freezing_and_the_gradient_read_the_values_that_they_multiply_with(kind):
    layer = Linear(weight(kind))
    W = layer(torch.eye(256)).T
    for storage, most in [(None, 1e-5), ("float16", 1e-3), ("int8", 0.01), ("int8_rotated", 0.01)]:
        assert (layer.freeze(storage)(X) - X @ W.T).norm() <= most * (X @ W.T).norm()
    Y, pullback = layer.vjp(X)
    torch.testing.assert_close(pullback(Y, wrt=["X"])[0], Y @ W)


def test_a_subclass_that_cannot_give_its_values_is_refused_by_name(monkeypatch):
    W = weight("int8")
    monkeypatch.delattr(type(W), "dequantize")
    with pytest.raises(TypeError, match=f"W is a {type(W).__name__}.*plain array"):
        Linear(W).freeze("int8")
