"""The definition of the linear map."""

from collections.abc import Callable

from .._core.typing import Array, Namespace, OptionalArray


def linear(
    xp: Namespace,
    X: Array,
    W: Array,
    b: OptionalArray = None,
    activation: Callable[[Namespace, Array], Array] | None = None,
) -> Array:
    """``activation(X Wᵀ + b)``, for X (..., n) and W (m, n) of one dtype."""
    Z = xp.matmul(X, W if W.ndim == 1 else xp.matrix_transpose(W))
    if b is not None:
        Z = Z + b
    return Z if activation is None else activation(xp, Z)
