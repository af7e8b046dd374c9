"""Arrays sharded over two host devices keep their sharding, and nothing is gathered."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_close, assert_linear, random

from xplinear import Linear, attention, einlinear, linear

X, W, B = random((4, 3, 8)), random((6, 8)), random(6)
# Of X, W, b and the result; then the collectives that the forward pass needs.
SHARDINGS = {
    "samples": ((P("d"), P(), P()), P("d"), []),
    "outputs": ((P(), P("d"), P("d")), P(None, None, "d"), []),
    "features": ((P(None, None, "d"), P(None, "d"), P()), P(), ["all-reduce"]),
}
CALLS = {
    "linear": lambda X, W, b: linear(X, W, b, activation="gelu"),
    "einlinear": lambda X, W, b: einlinear("bld,md->blm", X, W, b, activation="gelu"),
}


def shard(array, spec, axis_type=AxisType.Auto):
    assert len(jax.devices("cpu")) == 2
    mesh = Mesh(np.array(jax.devices("cpu")), ("d",), axis_types=(axis_type,))
    return jax.device_put(array, NamedSharding(mesh, spec))


def has_sharding(array, spec):
    return array.sharding.is_equivalent_to(NamedSharding(array.sharding.mesh, spec), array.ndim)


def collectives(compiled):
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    return sorted(set(re.findall(rf" ({names})(?:-start)?\(", compiled.as_text())))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(("specs", "result", "needed"), SHARDINGS.values(), ids=SHARDINGS)
def test_forward(xp, call, specs, result, needed):
    operands = list(map(shard, (X, W, B), specs))
    compiled = jax.jit(call).lower(*operands).compile()
    assert collectives(compiled) == needed
    for Y in (call(*operands), compiled(*operands)):
        assert has_sharding(Y, result)
        assert_linear(xp, Y, X, W, B, activation="gelu")


@pytest.mark.parametrize("specs", [specs for specs, _, _ in SHARDINGS.values()], ids=SHARDINGS)
def test_gradients_are_sharded_like_their_operands(xp, specs):
    gradient = jax.grad(lambda *operands: (linear(*operands) ** 2).sum() / 2, (0, 1, 2))
    operands = list(map(shard, (X, W, B), specs))
    compiled = jax.jit(gradient).lower(*operands).compile()
    assert collectives(compiled) == ["all-reduce"]
    Y = X.astype("float64") @ W.T + B
    expected = Y @ W, np.einsum("blm,bln->mn", Y, X), Y.sum((0, 1))
    for found, wanted, spec in zip(compiled(*operands), expected, specs, strict=True):
        assert has_sharding(found, spec)
        assert_close(xp, found, wanted, "float32", roundings=8)


@pytest.mark.parametrize("name", ["samples", "outputs"])
def test_explicit_mesh_axes(xp, name):
    specs, result, _ = SHARDINGS[name]
    operands = [shard(a, spec, AxisType.Explicit) for a, spec in zip((X, W, B), specs, strict=True)]
    with jax.set_mesh(operands[0].sharding.mesh):
        Y = jax.jit(CALLS["linear"])(*operands)
    assert has_sharding(Y, result)
    assert_linear(xp, Y, X, W, B, activation="gelu")


def test_numpy_weights_beside_sharded_samples(xp):
    for layer in (Linear(W, B), Linear(W, B).freeze()):
        Y = layer(shard(X, P("d")))
        assert has_sharding(Y, P("d"))
        assert_linear(xp, Y, X, W, B)


def test_attention_sharded_by_heads(xp):
    heads = random((2, 5, 4))
    Q = shard(heads, P("d"))
    compiled = jax.jit(lambda Q: attention(Q, Q, Q, causal=True)).lower(Q).compile()
    assert collectives(compiled) == []
    assert has_sharding(compiled(Q), P("d"))
    expected = attention(heads.astype("float64"), heads, heads, causal=True)
    assert_close(xp, compiled(Q), expected, "float32", roundings=8)


def test_a_gather_would_be_seen():
    Y = shard(X, P("d"))
    whole = jax.jit(lambda Y: Y + 1, out_shardings=NamedSharding(Y.sharding.mesh, P()))
    assert collectives(whole.lower(Y).compile()) == ["all-gather"]
