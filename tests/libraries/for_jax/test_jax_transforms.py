"""`linear` under JAX's transforms, dtype rules and devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import ACTIVATIONS, assert_close, assert_linear, random

from xplinear import explain, linear

X, W, b = random((4, 3)), random((5, 3)), random(5)
OWN = {
    None: lambda Z: Z,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu2": lambda Z: jax.nn.relu(Z) ** 2,
    "quick_gelu": lambda Z: Z * jax.nn.sigmoid(1.702 * Z),
    "leaky_relu": jax.nn.leaky_relu,
    "softplus": jax.nn.softplus,
}


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_jit_and_grad(xp, activation):
    def value_and_gradients(layer):
        def run(*operands):
            Y, pullback = jax.vjp(layer, *operands)
            return Y, *pullback(random((4, 5)))

        return jax.jit(run)(X, W, b)

    Y, *found = value_and_gradients(functools.partial(linear, activation=activation))
    _, *expected = value_and_gradients(lambda X, W, b: OWN[activation](X @ W.T + b))
    assert_linear(xp, Y, X, W, b, activation=activation)
    for gradient, own in zip(found, expected, strict=True):
        assert_close(xp, gradient, own, "float32", roundings=32)


@pytest.mark.parametrize(
    ("activation", "slopes"),
    [
        ("relu", [0, 0, 1]),
        ("gelu", [0, 0.5, 1]),
        ("gelu_tanh", [0, 0.5, 1]),
        ("silu", [0, 0.5, 1]),
        ("sigmoid", [0, 0.25, 0]),
        ("tanh", [0, 1, 0]),
        ("quick_gelu", [0, 0.5, 1]),
        ("leaky_relu", [0.01, 0.01, 1]),
        ("softplus", [0, 0.5, 1]),
    ],
)
def test_slopes_at_zero_and_far_out(xp, activation, slopes):
    gradient = jax.jit(jax.grad(lambda z: linear(z[:, None], [1.0], activation=activation).sum()))
    assert_close(xp, gradient(jnp.array([-1e30, 0, 1e30])), slopes, "float32")


@pytest.mark.parametrize("position", range(3))
def test_vmap_over_any_one_operand(xp, position):
    operands = [X, W, b]
    operands[position] = np.stack([operands[position], -operands[position]])
    axes = [0 if index == position else None for index in range(3)]
    for index, result in enumerate(jax.vmap(linear, axes)(*map(jnp.asarray, operands))):
        one = [a if axis is None else a[index] for a, axis in zip(operands, axes, strict=True)]
        assert_linear(xp, result, *one)


def test_refusals_and_explanations_come_while_tracing():
    with pytest.raises(ValueError, match='layout="in_out"'):
        jax.jit(linear)(X, W.T)
    shapes = []
    jax.eval_shape(lambda X: shapes.append(explain(X, W).shape), X)
    assert shapes == [(4, 5)]


def test_export_with_a_symbolic_batch(xp):
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("d, 3"), "float32")
    exported = jax.export.export(jax.jit(lambda X: linear(X, W, b, activation="relu")))(batch)
    assert_linear(xp, exported.call(X), X, W, b, activation="relu")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_weak_scalar_does_not_widen_and_a_strong_one_does(xp, dtype):
    halves = X.astype(dtype), W.astype(dtype)
    operands = [jnp.asarray(half) for half in halves]
    assert_linear(xp, linear(*operands, jnp.asarray(0.5)), *halves, 0.5)
    assert_linear(xp, jax.jit(linear)(*operands, 0.5), *halves, 0.5)
    assert_linear(xp, linear(*operands, jnp.float32(0.5)), *halves, 0.5, dtype="float32")


def test_a_weak_scalar_keeps_its_kind():
    integers = jnp.ones((2, 3), "int8")
    assert jax.jit(linear)(integers, integers, 1).dtype == "int32"
    assert jax.jit(linear)(integers, integers, 1.5).dtype == "float32"
    assert jax.jit(linear)(integers, integers, 1j).dtype == "complex64"


def test_the_x64_switch_is_read_at_each_call(xp):
    integers, doubles = random((4, 3), "int8"), random((5, 3), "float64")
    for enabled, integer, floating in [(False, "int32", "float32"), (True, "int64", "float64")]:
        with jax.enable_x64(enabled):
            ours = jnp.asarray(integers)
            assert_linear(xp, linear(ours, ours), integers, integers, dtype=integer)
            assert_linear(xp, linear(ours, doubles), integers, doubles, dtype=floating)
            assert linear(ours, ours, activation="relu").dtype == floating
            assert linear(jnp.asarray(X), doubles.tolist()).dtype == "float32"


def test_unsupported_dtypes_are_named():
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        linear(jnp.zeros((4, 3), jnp.float8_e4m3fn), W)
    with pytest.raises(TypeError, match="X has dtype key"):
        linear(jax.random.split(jax.random.key(0), 3), W)


@pytest.mark.parametrize("companion", [np.asarray, np.ndarray.tolist, jnp.asarray])
def test_the_result_stays_on_the_operands_device(xp, companion):
    second = jax.devices("cpu")[1]
    result = linear(companion(X), jax.device_put(W, second), companion(b), activation="relu")
    assert result.devices() == {second}
    assert_linear(xp, result, X, W, b, activation="relu")


def test_two_devices_are_both_named():
    first, second = jax.devices("cpu")
    with pytest.raises(ValueError, match=f"{first}.*{second}"):
        linear(jax.device_put(X, first), jax.device_put(W, second))


def test_a_cached_plan_minds_weak_types_and_64_bit_mode():
    X, whole = jnp.ones((2, 2), "bfloat16"), jnp.ones((2, 2), "int32")
    for _ in range(2):
        assert linear(X, X, jnp.asarray(1.0)).dtype == "bfloat16"
        assert linear(X, X, jnp.asarray(1.0, "float32")).dtype == "float32"
        assert linear(whole, whole).dtype == "int32"
        with jax.enable_x64(True):
            assert linear(whole, whole).dtype == "int64"
