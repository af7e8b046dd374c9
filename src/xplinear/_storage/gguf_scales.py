"""Signs, in a GGUF tensor's scales, that it is damaged or has the other byte order."""

import numpy as np

from .._core.library import Library
from .._core.typing import Array, OwnArray
from .._standard.formats.gguf import BLOCKS

_MEND = (
    "Check kind, and that the file is intact. Convert a big-endian one to little-endian with "
    "gguf-convert-endian."
)
_HALF_EXPONENT = 0x7C  # in the upper byte; all set for NaN and the infinities
_LARGEST_MXFP4_EXPONENT = 252  # a larger one overflows float32 with the largest level
_SAMPLE, _LEAST_SAMPLE = 512, 32
_FLOAT_BYTES = {"f16": 2, "bf16": 2, "f32": 4}
# The mean distance between the low seven bits of two bytes: random ones have 43, and those that
# begin the scales or weights of one tensor at most 7.
_SCATTERED, _CLUSTERED = 26, 12


def check_finite(library: Library, argument: str, kind: str, rows: Array) -> None:
    """Where the rows have no values yet, as under a tracer, nothing is checked."""
    xp, block = library.xp, BLOCKS[kind]
    if 0 in library.shape(rows):
        return
    if kind == "mxfp4":
        flaws = [rows[:, :: block.nbytes] > _LARGEST_MXFP4_EXPONENT]
    else:
        uppers = (rows[:, start + 1 :: block.nbytes] for start in block.halves)
        flaws = [(upper & _HALF_EXPONENT) == _HALF_EXPONENT for upper in uppers]
    if any(library.can_read(flaw) and bool(xp.any(flaw)) for flaw in flaws):
        raise ValueError(
            f"{argument} has {kind.upper()} blocks whose scales are NaN or give infinite weights."
            + f" {_MEND}" * (argument == "data")
        )


def check_byte_order(library: Library, kind: str, rows: Array) -> None:
    """Swapped scales may all be finite: those of a bfloat16 model's Q4_0 end in three zero bits.

    Refused are only numbers whose signs and exponents are noise, and that look like a real tensor's
    in the other order. It is not enough that scales are of all sizes.
    """
    if kind in _FLOAT_BYTES and library.dtype_name(rows) != "uint8":
        if library.has_views and min(library.shape(rows)) > 0:
            corner = library.copy(rows[:_LEAST_SAMPLE, :_SAMPLE])
            check_byte_order(library, kind, library.reinterpret(corner, "uint8"))
        return
    if kind in _FLOAT_BYTES:
        first, last, step = 0, _FLOAT_BYTES[kind] - 1, _FLOAT_BYTES[kind]
    elif kind in BLOCKS and BLOCKS[kind].halves:
        first, step = BLOCKS[kind].halves[0], BLOCKS[kind].nbytes
        last = first + 1
    else:
        return
    m, nbytes = library.shape(rows)
    count = min(nbytes // step, max(_SAMPLE // max(m, 1), _LEAST_SAMPLE))
    if m * count < _LEAST_SAMPLE or not library.can_read(rows):
        return
    sample = library.to_numpy(rows[: min(_SAMPLE // count, m), : count * step]).astype("int16")
    lower, upper = sample[:, first::step], sample[:, last::step]
    is_used = (lower | upper) & 0x7F > 0
    if is_used.sum() >= _LEAST_SAMPLE and _is_noise(upper, is_used) and _are_sizes(lower[is_used]):
        raise ValueError(
            f"The numbers in this {kind.upper()} data have their bytes swapped: they are of all "
            f"sizes, and would be of similar ones in the other order. {_MEND}"
        )


def _is_noise(data: OwnArray, is_used: OwnArray) -> bool:
    """Whether the bytes cover their range, and say nothing of their neighbours on either axis."""
    across, down = (
        np.abs(np.diff(each & 0x7F))[used[:, 1:] & used[:, :-1]]
        for each, used in ((data, is_used), (data.T, is_used.T))
    )
    is_scattered = all(len(gaps) < 16 or gaps.mean() > _SCATTERED for gaps in (across, down))
    data = data[is_used]
    # The highest and the lowest two of the seven bits. Chance may leave a small sample uneven.
    high, low = (
        np.bincount(data >> at & 3, minlength=4).min() > len(data) / 8 - 3 for at in (5, 0)
    )
    was_bfloat16 = np.mean(data & 7 == 0) > 0.9
    return is_scattered and bool(high and (low or was_bfloat16))


def _are_sizes(data: OwnArray) -> bool:
    """Whether the bytes could begin real numbers: they are close together, but not all one.

    In the right order, numbers that differ only by powers of two end in one and the same byte.
    """
    sizes = data & 0x7F
    is_varied = np.bincount(sizes).max() < 0.9 * len(sizes)
    return bool(is_varied and np.abs(np.diff(sizes)).mean() < _CLUSTERED and np.median(sizes) > 0)
