"""Which inputs share a scale in `from_quantized`."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from .._core.library import Library
from .._core.typing import Array
from .._standard.formats.affine import GROUP_STEP


def checked_size(group_size: Any, n: int) -> int | None:
    if group_size is None:
        return None
    try:
        size = operator.index(group_size)
    except TypeError:
        raise TypeError(f"group_size is {group_size!r}, but must be an integer or None.") from None
    if size <= 0 or (size < n and size % GROUP_STEP):
        raise ValueError(
            f"group_size is {group_size!r}, but must be a positive multiple of {GROUP_STEP}, or "
            f"the whole row of {n}. For one scale a row, you may leave it out."
        )
    return size


def size_of(library: Library, factors: Mapping[str, Array], n: int, given: int | None) -> int:
    """The inputs in a whole group, for 2-D scales and offsets by name."""
    shapes = {argument: library.shape(array) for argument, array in factors.items()}
    grouped = {argument: shape for argument, shape in shapes.items() if shape[1] != 1}
    if given is not None:
        wanted = -(-n // given)
        # One value a row may stand beside those of the groups.
        for argument, (m, columns) in (grouped or shapes).items():
            if columns not in (wanted, max(wanted, 1)):
                raise ValueError(
                    f"{argument} has {columns} values a row, but {n} inputs in groups of {given} "
                    f"need the shape {(m, wanted)}. Check group_size, and cut any padding "
                    "off levels."
                )
        return min(given, n)
    for argument, shape in grouped.items():
        _check_equal_groups(argument, shape, n)
    counts = {columns for _, columns in grouped.values()}
    if len(counts) == 1:
        _refuse_ambiguity(library, [factors[argument] for argument in grouped], n, *counts)
    return n // math.lcm(*counts)


def _check_equal_groups(argument: str, shape: tuple[int, ...], n: int) -> None:
    count = shape[1]
    if 0 in (count, n) or n % (count * GROUP_STEP):
        size = _power_of_two(n, count)
        raise ValueError(
            f"{argument} has shape {shape}, but {n} inputs do not make {count} equal groups of a "
            f"multiple of {GROUP_STEP} inputs. If the last group is short, pass group_size"
            + ("." if size is None else f", such as group_size={size}.")
        )


def _refuse_ambiguity(library: Library, factors: list[Array], n: int, count: int) -> None:
    equal, size = n // count, _power_of_two(n, count)
    if size in (None, equal):
        return
    if any(bool(library.xp.any(array != array[:, :1])) for array in factors):
        raise ValueError(
            f"{n} inputs make {count} equal groups of {equal}. Groups of {size} with a "
            "short last one, as GPTQ and ONNX Runtime write them, fit too and give other weights. "
            f"Pass group_size={size} or group_size={equal}."
        )


def _power_of_two(n: int, count: int) -> int | None:
    """The valid size that is one and cuts n inputs into `count` groups, if there is any."""
    if 0 in (count, n):
        return None
    size = max(1 << (-(-n // count) - 1).bit_length(), GROUP_STEP)
    return size if -(-n // size) == count else None
