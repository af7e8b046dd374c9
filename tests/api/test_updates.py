"""An update in place is never lost, and never gives a pullback's wrong gradients."""

import pickle

import numpy as np
import pytest
from reference import random

from xplinear import Linear, attention_vjp, einlinear_vjp, indexed_linear_vjp, linear, linear_vjp

WRITABLE = ("numpy", "torch", "torch-cuda", "cupy", "dask", "mlx", "strict")
VJPS = {
    "linear": (linear_vjp, [(90, 80), (70, 80)]),
    "layer": (lambda X, W: Linear(W, activation="tanh").vjp(X), [(3, 4), (5, 4)]),
    "einlinear": (lambda X, W: einlinear_vjp("bn,nm->bm", X, W), [(3, 4), (4, 5)]),
    "indexed": (lambda X, W: indexed_linear_vjp(X, W, [1, 0, 1]), [(3, 4), (2, 5, 4)]),
    "attention": (attention_vjp, [(3, 4), (5, 4), (5, 2)]),
}


@pytest.mark.only(*set(WRITABLE) - {"cupy"})
@pytest.mark.parametrize(("vjp", "shapes"), VJPS.values(), ids=VJPS)
def test_a_pullback_after_an_update_is_right_or_refused(xp, vjp, shapes):
    for position, shape in enumerate(shapes):
        operands = [xp.asarray(random(each).copy()) for each in shapes]
        Y, pullback = vjp(*operands)
        dY = xp.asarray(random(tuple(Y.shape)))
        right = xp.to_numpy(pullback(dY)[0]), xp.to_numpy(pullback(dY)[1])
        operands[position][...] = xp.asarray(3 * random(shape))
        if xp.name in ("dask", "mlx"):
            for gradient, wanted in zip(pullback(dY), right, strict=False):
                np.testing.assert_array_equal(xp.to_numpy(gradient), wanted)
        else:
            with pytest.raises(RuntimeError, match="updated in place after the forward call"):
                pullback(dY)


@pytest.mark.only(*WRITABLE)
def test_an_operand_that_the_gradient_does_not_read_may_change(xp):
    X, W, b = (xp.asarray(np.full(shape, np.nan, "float32")) for shape in ((2, 3), (3, 3), (3,)))
    W[1:, :] = 1
    _, pullback = linear_vjp(X, W, b)
    X[...] = b[...] = 5
    dX = pullback(xp.asarray(np.ones((2, 3), "float32")), wrt=("X", "b"))[0]
    assert np.isnan(xp.to_numpy(dX)).all()  # nor does NaN look like an update


@pytest.mark.only("torch")
@pytest.mark.parametrize("turn", [lambda W: W, lambda W: W.T])
@pytest.mark.parametrize("n", [2, 80])
def test_an_update_that_torch_does_not_count(xp, turn, n):
    X, W = xp.asarray(random((3, n)).copy()), turn(xp.asarray(random((n, n)).copy()))
    Y, pullback = linear_vjp(X, W)
    W.data -= 0.1
    with pytest.raises(RuntimeError, match="W was updated"):
        pullback(Y)


@pytest.mark.only(*WRITABLE)
def test_writes_to_a_layers_weight_and_bias_reach_its_arrays(xp):
    W, b = (xp.asarray(np.zeros(shape, "float32")) for shape in ((2, 3), (1, 3)))
    layer = Linear(W, b, layout="in_out")
    weight = layer.weight
    W[0, 2] = 2
    weight[0, 1] = 5
    layer.bias[1] = 7
    X = xp.asarray(np.float32([1, 10]))
    assert float(weight[0, 1]) == 5
    assert xp.to_numpy(layer(X)).tolist() == [50, 7, 2]
    assert xp.to_numpy(linear(X, W, b, layout="in_out")).tolist() == [50, 7, 2]
    layer.weight *= 2
    assert xp.to_numpy(layer(X)).tolist() == [100, 7, 4]
    assert type(pickle.loads(pickle.dumps(weight))) is type(weight + weight) is type(W)
