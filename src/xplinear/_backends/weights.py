"""How frozen weights are compressed, and their plain arrangement."""

import math
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from .. import _dtypes
from .._typing import Array

if TYPE_CHECKING:
    from .portable import Backend

# Inputs that share an int8 scale: an outlier blurs only 31 neighbours, for 1/8 more bytes.
# Pickles and the kernel depend on this number.
GROUP = 32

# (stored fraction bits, least normal exponent, largest finite value)
_HALF_FORMATS = {"float16": (10, -14, 65504.0), "bfloat16": (7, -126, 3.3895313892515355e38)}


class Compressed(NamedTuple):
    values: Array  # (m, n)
    scales: Array  # float32 (m, ceil(n / GROUP)) for "int8", else None
    storage: str | None


class Weights:
    """A frozen layer's own copy of its weights, as plain C-contiguous arrays."""

    def __init__(self, backend: "Backend", compressed: Compressed) -> None:
        self.backend = backend
        self.storage = compressed.storage
        self.shape = backend.shape(compressed.values)
        self.values = self._own(compressed.values)
        self.scales = None if compressed.scales is None else self._own(compressed.scales)
        kept = backend.dtype_name(self.values)
        self.expanded_dtype = kept if self.storage is None or kept in _dtypes.REALS else "float32"

    def _own(self, matrix: Array) -> Array:
        return self.backend.copy(matrix)

    @property
    def nbytes(self) -> int:
        return sum(self.backend.nbytes(a) for a in (self.values, self.scales) if a is not None)

    def compressed(self) -> Compressed:
        return Compressed(self.values, self.scales, self.storage)

    def expanded(self) -> Array:
        """The (m, n) values that the layer computes with. Not to be changed: it may be no copy."""
        backend = self.backend
        values, scales, storage = self.compressed()
        if storage != "int8":
            return values if storage is None else backend.from_half(values)
        return _ungrouped(backend, _grouped(backend, values) * scales[:, :, None], self.shape[1])


def compress(backend: "Backend", W: Array, storage: str | None) -> Compressed:
    """`W` in `storage`, or a refusal. The result may share memory with `W`."""
    if storage is None:
        return Compressed(W, None, None)
    xp = backend.xp
    with np.errstate(all="ignore"), backend.on_device(backend.device(W)):
        if storage == "int8":
            return _quantize(backend, W)
        W = backend.astype(W, _dtypes.accumulator(backend.dtype_name(W)))
        values = backend.to_half(W, storage)
        kept = backend.astype(backend.from_half(values), "float32")
        if bool(xp.any(xp.isinf(kept) & xp.isfinite(W))):
            _refuse(storage, f"values beyond ±{_HALF_FORMATS[storage][2]:.5g}, which overflow")
    return Compressed(values, None, storage)


def round_to_half(backend: "Backend", W: Array, storage: str) -> Array:
    """`W` rounded to a half format but held in float32, for a library without that dtype."""
    xp = backend.xp
    bits, least_exponent, largest = _HALF_FORMATS[storage]
    exponent = xp.floor(xp.log2(xp.clip(xp.abs(W), 2.0**least_exponent, largest)))
    step = 2.0 ** (exponent - bits)
    rounded = xp.round(W / step) * step
    return backend.astype(xp.where(xp.abs(rounded) > largest, W * math.inf, rounded), "float32")


def _quantize(backend: "Backend", W: Array) -> Compressed:
    xp = backend.xp
    groups = _grouped(backend, W)
    peak = xp.sum if 0 in backend.shape(groups) else xp.max  # Dask's max fails on an empty array
    scales = _shortened(peak(xp.abs(groups), axis=-1) / 127)
    if not (bool(xp.all(xp.isfinite(groups))) and bool(xp.all(xp.isfinite(scales * 127)))):
        _refuse("int8", "NaN, infinite values, or values that overflow float32")
    divisors = xp.where(scales == 0, xp.ones_like(scales), scales)
    levels = xp.clip(xp.round(groups / divisors[:, :, None]), -127.0, 127.0)
    values = _ungrouped(backend, backend.astype(levels, "int8"), W.shape[1])
    return Compressed(values, scales, "int8")


def _shortened(scales: Array) -> Array:
    """Rounded to 17 bits (Veltkamp's split), so that a scale times a level is exact in float32.

    The weights are then the same numbers whichever precision a route multiplies them out in.
    """
    half = scales / 2  # the product below must not overflow
    spread = half * (2**7 + 1)
    return (spread - (spread - half)) * 2


def _grouped(backend: "Backend", matrix: Array) -> Array:
    """(m, n) as float32 (m, groups, GROUP), padded with zeros."""
    m, n = backend.shape(matrix)
    matrix = backend.astype(matrix, "float32")
    if n % GROUP:
        padding = backend.zeros((m, -n % GROUP), "float32", backend.device(matrix))
        matrix = backend.xp.concat([matrix, padding], axis=1)
    return backend.reshape(matrix, (m, -(-n // GROUP), GROUP))


def _ungrouped(backend: "Backend", groups: Array, n: int) -> Array:
    m, count, _ = backend.shape(groups)
    return backend.reshape(groups, (m, count * GROUP))[:, :n]


def _refuse(storage: str, problem: str) -> NoReturn:
    wider = '"bfloat16" or None' if storage == "float16" else "None"
    raise ValueError(
        f'storage="{storage}" cannot hold W, which has {problem}. Freeze with storage={wider}.'
    )
