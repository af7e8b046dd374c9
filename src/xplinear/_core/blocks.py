"""Cut leading axes into blocks of bounded size."""

import itertools
from collections.abc import Iterator

from .typing import Shape


def blocks(shape: Shape, most: int) -> Iterator[tuple[slice, ...]]:
    """Slices, one for each axis of `shape`, that cover it in blocks of at most `most` entries."""
    steps: list[int] = []
    for length in reversed(shape):
        steps.insert(0, max(min(length, most), 1))
        most //= steps[0]
    return itertools.product(
        *(
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(shape, steps, strict=True)
        )
    )
