"""The operations on frozen weights, defined by others on a bounded run of rows at a time."""

from collections.abc import Callable
from typing import Any

from .._core import dtypes
from .._core.calls import DecodeCall, FrozenCall, FrozenGradientCall, LinearCall, RowsCall
from .._core.library import Library
from .._core.routes import Find, Route
from .._core.runs import FrozenGradientRoute, FrozenRoute, RowsRoute
from .._core.typing import Array
from .._core.weights import Arrangement, Parts, PerInput, Weights, row_runs


def frozen_route(library: Library, frozen_call: FrozenCall, find: Find) -> FrozenRoute:
    """The products with each run of decoded rows, side by side."""
    call, held = frozen_call
    decode, runs = decoder(library, held, find), expanded_runs(library, call, held)
    if len(runs) == 1:
        return _on_decoded(find(call), decode)
    products = run_products(find, call, runs)

    def run(X: Array, weights: Weights, b: Any) -> Array:
        pieces = [
            product.run(X, decode(weights, rows), None if b is None else b[rows])
            for rows, product in zip(runs, products, strict=True)
        ]
        with library.computing(call.device):
            return library.xp.concat(pieces, axis=-1)

    return in_runs(products[0], run, runs)


def frozen_gradient_route(
    library: Library, gradient_call: FrozenGradientCall, find: Find
) -> FrozenGradientRoute:
    """The sum of the products with each run of decoded rows."""
    call, held = gradient_call
    decode, runs = decoder(library, held, find), expanded_runs(library, call, held)
    if len(runs) == 1:
        whole = find(call)
        return Route(whole.name, lambda dZ, weights: whole.run(dZ, decode(weights, None), None))
    wide = dtypes.accumulator(call.dtype)
    products = run_products(find, call._replace(dtype=wide), runs)

    def run(dZ: Array, weights: Weights) -> Array:
        total: Any = None
        with library.computing(call.device):
            for rows, product in zip(runs, products, strict=True):
                term = product.run(dZ[..., rows], decode(weights, rows), None)
                term = library.astype(term, wide)  # autocast may have narrowed it
                total = term if total is None else total + term
        return library.astype(total, call.dtype)

    return in_runs(products[0], run, runs)


def rows_route(library: Library, call: RowsCall, find: Find) -> RowsRoute:
    """Only the chosen rows are decoded."""
    xp, held = library.xp, call.weights
    decode = find(DecodeCall(held)).run
    # Packed weights can be read only in runs of rows.
    runs = row_runs(held.shape, library.expanded_at_once(held.device)) if held.is_packed else [None]

    def taken(parts: Parts, indices: Array) -> Parts:
        return {name: xp.take(part, indices, axis=0) for name, part in parts.items()}

    def gathered(weights: Weights, indices: Array) -> Parts:
        found: Parts = {}
        for rows in runs:
            if rows is None:
                return taken(weights.parts(), indices)
            is_here = (indices >= rows.start) & (indices < rows.stop)
            local = xp.where(is_here, indices - rows.start, xp.zeros_like(indices))
            for name, part in taken(weights.parts(rows), local).items():
                found[name] = xp.where(is_here[:, None], part, found.get(name, part))
        return found

    def run(weights: Weights, indices: Array) -> Array:
        with library.computing(held.device):
            W = restored(library, held, decode(**gathered(weights, indices)), weights.per_input)
            return library.astype(W, call.dtype)

    return Route("portable", run)


COMPOSED_DEFINITIONS: dict[type, Callable[[Library, Any, Find], Route]] = {
    FrozenCall: frozen_route,
    FrozenGradientCall: frozen_gradient_route,
    RowsCall: rows_route,
}


def decoder(
    library: Library, held: Arrangement, find: Find
) -> Callable[[Weights, slice | None], Array]:
    """What gives some rows of the caller's W. They are not to be changed: they may be no copy."""
    decode = find(DecodeCall(held)).run
    return lambda weights, rows: restored(
        library, held, decode(**weights.parts(rows)), weights.per_input
    )


def restored(library: Library, held: Arrangement, stored: Array, per_input: PerInput) -> Array:
    """The caller's columns, from the stored ones."""
    if not held.per_input:
        return stored
    with library.computing(held.device):
        if held.is_reordered:
            return library.xp.take(stored, library.xp.argsort(per_input["order"]), axis=-1)
        return stored * per_input["multipliers"] + per_input["centres"]


def is_read_in_place(library: Library, call: LinearCall, held: Arrangement) -> bool:
    """Whether the library's own product takes the stored array as it is."""
    is_plain = len(held.parts) == 1 and not held.is_packed
    return (
        is_plain
        and held.parts[0][1].dtype == library.preactivation_dtype(call.dtype) == call.w_dtype
    )


def expanded_runs(library: Library, call: LinearCall, held: Arrangement) -> list[Any]:
    """The runs of rows that `call` decodes, one after another; one None for all at once."""
    if is_read_in_place(library, call, held):
        return [None]
    return row_runs(held.shape, library.expanded_at_once(call.device))


def on_rows(call: LinearCall, count: int) -> LinearCall:
    """`call` for `count` of the weights' rows."""
    call = call._replace(w_shape=(count, call.w_shape[1]))
    if call.layout == "in_out":
        return call._replace(n=count, x_shape=(*call.x_shape[:-1], count))
    b_shape = None if call.b_shape is None else (count,)
    return call._replace(m=count, shape=(*call.shape[:-1], count), b_shape=b_shape)


def in_runs(product: Route, run: Callable[..., Array], runs: list[Any]) -> Route:
    """A route that repeats `product`, and goes by its name."""
    note = f"the weights are decoded {runs[0].stop} rows at a time"
    return Route(product.name, run, product.reason, details=lambda *operands: note)


def run_products(find: Find, call: LinearCall, runs: list[Any]) -> list[Route]:
    """The route of `call` for each run of rows."""
    usual, last = (find(on_rows(call, rows.stop - rows.start)) for rows in (runs[0], runs[-1]))
    return [usual] * (len(runs) - 1) + [last]


def _on_decoded(product: Route, decode: Callable[..., Array]) -> Route:
    def decoding(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda X, weights, b: function(X, decode(weights, None), b)

    return product._replace(
        run=decoding(product.run), details=product.details and decoding(product.details)
    )
