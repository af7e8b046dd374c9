"""What `indexed_linear` should return, in float64, with a copy of the weights for each row."""

import numpy as np
from reference import activate, random, widen


def choices(shape, experts, dtype="int32"):
    return np.random.default_rng([experts, *shape]).integers(0, experts, shape).astype(dtype)


def operands(x_leading, index_shape, experts=5, n=19, m=11, dtype="float32", layout="out_in"):
    W = random((experts, m, n) if layout == "out_in" else (experts, n, m), dtype)
    X, b = random((*x_leading, n), dtype), random((experts, m), dtype)
    return X, W, choices(index_shape, experts), b


def indexed_linear(X, W, index, b=None, *, activation=None, layout="out_in"):
    W = widen(W if layout == "out_in" else W.swapaxes(1, 2))
    Z = np.einsum("...n,...mn->...m", widen(X), W[index])
    return activate(Z if b is None else Z + widen(b)[index], activation)


def gradients(X, W, index, dZ, layout="out_in"):
    """(dX, dW, db) for the gradient of the pre-activation."""
    W, dZ = widen(W if layout == "out_in" else W.swapaxes(1, 2)), widen(dZ)
    leading, dX, dW = dZ.shape[:-1], np.zeros(X.shape), np.zeros(W.shape)
    db, rows = np.zeros(W.shape[:2]), np.arange(dX[..., 0].size).reshape(X.shape[:-1])
    index, rows = np.broadcast_to(index, leading), np.broadcast_to(rows, leading)
    np.add.at(dX.reshape(-1, X.shape[-1]), rows, np.einsum("...m,...mn->...n", dZ, W[index]))
    np.add.at(dW, index, dZ[..., :, None] * widen(X)[..., None, :])
    np.add.at(db, index, dZ)
    return dX, dW if layout == "out_in" else dW.swapaxes(1, 2), db
