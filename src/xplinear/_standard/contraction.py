"""Products that are hardly matrix products, by the library's own `einsum`.

An elementwise product, or a batch of 3 x 3 matrices, would spend its time between the matrices.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

from .._core import dtypes, thresholds
from .._core.calls import ActivationCall, LinearCall
from .._core.library import Library
from .._core.routes import Composed, Find, Route
from .._core.runs import LinearRoute
from .._core.typing import Array, Shape

# A longer sum is halved, so that its rounding error does not grow with it.
_RUN = 256


def has_tiny_matrices(call: LinearCall) -> bool:
    if math.prod(call.w_shape[:-2]) < thresholds.LEAST_TINY_MATRICES:
        return False
    rows = call.x_shape[-2]
    is_vector = 1 in (rows, call.m)
    if call.n == 1:
        return is_vector or rows * call.m <= thresholds.MOST_TINY_PRODUCTS
    return is_vector and rows * call.n * call.m <= thresholds.MOST_TINY_PRODUCTS


def can_contract(library: Library, lengths: Sequence[Any]) -> bool:
    """Asked first: comparing a symbolic length would constrain it."""
    if library.einsum is None or len(lengths) > len(string.ascii_letters):
        return False
    return all(map(library.is_fixed, lengths))


def contraction(
    library: Library,
    call: LinearCall,
    find: Find,
    indices: tuple[Sequence[str], Sequence[str], Sequence[str]],
    b_shape: Shape,
) -> Callable[[Array, Array, Any], Array]:
    """``run(X, W, b)`` for these labels of X, W and the result. An array b takes `b_shape`."""
    x, w, output = indices
    letters = dict(zip(dict.fromkeys([*x, *w]), string.ascii_letters, strict=False))
    subscripts = "{},{}->{}".format(*("".join(map(letters.__getitem__, each)) for each in indices))
    einsum: Callable[..., Array] = library.einsum
    wide = dtypes.accumulator(call.dtype)
    summed = [(x.index(label), w.index(label)) for label in x if label not in output]
    activate = None
    if call.activation is not None:
        activate = find(ActivationCall(call.activation, wide, call.dtype, call.device)).run

    def product(X: Array, W: Array) -> Array:
        if math.prod(X.shape[axis] for axis, _ in summed) <= _RUN:
            return einsum(subscripts, X, W)
        in_x, in_w = max(summed, key=lambda axes: X.shape[axes[0]])
        halves = slice(X.shape[in_x] // 2), slice(X.shape[in_x] // 2, None)
        first, second = (product(_cut(X, in_x, half), _cut(W, in_w, half)) for half in halves)
        return first + second

    def run(X: Array, W: Array, b: Any) -> Array:
        with library.computing(call.device):
            Z = product(library.astype(X, wide), library.astype(W, wide))
            if call.b_shape is not None:
                Z = Z + library.reshape(library.astype(b, wide), b_shape)
            elif b is not None:
                Z = Z + call.number_type(b)
        Y = Z if activate is None else activate(library.astype(Z, wide), None)
        return library.astype(Y, library.product_dtype(call.dtype, call.device))

    return run


def _cut(array: Array, axis: int, part: slice) -> Array:
    return array[(*[slice(None)] * axis, part)]


def _tiny_batches(library: Library, call: LinearCall, find: Find) -> LinearRoute | str:
    if not (can_contract(library, (*call.x_shape, call.m)) and has_tiny_matrices(call)):
        return ""
    batch = list(map(str, range(call.batch_ndim)))
    w = [*batch, *("mn" if call.layout == "out_in" else "nm")]
    indices = [*batch, "r", "n"], w, [*batch, "r", "m"]
    run = contraction(library, call, find, indices, call.flat_bias_shape)

    def guard(X: Array, W: Array, b: Any) -> str | None:
        return None if library.is_dense(X) and library.is_dense(W) else ""

    return Route("einsum", run, "the matrices are tiny", guard)


# For the products of `einlinear_vjp`.
TINY_BATCHES = Composed(_tiny_batches)
