"""`jit`, `grad` and `vmap` through the layers, `einlinear`, `attention` and the pullbacks."""

import jax
import layer_reference
import numpy as np
import pytest
import reference
from layer_reference import CHAINED_ROUNDINGS, assert_gradients, finite_differences
from reference import assert_close, random

from xplinear import FrozenLinear, Linear, attention, einlinear, indexed_linear, linear_vjp

MASK = np.array([[True, False, True], [False, False, False]])
# name: (the function, its reference, the shapes of its operands)
MAPS = {
    "Linear": (
        lambda X, W, b: Linear(W, b, activation="gelu")(X),
        lambda X, W, b: reference.linear(X, W, b, activation="gelu"),
        [(2, 4), (3, 4), (3,)],
    ),
    "einlinear": (
        lambda *operands: einlinear("ben,emn->mbe", *operands, activation="silu"),
        lambda *operands: layer_reference.einlinear("ben,emn->mbe", *operands, activation="silu"),
        [(3, 2, 4), (2, 5, 4), (5, 2)],
    ),
    "attention": (
        lambda *operands: attention(*operands, mask=MASK, causal="lower_right", grouped=True),
        lambda *operands: layer_reference.attention(
            *operands, mask=MASK, causal="lower_right", grouped=True
        ),
        [(4, 2, 5), (2, 3, 5), (2, 3, 2)],
    ),
}


def value_and_gradients(function):
    def run(dY, *operands):
        Y, pullback = jax.vjp(function, *operands)
        return Y, pullback(dY)

    return run


@pytest.mark.parametrize(("function", "formula", "shapes"), MAPS.values(), ids=MAPS)
def test_jit_of_vmap_of_grad(xp, function, formula, shapes):
    stacks = [random((2, *shape)) for shape in shapes]
    last = [stack[1] for stack in stacks]
    expected = formula(*last)
    dY = random(expected.shape)
    transformed = jax.jit(jax.vmap(value_and_gradients(function), in_axes=(None, 0, 0, 0)))
    Y, gradients = transformed(dY, *stacks)
    assert_close(xp, Y[1], expected, "float32", roundings=CHAINED_ROUNDINGS)
    assert_gradients(xp, [g[1] for g in gradients], finite_differences(formula, last, dY))


def test_grad_is_not_touched_by_nan_in_a_hidden_key(xp):
    function, formula, shapes = MAPS["attention"]
    operands, dY = [random(shape) for shape in shapes], random((4, 2, 2))
    expected = finite_differences(formula, operands, dY)
    operands[1][:, 1] = np.nan
    assert_gradients(xp, jax.jit(value_and_gradients(function))(dY, *operands)[1], expected)


@pytest.mark.parametrize("storage", [None, "int8"])
def test_a_frozen_layer_passes_gradients_to_x(xp, storage):
    X, dY = random((3, 45)), random((3, 70))
    frozen = Linear(xp.asarray(random((70, 45)))).freeze(storage)
    W = xp.to_numpy(frozen.thaw().weight)
    Y, (dX,) = jax.jit(value_and_gradients(jax.vmap(frozen)))(dY, X)
    reference.assert_linear(xp, Y, X, W)
    reference.assert_linear(xp, dX, dY, W.T)


def test_a_pullback_is_itself_differentiable(xp):
    def bias_gradient(b):
        return linear_vjp([[0.0]], [[0.0]] * 3, b, activation="tanh")[1]([[1.0] * 3])[2].sum()

    b = random(3)
    expected = -2 * np.tanh(b) / np.cosh(b) ** 2
    assert_gradients(xp, [jax.jit(jax.grad(bias_gradient))(b)], [expected])


@jax.tree_util.register_pytree_node_class
class Param:
    """What Flax's `nnx.Param` is to this package."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)

    def tree_flatten(self):
        return [self.value], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_wrapped_parameters_work_under_jit_and_grad(xp):
    table = Linear(xp.asarray(random((3, 4)))).freeze()

    def model(X, W, b, stack, index):
        layer = Linear(W, b)
        return (
            layer(X) + layer.weight[0, 0] + layer.bias + linear_vjp(X, W)[0],
            einlinear("bn,mn->bm", X, W, b),
            attention(X, W, W, bias=b),
            indexed_linear(X, stack, index),
            table.rows(index),
        )

    arrays = [xp.asarray(random(shape)) for shape in [(2, 4), (3, 4), 3, (2, 3, 4)]]
    arrays.append(xp.asarray([1, 0], "int32"))
    compiled = jax.jit(model)
    for found, wanted in zip(compiled(*map(Param, arrays)), compiled(*arrays), strict=True):
        np.testing.assert_array_equal(found, wanted)
    dW = jax.grad(lambda W: Linear(W)(arrays[0]).sum())(Param(arrays[1])).value
    assert_close(xp, dW, np.tile(random((2, 4)).sum(axis=0), (3, 1)), "float32")


def test_a_state_dict_loads_under_jit_if_its_description_is_not_traced(xp):
    layer, X = Linear(xp.asarray(random((3, 4)))).freeze("int8"), xp.asarray(random(4))
    tensors = layer.state_dict()
    with pytest.raises(TypeError, match=r"^'description' has no values here.*close over"):
        jax.jit(lambda tensors: FrozenLinear.from_state_dict(tensors)(X))(tensors)
    fixed = {"description": tensors.pop("description")}
    Y = jax.jit(lambda tensors: FrozenLinear.from_state_dict(tensors | fixed)(X))(tensors)
    assert_close(xp, Y, xp.to_numpy(layer(X)), "float32")
