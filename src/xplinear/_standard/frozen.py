"""The operations on frozen weights, defined by others on a bounded run of rows at a time."""

from collections.abc import Callable
from typing import Any

from .._core import dtypes
from .._core.calls import DecodeCall, FrozenCall, LinearCall, RowsCall
from .._core.library import Library
from .._core.routes import Find, Route
from .._core.runs import FrozenRoute, RowsRoute
from .._core.typing import Array
from .._core.weights import Arrangement, Parts, PerInput, Weights, row_runs

# Gives some rows of the caller's W. They are not to be changed: they may be no copy.
Decode = Callable[[Weights, slice | None], Array]


def frozen_route(library: Library, frozen_call: FrozenCall, find: Find) -> FrozenRoute:
    call, held = frozen_call
    runs = expanded_runs(library, call, held)
    # The terms of dX are added before they are rounded.
    is_summed = frozen_call.is_gradient and len(runs) > 1
    each = call._replace(dtype=dtypes.accumulator(call.dtype)) if is_summed else call
    return on_decoded(library, each, call.dtype, runs, decoder(library, held, find), find)


def on_decoded(
    library: Library, call: LinearCall, dtype: str, runs: list[Any], decode: Decode, find: Find
) -> FrozenRoute:
    """`call` on each run of decoded rows: side by side, or for dX added up. Gives `dtype`."""
    if len(runs) == 1 and call.dtype == dtype:
        whole = find(call)

        def decoding(function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda X, weights, b: function(X, decode(weights, None), b)

        details = whole.details and decoding(whole.details)
        return whole._replace(run=decoding(whole.run), details=details)
    runs = [rows or slice(0, call.w_shape[0]) for rows in runs]
    usual, last = (find(on_rows(call, rows.stop - rows.start)) for rows in (runs[0], runs[-1]))
    steps = [*[(rows, usual.run) for rows in runs[:-1]], (runs[-1], last.run)]

    def side_by_side(X: Array, weights: Weights, b: Any) -> Array:
        pieces = [run(X, decode(weights, rows), b if b is None else b[rows]) for rows, run in steps]
        with library.computing(call.device):
            return library.xp.concat(pieces, axis=-1)

    def added_up(dZ: Array, weights: Weights, b: Any) -> Array:
        total: Any = None
        with library.computing(call.device):
            for rows, run in steps:
                term = run(dZ[..., rows], decode(weights, rows), None)
                term = library.astype(term, dtypes.accumulator(dtype))
                total = term if total is None else total + term
        return library.astype(total, dtype)

    return in_runs(usual, added_up if call.layout == "in_out" else side_by_side, runs)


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


def decoder(library: Library, held: Arrangement, find: Find) -> Decode:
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
    x_shape = (*call.x_shape[:-1], count) if call.layout == "in_out" else call.x_shape
    return call.on(x_shape, (count, call.w_shape[1]))


def in_runs(product: Route, run: Callable[..., Array], runs: list[Any]) -> Route:
    """A route that repeats `product`, and goes by its name."""
    note = f"the weights are decoded {runs[0].stop} rows at a time"
    return Route(product.name, run, product.reason, details=lambda *operands: note)
