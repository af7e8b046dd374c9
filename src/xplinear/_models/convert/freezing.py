"""Replacing dense weights by frozen ones: all checks first, then one weight at a time."""

import re
from typing import Any

import torch
from torch import nn

from ... import Linear
from ..._plan.inputs.options import checked_flag
from .. import heap
from ..weights.frozen import FrozenWeight, replace
from . import modules
from .ties import Tie, has_memory, identity, overlapping, slots_of

# Every storage holds magnitudes up to this.
_SURELY_STORABLE = 1e4
# Dense weights are kept until they take this much, so that a small model changes all at once,
# whatever interrupts it.
_MOST_PENDING_BYTES = 4 << 20


def check_options(storage: Any, quantize_inputs: Any, embeddings: Any) -> None:
    checked_flag("embeddings", embeddings)
    one = torch.ones((1, 1), dtype=torch.float32, device="cpu")
    Linear(one).freeze(storage, quantize_inputs=quantize_inputs)


def is_quantized(storage: Any) -> bool:
    """Whether it takes `quantize_inputs`."""
    return storage not in (None, "float16", "bfloat16")


def freeze_all(model: nn.Module, ties: list[Tie], options: tuple[Any, bool]) -> None:
    waiting = [tie for tie in ties if getattr(_weight(tie), "options", None) != options]
    for tie in waiting:
        check_values(tie, options)
    is_mapped = any(_is_borrowed(_weight(tie)) for tie in waiting)
    # If memory runs out, it does so at the largest, when nothing has changed.
    waiting.sort(key=lambda tie: -_weight(tie).nbytes)
    pending, pending_bytes = [], 0
    for tie in waiting:
        pending.append((tie, frozen(tie, options)))
        pending_bytes += _weight(tie).nbytes
        if tie is waiting[-1] or pending_bytes > _MOST_PENDING_BYTES:
            while pending:
                install(*pending.pop())
            pending_bytes = 0
            heap.return_free_memory()
    if is_mapped:
        release_files(model)


def frozen(tie: Tie, options: tuple[Any, bool]) -> FrozenWeight:
    target, slot = tie[0]
    try:
        weight = FrozenWeight.of(slot.tensor, target.is_in_out, options)
    except ValueError as error:
        raise ValueError(f"{slot.key}: {error} Or name its module in `skip`.") from None
    weight.key = slot.key
    return weight


def install(tie: Tie, weight: FrozenWeight, parameter: Any = None) -> None:
    """`parameter` becomes the weight. It is the tie's first, unless another is given."""
    parameter = _weight(tie) if parameter is None else parameter
    for target, slot in tie:
        modules.convert(target.module, target.kind)
        slot.held[slot.attribute] = parameter
    weight.key = tie[0][1].key
    replace(parameter, weight)


def release_files(model: nn.Module) -> None:
    """One bias that is still mapped from a checkpoint keeps the pages of all its dense weights."""
    for group in overlapping(slots_of(model).values()):
        tensors = [slot.tensor for slot in group]
        if _is_borrowed(tensors[0]) and len(set(map(identity, tensors))) == 1:
            with torch.inference_mode(tensors[0].is_inference()):
                copy = tensors[0].detach().clone()
                for tensor in tensors:
                    tensor.data = copy


def _weight(tie: Tie) -> torch.Tensor:
    return tie[0][1].tensor


def _is_borrowed(T: torch.Tensor) -> bool:
    return has_memory(T) and not (T.untyped_storage().resizable() or T.is_shared())


def check_values(tie: Tie, options: tuple[Any, bool]) -> None:
    """Raise what freezing would. Only a weight with extreme values needs a trial."""
    weight = _weight(tie)
    if type(weight) is FrozenWeight:
        held = weight.options[0]
        if held is not None and _bits(options[0], weight) > _bits(held, weight):
            raise ValueError(
                f"{tie[0][1].key} is already rounded to {held}, so storage={options[0]!r} would "
                "only look more accurate. Load the original weights again, or call "
                "xplinear.torch.thaw(model) first to keep the rounded ones."
            )
        weight = weight.dense()
    if options[0] is not None:
        least, most = torch.aminmax(weight.detach())
        if not -_SURELY_STORABLE <= float(least) <= float(most) <= _SURELY_STORABLE:
            frozen(tie, options)


def _bits(storage: str | None, weight: torch.Tensor) -> int:
    """The first number in a storage's name is its bits for each weight."""
    return int(re.findall(r"\d+", storage or str(weight.dtype))[0])
