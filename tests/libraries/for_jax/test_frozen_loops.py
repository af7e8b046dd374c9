"""Large frozen weights under JAX's transforms."""

import jax
import jax.numpy as jnp
import numpy as np
from reference import assert_linear, random
from storages import layer_of, weights_of

from xplinear import linear


def test_neither_pass_holds_the_expanded_weights(xp):
    layer, X = layer_of(xp.asarray, "q4_0", m=4100, n=2048), random((2, 2048))
    W = layer_of(np.asarray, "q4_0", m=4100, n=2048).thaw().weight

    def both(X):
        Y, pullback = jax.vjp(layer, X)
        return Y, pullback(Y)[0]

    compiled = jax.jit(both).lower(X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < W.nbytes / 2
    Y, dX = compiled(X)
    assert_linear(xp, Y, X, W)
    assert_linear(xp, dX, xp.to_numpy(Y), W.T)


def test_a_traced_index_out_of_range_gives_a_row_of_nan(xp):
    layer = layer_of(xp.asarray, "q4_0")
    found = xp.to_numpy(jax.jit(layer.rows)(np.int32([3, 19, -1])))
    np.testing.assert_array_equal(found[0], weights_of(xp, layer)[3])
    assert np.isnan(found[1:]).all()


def test_one_row_is_multiplied_without_a_transposed_copy_of_the_weights():
    X, W = jnp.ones((1, 8)), jnp.ones((16, 8))
    assert "transpose" not in jax.jit(linear).lower(X, W).as_text()
