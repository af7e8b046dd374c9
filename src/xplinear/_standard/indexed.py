"""The definition of products whose rows choose their weights.

No shape depends on the index's values, so lazy and traced arrays can take it.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from .._core import dtypes
from .._core.calls import ActivationCall
from .._core.indexed import ExpertGradientCall, IndexedCall, check_index
from .._core.library import Library
from .._core.routes import Find, Route
from .._core.runs import ExpertGradientRoute, IndexedRoute
from .._core.typing import Array, Namespace, OptionalArray
from . import tiled
from .routes import with_rank

_REASON = "the array API standard serves this library"


def selected(
    xp: Namespace,
    X: Array,
    index: Array,
    experts: Sequence[Callable[[Array], Array]],
    axes: tuple[int, ...],
) -> Array:
    """Each expert sees all of X once, and a row keeps the result of the one that it chose.

    `index` has X's rank, and a last axis of length 1. X has length 1 along `axes`. A row that
    chose no expert is zeros.
    """
    nothing = xp.zeros_like(X)
    Y: Any = None
    for number, expert in enumerate(experts):
        chose = index == number
        # Under autograd, a NaN in one row or expert must not reach the gradient of another.
        is_used = xp.any(chose, axis=axes, keepdims=True) if axes else chose
        found = expert(xp.where(is_used, X, nothing))
        Y = xp.where(chose, found, xp.zeros_like(found) if Y is None else Y)
    return cast("Array", Y)


def indexed_route(library: Library, call: IndexedCall, find: Find) -> IndexedRoute:
    if tiled.is_cheaper(library, call):
        return with_index_rules(library, call, tiled.product(library, call, find))
    product, rank = call.product, len(call.product.shape)
    bare, activate = call, None
    if product.activation is not None:
        wide = library.preactivation_dtype(product.dtype)
        bare = call.with_result(wide)
        activate = find(ActivationCall(product.activation, wide, product.dtype, product.device)).run
    leading = (*[1] * (rank - len(product.x_shape)), *product.x_shape[:-1])
    axes = tuple(axis for axis, length in enumerate(leading) if length == 1)
    kinds = range(1 if call.frozen is None else call.experts)
    runs = [find(bare.of_expert(expert, leading)).run for expert in kinds]

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
        experts = [
            _bound(library, product.x_dtype, runs[number % len(runs)], operands)
            for number, operands in enumerate(each_expert(library, call, W, b))
        ]
        X, index = with_rank(X, rank), with_rank(index[..., None], rank)
        Z = selected(library.xp, X, index, experts, axes)
        return Z if activate is None else activate(Z, None)

    return with_index_rules(library, call, run)


def expert_gradient_route(
    library: Library, call: ExpertGradientCall, find: Find
) -> ExpertGradientRoute:
    """``dW[e] = dZᵀ X`` and ``db[e] = Σ dZ``, with zeros for the rows that chose another."""
    xp, product, leading = library.xp, call.forward.product, call.forward.leading
    rows, wide = math.prod(leading), dtypes.accumulator(product.dtype)
    multiply = find(call.of_rows(rows)).run

    def flat(array: Array) -> Array:
        """`array` has the result's leading axes."""
        return library.reshape(array, (rows, library.shape(array)[-1]))

    def run(X: Array, dZ: Array, index: Array) -> tuple[OptionalArray, OptionalArray]:
        dW, db = [], []
        with library.computing(product.device):
            index = with_rank(_widened(library, call.forward, index)[..., None], dZ.ndim)
            X = with_rank(X, dZ.ndim)
            for expert in range(call.forward.experts):
                own = flat(xp.where(index == expert, dZ, xp.zeros_like(dZ)))
                if call.dw_dtype is not None:
                    inputs = flat(xp.where(index == expert, X, xp.zeros_like(X)))
                    left, right = call.factors(inputs, own)
                    dW.append(multiply(library.transposed(left), right, None))
                if call.db_dtype is not None:
                    db.append(library.astype(library.sum(own, (0,)), wide))
            return stacked(library, dW, call.dw_dtype), stacked(library, db, call.db_dtype)

    return Route("portable", run, _REASON)


def with_index_rules(
    library: Library, call: IndexedCall, product: Callable[..., Array]
) -> IndexedRoute:
    """`product` takes a wide index, and gives anything for the rows that are out of range."""
    xp = library.xp

    def run(X: Array, W: Any, index: Array, b: Any) -> Array:
        with library.computing(call.product.device):
            is_checked = library.is_at_hand(index)
            index = _widened(library, call, index)
            if is_checked:
                check_index(library, index, call.experts)
            elif call.product.dtype in dtypes.INTEGERS:  # which have no NaN to mark a row with
                check = partial(check_index, count=call.experts)
                index, is_checked = library.checked(index, call.experts, check), True
            Y = product(X, W, index, b)
            Y = Y if is_checked else marked(library, Y, is_in_range(xp, index, call.experts))
            # CuPy's `where` widens bfloat16.
            return library.astype(Y, library.product_dtype(call.product.dtype, call.product.device))

    return Route("portable", run, _REASON)


def is_in_range(xp: Namespace, index: Array, experts: int) -> Array:
    return xp.logical_and(index >= 0, index < experts)


def marked(library: Library, Y: Array, is_valid: Array) -> Array:
    """Y with NaN in its other rows."""
    is_valid = with_rank(is_valid[..., None], Y.ndim)
    return library.xp.where(is_valid, Y, library.xp.full_like(Y, math.nan))


def each_expert(library: Library, call: IndexedCall, W: Any, b: Any) -> list[tuple[Any, ...]]:
    """What follows X among the operands of `call.of_expert`."""
    if call.frozen is not None:
        return list(zip(W, b, strict=True))
    biases = [None] * call.experts if b is None else library.unstack(b)
    return list(zip(library.unstack(W), biases, strict=True))


def stacked(library: Library, arrays: list[Array], dtype: str | None) -> OptionalArray:
    return None if dtype is None else library.astype(library.xp.stack(arrays), dtype)


def _bound(
    library: Library, x_dtype: str, run: Callable[..., Array], operands: tuple[Any, ...]
) -> Callable[[Array], Array]:
    return lambda X: run(library.astype(X, x_dtype), *operands)


def _widened(library: Library, call: IndexedCall, index: Array) -> Array:
    return library.astype(index, library.supported_dtype("int64", call.product.device))
