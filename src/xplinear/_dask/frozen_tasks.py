"""What a Dask worker runs on blocks of frozen weights."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.calls import EncodeCall, RowsCall
from .._core.indexed import check_index
from .._core.typing import OwnArray as Array
from .._core.weights import Arrangement, Format, Parts, Weights, joined, row_blocks
from .._dispatch import route
from .._plan.frozen.plan import arrangement_of, loaded_weights, thawed
from .._plan.inputs.operands import gather


class Storage(NamedTuple):
    """All of an `Arrangement` that is the same in every block and every process."""

    format: Format
    n: int
    dtype: str
    quantize_inputs: bool
    per_input: tuple[str, ...]

    @classmethod
    def of(cls, held: Arrangement) -> "Storage":
        return cls(
            held.format, held.shape[1], held.decoded_dtype, held.quantize_inputs, held.per_input
        )

    def arrangement(self, block: Array) -> Arrangement:
        """For as many rows as `block` has, in its library."""
        backend, device, _ = gather({"W": block})
        like = backend.library.zeros((1, 1), self.dtype, device)
        return arrangement_of(like, self.format, (block.shape[0], self.n), self.quantize_inputs)


class FrozenBlock:
    """Frozen weights as a block of W. Each process arranges them for its own CPU."""

    def __init__(self, weights: Weights, token: str) -> None:
        self.weights, self.token = weights, token

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = [*self.weights.parts().values(), *self.weights.per_input.values()]
        return partial(arranged, token=self.token), (Storage.of(self.weights.arrangement), *arrays)

    def __sizeof__(self) -> int:  # what the scheduler weighs a transfer by
        return self.weights.arrangement.nbytes

    def __dask_tokenize__(self) -> str:
        return self.token


def arranged(storage: Storage, *arrays: Array, token: str | None = None) -> FrozenBlock:
    """From the parts, and then the vectors."""
    held = storage.arrangement(arrays[0])
    named = dict(zip([*dict(held.parts), *storage.per_input], arrays, strict=True))
    per_input = {name: named.pop(name) for name in storage.per_input}
    return FrozenBlock(loaded_weights(held, named, per_input), token or uuid.uuid4().hex)


def encoded(storage: Storage, convert: Callable[..., Parts] | None, *sources: Array) -> Parts:
    library, held = gather({"W": sources[0]}).backend.library, storage.arrangement(sources[0])
    arrays = [library.adopt("W", source) for source in sources]
    encode = route(held.backend, EncodeCall(held, arrays[0], convert)).run
    blocks = (
        encode(*(library.rows(array, run) for array in arrays))
        for run in row_blocks(library, arrays[0], held.shape)
    )
    return joined(held.backend.library, blocks, held.shape[0])


def discarded(parts: Parts) -> Array:
    return np.zeros((parts["values"].shape[0], 1), bool)


def decoded(storage: Storage, *parts: Array) -> Array:
    weights = arranged(storage._replace(per_input=()), *parts).weights
    held = weights.arrangement
    return thawed(weights, held.backend.library.zeros((1, 1), storage.dtype, held.device))


def rows(m: int, dtype: str, block: FrozenBlock, start: Array, indices: Array) -> Array:
    """Those rows, out of `m`, that `block` has from `start` on, and zeros for the others."""
    held = block.weights.arrangement
    library, (count, n) = held.backend.library, held.shape
    with library.computing(held.device):
        check_index(library, indices, m, "indices")
        indices = indices - int(start[0])
        is_here = (indices >= 0) & (indices < count)
        found = library.zeros((len(indices), n), dtype, held.device)
        found[is_here] = route(held.backend, RowsCall(held, dtype)).run(
            block.weights, indices[is_here]
        )
    return found
