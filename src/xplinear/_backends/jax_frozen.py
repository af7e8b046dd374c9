"""Frozen weights on JAX: compiled loops, whose programs do not grow with the weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._core import dtypes
from .._core.calls import DecodeCall, FrozenCall, LinearCall
from .._core.library import Library
from .._core.routes import Route
from .._core.runs import DecodeRoute
from .._core.typing import OwnArray as Array
from .._core.weights import Arrangement, Format, Parts, PerInput, Weights
from .._standard.frozen import expanded_runs, in_runs, is_read_in_place, on_rows, restored

Product = Callable[[Library, LinearCall], Route]


def decode_route(library: Library, call: DecodeCall) -> DecodeRoute | str:
    held = call.weights
    if held.parts[0][1].dtype == held.decoded_dtype:
        return ""
    return Route("portable", lambda **parts: _decode(library, held.format, held.shape[1], parts))


def frozen_route(product: Product, library: Library, frozen_call: FrozenCall) -> Route | str:
    call, held = frozen_call
    if is_read_in_place(library, call, held):
        return ""
    runs = expanded_runs(library, call, held)
    step = held.shape[0] if len(runs) == 1 else runs[0].stop

    def run(X: Array, weights: Weights, b: Any) -> Array:
        with library.computing(call.device):
            arrays = X, weights.parts(), weights.per_input, b
            return _multiply(product, library, call, held, step, *arrays)

    route = product(library, call)._replace(run=run)
    return route if len(runs) == 1 else in_runs(route, run, runs)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _decode(library: Library, record: Format, n: int, parts: Parts) -> Array:
    with library.computing(None):
        return record.decode(library, n, **parts)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def _multiply(
    product: Product,
    library: Library,
    call: LinearCall,
    held: Arrangement,
    step: int,
    X: Array,
    parts: Parts,
    per_input: PerInput,
    b: Array,
) -> Array:
    (m, n), is_summed = call.w_shape, call.layout == "in_out"
    each = call._replace(dtype=dtypes.accumulator(call.dtype)) if is_summed else call

    # The backward pass decodes again, and so keeps nothing.
    @functools.partial(jax.checkpoint, static_argnums=1)
    def piece(start: Array, count: int) -> Array:
        def cut(array: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, start, count, axis)

        W = held.format.decode(library, n, **{name: cut(part) for name, part in parts.items()})
        W = restored(library, held, W, per_input)
        run = product(library, on_rows(each, count)).run
        return run(cut(X, -1), W, None) if is_summed else run(X, W, b if b is None else cut(b))

    if step == m:
        return library.astype(piece(0, m), call.dtype)
    loops = (m - 1) // step
    starts, last = jnp.arange(loops) * step, piece(loops * step, m - loops * step)
    if is_summed:
        total, _ = jax.lax.scan(lambda terms, at: (terms + piece(at, step), None), last, starts)
        return library.astype(total, call.dtype)
    pieces = jnp.moveaxis(jax.lax.map(lambda at: piece(at, step), starts), 0, -2)
    return jnp.concat([pieces.reshape(*last.shape[:-1], loops * step), last], axis=-1)
