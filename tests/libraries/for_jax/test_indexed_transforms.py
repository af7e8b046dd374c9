"""`indexed_linear` under JAX's transforms."""

import indexed_reference as reference
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from xplinear import indexed_linear


@pytest.mark.parametrize("tokens", [4, 500])
def test_jit_and_grad(tokens):
    X, W, index, b = reference.operands((tokens, 1), (tokens, 2))
    index %= 4
    Z = reference.indexed_linear(X, W, index, b)
    expected = Z, *reference.gradients(X, W, index, Z)
    W[4] = np.nan  # no row chose it

    @jax.jit
    def function(X, W, index, b):
        Y, pullback = jax.vjp(lambda X, W, b: indexed_linear(X, W, index, b), X, W, b)
        return Y, *pullback(Y)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = function(X, W, index, b)
    for array, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(array, wanted, atol=1e-5 * np.abs(wanted).max())
    index[1, 0] = -1
    assert np.argwhere(np.isnan(function(X, W, index, b)[0]).all(-1)).tolist() == [[1, 0]]


def test_vmap_and_a_constant_index():
    X, W, index, b = reference.operands((3, 4), (3, 4))
    expected, constant = reference.indexed_linear(X, W, index, b), jnp.asarray(index)
    mapped = jax.jit(jax.vmap(indexed_linear, (0, None, 0, None)))(X, W, index, b)
    np.testing.assert_allclose(mapped, expected, atol=1e-5)
    for closed in (index, constant):
        found = jax.jit(lambda X, closed=closed: indexed_linear(X, W, closed, b))(X)
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_work_does_not_grow_with_the_experts():
    given = reference.operands((1024,), (1024,), 16, 32, 32)
    equations = jax.make_jaxpr(indexed_linear)(*given).eqns
    products = [each for each in equations if each.primitive.name == "dot_general"]
    assert 0 < sum(each.outvars[0].aval.size for each in products) < 2 * 1024 * 32


def test_a_traced_integer_result_refuses_an_index_out_of_range():
    X, W, function = np.ones((2, 3), "int32"), np.ones((2, 4, 3), "int32"), jax.jit(indexed_linear)
    assert (function(X, W, np.int32([0, 1])) == 3).all()
    with pytest.raises(Exception, match="index holds 7"):  # JAX wraps the IndexError
        jax.block_until_ready(function(X, W, np.int32([0, 7])))
    jax._src.dispatch.runtime_tokens.clear()  # or it would be raised again at exit
