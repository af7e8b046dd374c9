"""Giving a model the weights of a state dict: all checks and layers first, then the change."""

import difflib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..convert import conversion, freezing
from ..convert.report import Report
from ..convert.targets import Target, find_targets
from ..convert.ties import Slot, Tie, has_memory, slots_of, weight_targets
from ..weights.frozen import FrozenWeight, replace, trains
from .saved import Saved, misfit


def load_state_dict(model: nn.Module, tensors: Mapping[str, Any]) -> Report:
    targets = find_targets(model, (), allows_meta=True)
    saved, held, slots = Saved(tensors), model.state_dict(keep_vars=True), slots_of(model)
    _check_buffers(slots, held)
    holders = weight_targets(slots.values(), targets)
    frozen: list[tuple[Tie, FrozenWeight]] = []
    dense: list[tuple[list[str], torch.Tensor]] = []
    for source, keys in _keys_by_source(saved, held).items():
        if saved.is_frozen(source):
            tie = [(_holder(key, holders), slots[key]) for key in keys]
            like, is_in_out = held[keys[0]], tie[0][0].is_in_out
            for target, slot in tie:
                if (slot.tensor.shape, target.is_in_out) != (like.shape, is_in_out):
                    raise misfit(slot.key, like.shape, slot.tensor.shape)
            frozen.append((tie, saved.weight(source, like, is_in_out)))
        elif keys[0].rpartition(".")[2] == "_extra_state":  # which may have any shape
            dense.append((keys, saved.tensors[source]))
        else:
            dense.append((keys, _checked(saved, source, [held[key] for key in keys])))

    before, uses = conversion.nbytes(model), Counter(map(id, held.values()))
    unslotted = {key: values for keys, values in dense for key in keys if key not in slots}
    if unslotted:  # a module's extra state, or what its hooks rename
        model.load_state_dict(unslotted, strict=False)
    for keys, values in dense:
        if places := [slots[key] for key in keys if key in slots]:
            _put(values, _own_tensor(places, uses), places)
    for tie, weight in frozen:
        freezing.install(tie, weight, _own_tensor([slot for _, slot in tie], uses))
    return conversion.follow(model, targets, saved.converted, before)


def _holder(key: str, holders: dict[str, Target]) -> Target:
    problem = holders[key].why_left if key in holders else "it is no weight of a linear layer"
    if problem:
        raise ValueError(f"{key!r} cannot be frozen in this model: {problem}. Give a dense tensor.")
    return holders[key]


def _check_buffers(slots: dict[str, Slot], held: dict[str, Any]) -> None:
    empty = [key for key, slot in slots.items() if key not in held and slot.tensor.is_meta]
    if empty:
        raise ValueError(
            f"No state dict holds {', '.join(map(repr, empty[:5]))}, which would stay on meta. "
            "Build its module on the CPU, or the model under accelerate.init_empty_weights(), "
            "which makes real buffers."
        )


def _keys_by_source(saved: Saved, held: dict[str, Any]) -> dict[str, list[str]]:
    """The model's keys, by the key that has their values."""
    given = saved.keys()
    for key in given:
        if key not in held:
            near = difflib.get_close_matches(key, list(held), n=1)
            mend = f"Did you mean {near[0]!r}?" if near else "Leave it out."
            raise ValueError(f"The model has no {key!r}. {mend}")
    # Keys that the model ties need their values once, and stay tied unless they get others.
    firsts: dict[int, str] = {}
    for key in given:
        firsts.setdefault(id(held[key]), saved.source(key))
    groups: dict[str, list[str]] = {}
    by_object: dict[int, str] = {}
    for key, old in held.items():
        if id(old) not in firsts:
            raise ValueError(f"The state dict lacks {key!r}, which the model has.")
        first, source = firsts[id(old)], saved.source(key)
        if source not in saved.tensors or _are_same(saved, source, first):
            source = first
        if not isinstance(saved.tensors[source], torch.Tensor):  # one layer under two keys
            source = by_object.setdefault(id(saved.tensors[source]), source)
        groups.setdefault(source, []).append(key)
    return groups


def _are_same(saved: Saved, key: str, other: str) -> bool:
    one, two = saved.tensors[key], saved.tensors[other]
    if one is two or saved.is_frozen(key) or saved.is_frozen(other):
        return one is two
    return not (one.is_meta or two.is_meta) and bool(torch.equal(one, two))


def _checked(saved: Saved, key: str, olds: list[Any]) -> torch.Tensor:
    """Dense values in the dtype that they will have: a compact state dict's own, or the model's."""
    values = saved.tensors[key]
    if values.is_meta or values.layout != torch.strided:
        raise ValueError(f"{key!r} has no dense values: it is sparse, or on meta.")
    for old in olds:
        if not isinstance(old, torch.Tensor) or nn.parameter.is_lazy(old):
            raise ValueError(f"The model's {key!r} is lazy or no tensor. Call the model first.")
        if values.shape != old.shape:
            raise misfit(key, values.shape, old.shape)
        if values.dtype != old.dtype and not (
            values.is_floating_point() and old.is_floating_point()
        ):
            raise ValueError(f"{key!r} has dtype {values.dtype}, but the model has {old.dtype}.")
    return values.detach().to(olds[0].dtype if saved.converted is None else values.dtype)


def _own_tensor(slots: list[Slot], uses: Counter[int]) -> torch.Tensor:
    """That of the first slot, or an empty one if it is tied to a key that gets other values."""
    old = slots[0].tensor
    if sum(slot.tensor is old for slot in slots) == uses[id(old)]:
        return old
    empty = torch.empty(0, dtype=old.dtype, device=old.device)
    return nn.Parameter(empty, trains(old)) if isinstance(old, nn.Parameter) else empty


def _put(values: torch.Tensor, own: torch.Tensor, slots: list[Slot]) -> None:
    """In place where it can be, so that optimizers and views go on working."""
    is_writable = has_memory(own) and not own.is_inference()
    if is_writable and (own.dtype, own.shape) == (values.dtype, values.shape):
        own.detach().copy_(values)
    else:
        with torch.inference_mode(False):
            new = values.to("cpu" if own.is_meta else own.device, copy=True)
        if isinstance(own, nn.Parameter):
            replace(own, new)
        else:
            own = new
    for slot in slots:
        slot.held[slot.attribute] = own
