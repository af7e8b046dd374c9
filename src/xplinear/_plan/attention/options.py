"""The rules of attention's options that are not arrays."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np

from ..._core import dtypes
from ..._core.library import Library

# Of a window beside lengths that a tracer may change. Positions may be 32-bit integers.
_WIDEST_SIDE = 1 << 30
_MORE_THAN_ANY_KEYS = 1 << 56


class AttentionOptions(NamedTuple):
    """As the caller gave them."""

    causal: Any
    scale: Any
    grouped: Any
    window: Any = None
    softcap: Any = None
    quantize_inputs: Any = False


def diagonals(library: Library, options: AttentionOptions, queries: int, keys: int) -> Any:
    """An `AttentionCall`'s `lower_diagonal` and `diagonal`."""
    position = _first_position(options.causal, queries, keys)
    if options.window is None:
        return None, position
    sides = _sides(options.window)
    if position is None and sides != [None, None] and queries != keys:
        raise ValueError(
            f"window needs the queries' positions among the keys, but L = {queries} and S = "
            f'{keys}. Pass causal="lower_right" if the queries are the last L positions, as with '
            'a key-value cache, or causal="upper_left" if they are the first L.'
        )
    is_fixed = library.is_fixed(queries) and library.is_fixed(keys)
    widest = queries + keys if is_fixed else _WIDEST_SIDE
    left, right = (None if side is None else min(side, widest) for side in sides)
    lower = None if left is None else -left if position is None else position - left
    return lower, right if position is None else position


def window_for_any_keys(
    library: Library, options: AttentionOptions, queries: int
) -> tuple[int | None, int | None, bool]:
    """The diagonals for every number of keys, and whether they count from that number."""
    ends_at_last_key = isinstance(options.causal, str) and options.causal == "lower_right"
    # The other alignments ignore the keys, or need as many as there are queries.
    origin = _MORE_THAN_ANY_KEYS if ends_at_last_key else 0
    lower, upper = diagonals(library, options, queries, origin or queries)
    lower, upper = (each if each is None else each - origin for each in (lower, upper))
    return lower, upper, ends_at_last_key


def checked_scale(scale: Any, depth: int) -> float:
    if scale is None:
        return 1 / math.sqrt(depth) if depth else 1.0
    return _real("scale", scale, "Pass float(scale), or multiply Q by an array of scales.")


def checked_softcap(softcap: Any, dtype: str) -> float | None:
    if softcap is None:
        return None
    cap = _real("softcap", softcap, "Pass float(softcap).")
    if isinstance(softcap, (bool, np.bool_)) or not 0 < cap < math.inf:
        raise ValueError(
            f"softcap is {softcap!r}, but must be a positive, finite number: the bound on the "
            "scores. Pass None for no cap."
        )
    # It and its inverse must be normal numbers of the scores' dtype.
    least = 2.0**-1020 if dtypes.accumulator(dtype) == "float64" else 2.0**-124
    return min(max(cap, least), 1 / least)


def _first_position(causal: Any, queries: int, keys: int) -> int | None:
    """That of the first query among the keys; None where not causal."""
    if isinstance(causal, (bool, np.bool_)):
        if causal and queries != keys:
            raise ValueError(
                f"causal=True needs as many queries as keys, but L = {queries} and S = {keys}. "
                'Pass causal="lower_right" if the queries are the last L positions, as with a '
                'key-value cache, or causal="upper_left" if they are the first L, as in torch.'
            )
        return 0 if causal else None
    if isinstance(causal, str) and causal in ("lower_right", "upper_left"):
        return keys - queries if causal == "lower_right" else 0
    raise ValueError(
        f'causal is {causal!r}. Valid values: False, True, "lower_right", "upper_left".'
    )


def _sides(window: Any) -> list[int | None]:
    if _is_integer(window) and window > 0:
        raise TypeError(
            f"window is {window}, but must be a pair (left, right), since libraries read one "
            f"number in two ways. For {window} keys that end with the query's own (transformers' "
            f"sliding_window={window}) pass ({window - 1}, 0); for {window} keys on each side pass "
            f"({window}, {window})."
        )
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not (is_pair and all(side is None or _is_integer(side) for side in window)):
        raise TypeError(
            f"window is {window!r}, but must be a pair (left, right) of integers: the query at "
            "position p sees keys p - left to p + right. None leaves a side open."
        )
    if any(side is not None and side < 0 for side in window):
        raise ValueError(
            f"window is {window!r}, but its sides cannot be negative. None leaves a side open."
        )
    return [int(side) if isinstance(side, np.integer) else side for side in window]


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)


def _real(argument: str, value: Any, mend: str) -> float:
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(
            f"{argument} is a {type(value).__name__}, but must be a real number. {mend}"
        )
    return float(value)
