"""Blocks of GGUF's Q4_0, the last of a row padded, with scales that are searched for.

Here a block is a column: reductions across rows run many times faster than along short ones.
"""

from ..._core.library import Library
from ..._core.typing import Array, Namespace
from ..._core.weights import Parts, cannot_hold
from .bits import LARGEST_HALF, nearest_half
from .gguf import BLOCKS, QUANTIZED
from .int8 import grouped

_SIZE, _BYTES = BLOCKS["q4_0"].weights, BLOCKS["q4_0"].nbytes
_LEAST = 2.0**-19  # the scale of such weights has four bits left
_LARGEST = 8 * LARGEST_HALF
# GGUF puts a block's peak at level -8. These are tried too.
_OTHER_PEAK_LEVELS = (-7.2, -8.8)
# A trial must win by more than the rounding of the sums that compare it.
_MARGIN = 1 + 2**-18


def _encode(library: Library, W: Array) -> Parts:
    xp, groups = library.xp, grouped(library, W)
    m, each, _ = library.shape(groups)
    if m * each == 0:
        return {"values": library.zeros((m, each * _BYTES), "uint8", library.device(W))}
    blocks = library.copy(library.transposed(library.reshape(groups, (m * each, _SIZE))))
    sizes = xp.abs(blocks)
    if not bool(xp.all(sizes <= _LARGEST)):
        problem = f"NaN, or values beyond ±{_LARGEST:.0f}, which overflow its float16 scales"
        raise cannot_hold("int4", problem, '"bfloat16" or None')
    peaks = _first_peaks(library, blocks, xp.max(sizes, axis=0))
    scales, bits = nearest_half(library, _best_scales(library, blocks, peaks))
    stored = library.astype(_levels(xp, blocks, scales) + 8, "uint8")
    pairs = stored[: _SIZE // 2, :] | (stored[_SIZE // 2 :, :] << 4)
    data = xp.concat([library.astype(xp.stack([bits & 255, bits >> 8]), "uint8"), pairs], axis=0)
    return {"values": library.reshape(library.transposed(data), (m, each * _BYTES))}


def _first_peaks(library: Library, blocks: Array, sizes: Array) -> Array:
    """`sizes`, each with the sign of its block's first weight that reaches it, as in GGUF."""
    xp = library.xp
    ranks = library.astype(_SIZE - library.arange(_SIZE, library.device(blocks)), "uint8")[:, None]
    above, below = (
        xp.max(library.astype(blocks == peaks[None, :], "uint8") * ranks, axis=0)
        for peaks in (sizes, -sizes)
    )
    return xp.where(above > below, sizes, -sizes)


def _best_scales(library: Library, blocks: Array, peaks: Array) -> Array:
    """GGUF's own, unless the least-squares scale for the levels of some trial does better."""
    xp = library.xp
    best, best_gain = nearest_half(library, peaks / -8)[0], None
    for trial in (best, *(peaks / level for level in _OTHER_PEAK_LEVELS)):
        levels = _levels(xp, blocks, trial)
        match, energy = xp.sum(blocks * levels, axis=0), xp.sum(levels * levels, axis=0)
        fitted, _ = nearest_half(library, match / _nonzero(xp, energy))
        # The squared error is the weights' sum of squares, less this gain.
        gain = fitted * (2 * match - fitted * energy)
        if best_gain is None:
            best_gain = trial * (2 * match - trial * energy)
        wins = gain > best_gain * _MARGIN
        best, best_gain = xp.where(wins, fitted, best), xp.where(wins, gain, best_gain)
    return best


def _levels(xp: Namespace, blocks: Array, scales: Array) -> Array:
    divisors = _nonzero(xp, scales)[None, :]
    levels = xp.maximum(xp.round(blocks / divisors), xp.full_like(divisors, -8))
    return xp.minimum(levels, xp.full_like(divisors, 7))


def _nonzero(xp: Namespace, divisors: Array) -> Array:
    return xp.where(divisors == 0, xp.ones_like(divisors), divisors)


INT4 = QUANTIZED["q4_0"]._replace(name="int4", encode=_encode, balanced_range=(_LEAST, _LARGEST))
