"""Signs, in a GGUF tensor's scales, that it is damaged or has the other byte order."""

import numpy as np

from .._core.library import Library
from .._core.typing import Array
from .._core.warning import warn
from .._standard.formats.gguf import BLOCKS

_MEND = (
    "Check kind, and that the file is intact. Convert a big-endian one to little-endian with "
    "gguf-convert-endian."
)
_HALF_EXPONENT = 0x7C  # in the upper byte; all set for NaN and the infinities
_LARGEST_MXFP4_EXPONENT = 252  # a larger one overflows float32 with the largest level
_SAMPLE, _LEAST_SAMPLE = 512, 32
# Standard deviations of seven bits: random ones have 37, and those that begin real scales about 4.
_SCATTERED, _CLUSTERED = 24, 12


def check_finite(library: Library, kind: str, rows: Array) -> None:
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
            f"data has {kind.upper()} blocks whose scales are NaN or give infinite weights. {_MEND}"
        )


def warn_if_swapped(library: Library, kind: str, data: Array) -> None:
    """Swapped scales may all be finite: those of a bfloat16 model's Q4_0 end in three zero bits.

    But a tensor's scales have similar exponents, and their last bits are random.
    """
    if kind in ("f16", "bf16") and library.dtype_name(data) == "uint8":
        start, step = 0, 2
    elif kind in BLOCKS and BLOCKS[kind].halves:
        start, step = BLOCKS[kind].halves[0], BLOCKS[kind].nbytes
    else:
        return
    m, nbytes = library.shape(data)
    count = nbytes // step
    if m * count < _LEAST_SAMPLE:
        return
    rows = data[: min(-(-_SAMPLE // count), m), : min(count, _SAMPLE) * step]
    if not library.can_read(rows):
        return
    lower, upper = (
        np.array(library.integers(library.xp.reshape(rows[:, at::step], (-1,)))) & 0x7F
        for at in (start, start + 1)
    )
    is_used = (lower | upper) > 0
    lower, upper = lower[is_used], upper[is_used]
    # Numbers of few bits, such as powers of two, have a lower byte of zero in the right order.
    if (
        np.count_nonzero(lower) >= _LEAST_SAMPLE
        and upper.std() > _SCATTERED > _CLUSTERED > lower.std()
    ):
        warn(
            f"The 16-bit numbers in this {kind.upper()} data seem to have their bytes swapped: "
            f"they are of all sizes, and would be of similar ones in the other order. {_MEND}"
        )
