"""Which tensors of a model share their memory, and so must be frozen together or not at all."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import private
from ..weights.frozen import FrozenWeight
from .modules import ConvertedTable
from .targets import Target

NOT_ASKED = "embeddings is False"


class Slot(NamedTuple):
    """Where a module holds a parameter or a buffer."""

    key: str
    module: nn.Module
    held: dict[str, Any]
    attribute: str

    @property
    def tensor(self) -> Any:
        return self.held[self.attribute]


# The places of one weight, each with its module's target.
Tie = list[tuple[Target, Slot]]


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By every key, also where a module has several names."""
    return {
        (key := f"{name}.{attribute}".lstrip(".")): Slot(key, module, held, attribute)
        for name, module in model.named_modules(remove_duplicate=False)
        for held in (private.parameters(module), private.buffers(module))
        for attribute, tensor in held.items()
        if tensor is not None
    }


def weight_targets(slots: Iterable[Slot], targets: list[Target]) -> dict[str, Target]:
    """By the key of each weight of a kind that can be frozen."""
    by_module = {id(target.module): target for target in targets if target.kind}
    found = ((slot, by_module.get(id(slot.module))) for slot in slots)
    return {slot.key: each for slot, each in found if each and slot.attribute in each.weights}


def identity(tensor: torch.Tensor) -> Hashable:
    """The same for two tensors over the same elements."""
    if type(tensor) is FrozenWeight:
        return id(tensor.layers), tensor.is_in_out, tensor.dtype
    if not has_memory(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def has_memory(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided
    return is_plain and not tensor.is_nested and bool(tensor.data_ptr() and tensor.numel())


def overlapping(slots: Iterable[Slot]) -> list[list[Slot]]:
    """In groups whose memory overlaps, as that of a weight and its transpose does."""
    groups: dict[Hashable, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(identity(slot.tensor), []).append(slot)
    dense = [
        (group[0].tensor, name) for name, group in groups.items() if has_memory(group[0].tensor)
    ]
    first, reached = None, 0
    for T, name in sorted(dense, key=lambda pair: pair[0].data_ptr()):
        if T.data_ptr() < reached:
            groups[first] += groups.pop(name)
        else:
            first = name
        last = sum((length - 1) * step for length, step in zip(T.shape, T.stride(), strict=True))
        reached = max(reached, T.data_ptr() + (last + 1) * T.itemsize)
    return list(groups.values())


def find_ties(model: nn.Module, targets: list[Target], embeddings: bool) -> list[Tie]:
    """The weights to freeze. A target that shares one with a module that stays is left too."""
    for target in targets:
        if target.is_adapter and not target.why_left:
            target.why_left = "it is an adapter, which stays trainable"
    slots = slots_of(model).values()
    holders, groups = weight_targets(slots, targets), overlapping(slots)

    def form(slot: Slot) -> Any:
        target = holders.get(slot.key)
        return target and not target.why_left and (identity(slot.tensor), target.is_in_out)

    while left := [  # a stack of experts that is left keeps both of its weights dense
        (slot, next(other for other in group if form(other) != form(slot)))
        for group in groups
        if len(set(map(form, group))) > 1
        for slot in filter(form, group)
    ]:
        for slot, other in left:
            keeper = other.key.rpartition(".")[0] or "the model"
            holders[slot.key].why_left = f"its weight is tied to {keeper}, which stays dense"
    ties = [[(holders[slot.key], slot) for slot in group] for group in groups if form(group[0])]
    for tie in ties:
        reasons = [_why_dense(target, embeddings) for target, _ in tie]
        if all(reasons):
            for target, _ in tie:
                target.why_left = reasons[0]
    return [tie for tie in ties if not tie[0][0].why_left]


def _why_dense(target: Target, embeddings: bool) -> str:
    """Why a table is frozen only along with a layer that it is tied to, or nothing."""
    if target.kind is not ConvertedTable:
        return ""
    if not embeddings:
        return NOT_ASKED
    return "it holds attention biases, not tokens" * ("bias" in target.name.rpartition(".")[2])
