"""Evening out columns of unlike size: ``W = stored · multipliers + centres``.

A column of small weights usually meets a large input, as with features in unlike units, so rounding
it on its neighbours' scale may be the whole error. Only medians and extremes decide, and on the
host, so every library finds the same vectors.
"""

from typing import NamedTuple

import numpy as np

from .._core.typing import OwnArray

# Columns differ greatly where the root mean square of their sizes, or of the inverses, is this many
# times the typical one. Below it, rounding errs by at most about twice the usual.
_UNLIKE = 1.4
_TINY = 1 / 32  # one column this far under the typical one is enough
_USUAL_SCATTER = 1.3  # of the logarithms of like weights: normal ones have 1.1
_CHANCE = 1e-4  # that the columns of a matrix of like weights look unlike
# A column within this factor of the typical size stays as it is.
_NEAR = 2.0
# No column is raised until its peak is more than this many typical peaks.
_MOST_PEAKS = 4
_FEW, _MOST_HEADROOM = 1 / 7, 8  # a share of the columns; a factor
_SPARSE = 1 / 8  # with a smaller share of weights that are not zero, a sample shows too few
_ENOUGH_ROWS = 8  # fewer may agree by chance
# Typical stored weights are within this factor of 1, and peaks under the next, which suits float16.
_STORED_RANGE, _LARGEST_STORED = 2.0**6, 2.0**16
_LARGEST_EXPONENT = 126  # of a multiplier, whose inverse must be a float32 too


class Balance(NamedTuple):
    """Two float32 vectors of n."""

    multipliers: OwnArray  # powers of two, or 0 for a constant column
    centres: OwnArray


def balance_of(
    sample: OwnArray, lowest: OwnArray, highest: OwnArray, least: float, group: int
) -> Balance | None:
    """From some finite float32 rows and each column's extremes.

    None if the columns are alike, unless the size of a row is under `least`. With a `group`, so
    many columns have scales of any size to themselves, and are compared only with each other.
    """
    with np.errstate(all="ignore"):
        middles = lowest / 2 + highest / 2
        # Only where that brings every weight nearer to zero, so that no small row suffers.
        is_offset = np.abs(middles) < 2 * np.minimum(np.abs(lowest), np.abs(highest))
        is_offset &= (np.sign(lowest) == np.sign(highest)) & (len(sample) >= _ENOUGH_ROWS)
        if is_offset.any():
            centres = np.where(is_offset, middles, 0)
            peaks = np.maximum(highest - centres, centres - lowest)
            if (multipliers := _multipliers(sample - centres, peaks, least, group)) is not None:
                return Balance(multipliers, centres)
        multipliers = _multipliers(sample, np.maximum(highest, -lowest), least, group)
    return None if multipliers is None else Balance(multipliers, np.zeros_like(middles))


def _multipliers(sample: OwnArray, peaks: OwnArray, least: float, group: int) -> OwnArray:
    """None where the weights, which are centred, need none."""
    sizes = np.abs(sample)
    rows, peaks = _medians(sizes, 1), peaks.astype("float64")
    if not rows.any():
        return None
    has_constant = len(sample) >= _ENOUGH_ROWS and not peaks.all()
    # Rows have scales of their own, so their sizes say nothing of the columns.
    if not rows.all():
        sample, sizes, rows = sample[rows > 0], sizes[rows > 0], rows[rows > 0]
    sizes /= rows[:, None]
    columns = _medians(sizes).astype("float64")
    columns /= _medians(columns)
    is_unlike = has_constant or (
        _are_unlike(sizes, columns) and (not group or _are_unlike_in_groups(sizes, group))
    )
    if not is_unlike and not np.any(rows.astype("float64") < least):
        return None
    divisors = np.ones_like(columns)
    if is_unlike:
        divisors = _divisors(sample / rows[:, None], columns, peaks)
    rows = rows.astype("float64")
    typical = _medians(rows)
    shift = typical / np.clip(typical, 1 / _STORED_RANGE, _STORED_RANGE)
    # Tiny rows are raised, unless the largest weights leave no room for that.
    room = np.max(peaks[peaks > 0] / divisors[peaks > 0]) / _LARGEST_STORED
    tiny = rows[(rows < least) & (rows > least * room)]
    if tiny.size:
        shift = max(min(shift, tiny.min() / least / _STORED_RANGE), room)
    wanted = np.maximum(divisors * _power_of_two(shift), peaks / _LARGEST_STORED)
    multipliers = np.where(peaks > 0, _power_of_two(wanted), 0).astype("float32")
    is_needed = tiny.size > 0 or (is_unlike and np.ptp(multipliers) > 0)
    return multipliers if is_needed else None


def _divisors(sample: OwnArray, columns: OwnArray, peaks: OwnArray) -> OwnArray:
    """What evens out the columns, from their medians as multiples of the typical one."""
    if np.count_nonzero(sample) < _SPARSE * sample.size:
        columns = peaks / _medians(peaks)
    elif len(sample) < _ENOUGH_ROWS:  # whose median may lie far under one of them
        tops = np.abs(sample).max(axis=0).astype("float64")
        columns = tops / _medians(tops)
    else:  # one that is large only by its mean often meets large inputs, and must not raise them
        spreads = _medians(np.where(sample == 0, 0, np.abs(sample - np.median(sample, axis=0))))
        columns = np.minimum(columns, np.fmax(spreads / _medians(spreads), 1))
    # The sample may have missed a column's large weights, or all of them.
    relative_peaks = peaks / _medians(np.where(columns > 0, peaks / columns, 0))
    columns = np.maximum(columns, np.minimum(relative_peaks / _MOST_PEAKS, 1))
    columns[(columns > 1 / _NEAR) & (columns < _NEAR)] = 1
    # A few large columns may stay above the rest, where they are rounded more finely.
    headroom = np.clip(_FEW / np.mean(columns > 1), 1, _MOST_HEADROOM)
    return np.where(columns > 1, np.maximum(columns / headroom, 1), columns)


def _are_unlike(sizes: OwnArray, columns: OwnArray) -> bool:
    """With allowances for chance, which is large where weights are few or have heavy tails."""
    if not columns.all():
        sizes, columns = sizes[:, columns > 0], columns[columns > 0]
    counts = np.full(len(columns), len(sizes)) if sizes.min() else np.count_nonzero(sizes, axis=0)
    tops = sizes.max(axis=0).astype("float64")
    n, depth, tops = len(counts), float(_medians(counts)), tops / _medians(tops)
    limit = _UNLIKE * (1 + 4 / n + 64 / (n * depth))
    # Each weight of a column is under t times the typical top with a chance of about t.
    by_chance = (_CHANCE / n) ** (1 / counts)

    def differ(columns: OwnArray, tops: OwnArray) -> bool:
        is_tiny = tops < _TINY
        return (
            (is_tiny.any() and _are_too_many(np.where(is_tiny, tops**counts, 1)))
            or _rms(np.maximum(by_chance / tops, 1)) > limit
            or _rms(columns) > limit * (1 + 1 / ((depth + 1) // 2))
        )

    if not differ(columns, tops):
        return False
    logs = np.log(sizes, np.zeros_like(sizes), where=sizes > 0)
    squares = np.sum(logs**2, dtype="float64") - np.sum(logs.sum(axis=0) ** 2.0 / counts)
    scatter = np.sqrt(max(squares, 0) / max(counts.sum() - n, 1))  # within the columns
    power = _USUAL_SCATTER / max(scatter, _USUAL_SCATTER)
    return differ(columns**power, tops**power)


def _are_unlike_in_groups(sizes: OwnArray, group: int) -> bool:
    rows, n = sizes.shape
    groups = np.pad(sizes, ((0, 0), (0, -n % group))).reshape(rows, -1, group)
    sizes = np.where(groups > 0, groups / _medians(groups, 2)[..., None], 0).reshape(rows, -1)
    columns = _medians(sizes).astype("float64")
    return _are_unlike(sizes, columns / _medians(columns))


def _are_too_many(chances: OwnArray) -> bool:
    """Of n columns, k have a chance under p each with a chance of at most (n p)ᵏ / k!."""
    k = np.arange(1, len(chances) + 1)
    logs = k * np.log(len(chances) * np.sort(chances)) - np.cumsum(np.log(k))
    return bool(logs.min() < np.log(_CHANCE))


def _medians(sizes: OwnArray, axis: int = 0) -> OwnArray:
    """Of those that are not zero, or else zero. Of two in the middle it is the lower."""
    ordered = sizes.swapaxes(axis, -1).copy()
    ordered.sort()
    if ordered[..., 0].all():
        return ordered[..., (ordered.shape[-1] - 1) // 2].copy()
    middles = ordered.shape[-1] - 1 - np.count_nonzero(ordered, axis=-1, keepdims=True) // 2
    return np.take_along_axis(ordered, middles, -1)[..., 0]


def _rms(values: OwnArray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _power_of_two(values: OwnArray) -> OwnArray:
    """The nearest, in proportion."""
    exponents = np.frexp(values * np.sqrt(2))[1] - 1
    return np.ldexp(1.0, np.clip(exponents, -_LARGEST_EXPONENT, _LARGEST_EXPONENT))
