"""Finding out whether a matrix has columns of unlike size, and evening them out."""

import functools
from collections.abc import Callable

import numpy as np

from ..._core.library import Library
from ..._core.typing import Array, OwnArray
from ..._core.weights import Arrangement, PerInput, row_blocks
from ..._standard.balance import Balance, balance_of
from ..._standard.formats import int8

# The rows that are sampled: the most, unless those would have more than so many weights.
_MOST_ROWS, _LEAST_ROWS, _MOST_WEIGHTS = 64, 24, 1 << 17


def balancing(
    library: Library, W: Array, held: Arrangement
) -> tuple[PerInput, Callable[[Array], Array]]:
    """The vectors that W needs, if any, and the function from its rows to those that are stored."""
    with library.computing(held.device):
        balance = _balance(library, W, held)
    if balance is None:
        return {}, lambda rows: rows
    is_used = balance.multipliers > 0
    inverses = np.divide(1, balance.multipliers, np.zeros_like(balance.centres), where=is_used)
    multipliers, centres, inverses = (
        held.backend.library.from_numpy(vector, "float32", held.device)
        for vector in (*balance, inverses)
    )

    def stored(rows: Array) -> Array:
        with library.computing(held.device):
            return (library.astype(rows, "float32") - centres) * inverses

    return {"multipliers": multipliers, "centres": centres}, stored


def _balance(library: Library, W: Array, held: Arrangement) -> Balance | None:
    """Most matrices are judged by the sample alone, so freezing them takes no further pass."""
    m, n = held.shape
    if held.format.balanced_range is None or m * n == 0:
        return None
    least, largest = held.format.balanced_range
    group = int8.GROUP if held.format.name == "int8" else 0

    def balance(extremes: OwnArray) -> Balance | None:
        lowest, highest = extremes.min(axis=0), extremes.max(axis=0)
        is_storable = -largest <= lowest.min() <= highest.max() <= largest  # else the encoder says
        return balance_of(sample, lowest, highest, least, group) if is_storable else None

    count = min(max(_MOST_WEIGHTS // n, _LEAST_ROWS), _MOST_ROWS)
    step = -(-m // count) | 1  # odd, since rows often come in kinds that alternate
    sample = library.to_numpy(library.astype(library.rows(W, slice(0, m, step)), "float32"))
    found = balance(sample)
    return found if found is None or step == 1 else balance(_extremes(library, W, held))


def _extremes(library: Library, W: Array, held: Arrangement) -> OwnArray:
    """Each column's lowest and highest weight, as two rows on the host."""
    xp = library.xp

    def of_rows(rows: Array) -> Array:
        return xp.stack([xp.min(rows, axis=0), xp.max(rows, axis=0)])

    blocks = (
        of_rows(library.astype(library.rows(W, rows), "float32"))
        for rows in row_blocks(library, W, held.shape)
    )
    return library.to_numpy(functools.reduce(lambda a, b: of_rows(xp.concat([a, b])), blocks))
