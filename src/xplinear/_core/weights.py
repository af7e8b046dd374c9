"""Frozen weights: the record that defines a format, and the arrays that a layer holds."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from .library import Library
from .routes import Backend
from .typing import Array

# 2-D arrays by name, such as "values" and "scales", each with a row for each output.
Parts: TypeAlias = dict[str, Array]

# Vectors of n by name, which relate the stored columns to the caller's. With "multipliers" and
# "centres", the caller's W is ``stored · multipliers + centres``. With "order", stored column k is
# the caller's column ``order[k]``. No layer has both, and most have neither.
PerInput: TypeAlias = dict[str, Array]
BALANCE, ORDER = ("multipliers", "centres"), ("order",)

# Weights that are converted at a time: a dozen temporaries then take a few MiB, and stay cached.
_BLOCK = 1 << 18


class Part(NamedTuple):
    dtype: str
    columns: int


class Format(NamedTuple):
    """How weights are stored. The functions work on any rows of a matrix, one row at a time."""

    name: str | None  # the `storage`
    kernel_name: str | None  # what the CPU and CUDA kernels call it; None for W's own dtype
    # (library, device, dtype of W, n) → the arrays that hold n inputs.
    parts: Callable[[Library, Any, str, int], dict[str, Part]]
    # (library, n, **parts) → W, which may be one of the parts.
    decode: Callable[..., Array]
    # (library, W) → its parts, which may share its memory. Refuses a W that they cannot hold.
    # None for a format that is only imported.
    encode: Callable[[Library, Array], Parts] | None = None
    parameters: tuple[int, ...] = ()  # what tells formats of one name apart
    # Where `freeze` evens out unlike columns: the least size of a row that the format's scales
    # serve well, and the largest weight that may be balanced.
    balanced_range: tuple[float, float] | None = None


class Arrangement(NamedTuple):
    """All that routes may know of frozen weights before they run."""

    backend: Backend
    device: Any
    format: Format
    shape: tuple[int, int]
    parts: tuple[tuple[str, Part], ...]
    decoded_dtype: str
    is_packed: bool = False  # for the CPU kernel
    quantize_inputs: bool = False  # whether a route may round X to 8 bits
    per_input: tuple[str, ...] = ()  # the names of the weights' `PerInput` vectors

    @property
    def kernel_name(self) -> str:
        """Weights that are kept as they are go by their dtype."""
        return self.format.kernel_name or self.decoded_dtype

    @property
    def is_balanced(self) -> bool:
        return "multipliers" in self.per_input

    @property
    def is_reordered(self) -> bool:
        return "order" in self.per_input

    @property
    def nbytes(self) -> int:
        """Of the parts."""
        itemsize = self.backend.library.itemsize
        return self.shape[0] * sum(part.columns * itemsize(part.dtype) for _, part in self.parts)


class Weights:
    """A frozen layer's weights as plain arrays, which nothing changes."""

    def __init__(
        self, arrangement: Arrangement, parts: Parts, per_input: PerInput | None = None
    ) -> None:
        self.arrangement, self.per_input = arrangement, per_input or {}
        self._parts = parts

    @property
    def nbytes(self) -> int:
        """Of the parts, as they are held."""
        return self.arrangement.nbytes

    def parts(self, rows: slice | None = None) -> Parts:
        """Those of `rows`, or of all. Not to be changed: they may be no copies."""
        if rows is None:
            return self._parts
        return {name: part[rows, :] for name, part in self._parts.items()}


def row_runs(shape: tuple[int, int], most: int) -> list[slice | None]:
    """Runs of rows with at most `most` weights, or of one row; one None where all rows fit."""
    m, n = shape
    step = 1 << max((most // max(n, 1)).bit_length() - 1, 0)  # a power of two fills panels
    if m <= step:
        return [None]
    return [slice(start, min(start + step, m)) for start in range(0, m, step)]


def row_blocks(
    library: Library, like: Array, shape: tuple[int, int], most: int | None = None, times: int = 1
) -> list[slice | None]:
    """Runs of rows whose conversion takes little memory; one None where all must go at once."""
    return row_runs(shape, (most or _BLOCK) * times) if library.can_fill(like) else [None]


def joined(library: Library, blocks: Iterable[Parts], m: int) -> Parts:
    """New arrays of m rows from consecutive `blocks`, of which only one exists at a time."""
    remaining = iter(blocks)
    first = next(remaining)
    if all(library.shape(part)[0] == m for part in first.values()):
        return {name: library.copy(part) for name, part in first.items()}
    whole = {
        name: library.zeros((m, part.shape[1]), library.dtype_name(part), library.device(part))
        for name, part in first.items()
    }
    start = 0
    for block in itertools.chain([first], remaining):
        for name, part in block.items():
            whole[name] = library.fill_rows(whole[name], start, part)
        start += part.shape[0]
    return whole


def cannot_hold(storage: str, problem: str, wider_storage: str) -> ValueError:
    return ValueError(
        f'storage="{storage}" cannot hold W, which has {problem}. Freeze with '
        f"storage={wider_storage}."
    )
