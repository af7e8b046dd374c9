"""The numbers in what a user's call returns, and how far two such results are apart."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

# Values that are widened to float64 at a time: a language model's logits are large.
_BLOCK = 1 << 20


class Distance(NamedTuple):
    error: float
    least_cosine: float
    same_top: float


def tensors_in(result: Any) -> list[torch.Tensor]:
    """Copies. Beside floats, integers are the inputs or masks that some models hand back."""
    found = [tensor for tensor in _leaves(result) if tensor.numel()]
    if not found:
        raise TypeError(
            f"run returned a {type(result).__name__} with no numbers in it. Return the model's "
            "output: a tensor, an array, or a container of them."
        )
    return [tensor for tensor in found if tensor.is_floating_point()] or found


def _leaves(value: Any) -> Iterator[torch.Tensor]:
    is_sequence = isinstance(value, (list, tuple))
    if isinstance(value, torch.Tensor):
        yield value.detach().to_dense().to("cpu", copy=True)
    elif isinstance(value, Mapping):
        yield from _leaves(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif is_sequence and not all(isinstance(each, (int, float, np.number)) for each in value):
        for each in value:
            yield from _leaves(each)
    elif is_sequence or isinstance(value, (int, float)) or hasattr(value, "__array__"):
        array = np.array(value, order="C")
        if array.dtype.kind in "biuf":
            yield torch.from_numpy(array)


def distance(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> Distance:
    if [each.shape for each in found] != [each.shape for each in wanted]:
        raise ValueError(
            "The outputs of run changed their shapes, as generated text may. Return something of a "
            "fixed shape, such as the logits of one call."
        )
    difference = size = same = count = 0.0
    least = 1.0
    for A, B in _blocks(found, wanted):
        same, count = same + float((A.argmax(1) == B.argmax(1)).sum()), count + len(A)
        is_masked = (A == B) & A.isinf()
        A, B = A.masked_fill(is_masked, 0), B.masked_fill(is_masked, 0)  # noqa: PLW2901
        difference, size = (
            difference + float((A - B).square().sum()),
            size + float(B.square().sum()),
        )
        cosines = ((A * B).sum(1) / (A.norm(dim=1) * B.norm(dim=1))).nan_to_num(0)
        least = min(least, float(cosines.masked_fill((A == B).all(1), 1).min()))
    error = math.sqrt(difference / size) if size else difference and math.inf
    return Distance(math.inf if math.isnan(error) else error, least, same / count)


def _blocks(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> Iterator[Any]:
    """Pairs of matrices, whose rows run along the last axis."""
    for pair in zip(found, wanted, strict=True):
        width = pair[0].shape[-1] if pair[0].ndim else 1
        blocks = (each.reshape(-1, width).split(max(_BLOCK // width, 1)) for each in pair)
        for A, B in zip(*blocks, strict=True):
            yield A.double(), B.double()
