"""JAX can be told to refuse implicit broadcasting and promotion. Calls must not depend on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ACTIVATIONS, random

from xplinear import Linear, attention_vjp, einlinear_vjp, linear, linear_vjp

X, W, b = random((2, 4, 3)), random((5, 3)), random(5)


def pulled(Y, pullback):
    return Y, pullback(Y)


CALLS = {
    "mixed dtypes": lambda X, W, b: linear(X.astype("int8"), W.astype("bfloat16"), b),
    "integers": lambda X, W, b: linear(X > 0, W.astype("int8"), True),
    "complex": lambda X, W, b: linear(X, W, 1j),
    "residual": lambda X, W, b: pulled(*linear_vjp(X, W, jnp.ones((4, 5), "float16"))),
    "activations": lambda X, W, b: [
        pulled(*linear_vjp(X, W, b, activation=name)) for name in ACTIVATIONS
    ],
    "gelu": lambda X, W, b: linear(X, W, b, activation="gelu"),
    "grad": lambda X, W, b: jax.grad(lambda b: linear(X, W, b, activation="silu").sum())(b),
    "einlinear": lambda X, W, b: pulled(*einlinear_vjp("hln,hmn->hlm", X, X, X[..., 0])),
    "attention": lambda X, W, b: pulled(
        *attention_vjp(X, W, W, mask=b > 0, bias=b.astype("float16"), causal="lower_right")
    ),
}


def assert_unchanged_when_strict(function):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = function()
    for result, expected in zip(*map(jax.tree.leaves, (found, function())), strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_functions(call):
    assert_unchanged_when_strict(lambda: jax.jit(call)(X, W, b))


@pytest.mark.parametrize("storage", [None, "float16", "bfloat16", "int8"])
def test_layers(storage):
    def results():
        frozen = Linear(jnp.asarray(W), jnp.asarray(b)).freeze(storage)
        return frozen(X), frozen.thaw().weight

    assert_unchanged_when_strict(results)
