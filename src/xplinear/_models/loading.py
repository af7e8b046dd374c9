"""Giving a model the weights of a state dict: all checks and layers first, then the change."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from . import conversion, freezing
from .freezing import Tie
from .report import Report
from .saved import Saved, misfit
from .survey import Site, survey
from .weight import FrozenWeight

# The dict of a module's parameters or of its buffers, and a name in it.
Slot = tuple[dict[str, Any], str]


def load_state_dict(model: nn.Module, tensors: Mapping[str, Any]) -> Report:
    sites = survey(model, (), allows_meta=True)
    saved, held, slots = Saved(tensors), model.state_dict(keep_vars=True), slots_of(model)
    _check_buffers(slots, held)
    holders = weight_holders(model, sites)
    frozen: list[tuple[Tie, FrozenWeight]] = []
    dense: list[tuple[list[str], torch.Tensor]] = []
    for source, keys in _keys_by_source(saved, held).items():
        if saved.is_frozen(source):
            tie = [_holder(key, holders) for key in keys]
            for key, (site, _) in zip(keys, tie, strict=True):
                if (held[key].shape, site.is_in_out) != (held[keys[0]].shape, tie[0][0].is_in_out):
                    raise misfit(key, held[keys[0]].shape, held[key].shape)
            frozen.append((tie, saved.weight(source, held[keys[0]], tie[0][0].is_in_out)))
        elif keys[0].rpartition(".")[2] == "_extra_state":  # which may have any shape
            dense.append((keys, saved.tensors[source]))
        else:
            dense.append((keys, _checked(saved, source, [held[key] for key in keys])))

    before, warned = conversion.nbytes(model), set[str]()
    unslotted = {key: values for keys, values in dense for key in keys if key not in slots}
    if unslotted:  # a module's extra state, or what its hooks rename
        model.load_state_dict(unslotted, strict=False)
    for keys, values in dense:
        _put(values, [slots[key] for key in keys if key in slots], held)
    for tie, weight in frozen:
        freezing.install(tie, weight, warned)
    return conversion.follow(model, sites, saved.converted, before)


def weight_holders(model: nn.Module, sites: list[Site]) -> dict[str, tuple[Site, str]]:
    """By every key of each weight that could be frozen."""
    by_module = {id(site.module): site for site in sites if site.kind}
    return {
        f"{name}.{attribute}".lstrip("."): (site, attribute)
        for name, module in model.named_modules(remove_duplicate=False)
        if (site := by_module.get(id(module)))
        for attribute in site.weights
    }


def _holder(key: str, holders: dict[str, tuple[Site, str]]) -> tuple[Site, str]:
    problem = holders[key][0].obstacle if key in holders else "it is no weight of a linear layer"
    if problem:
        raise ValueError(f"{key!r} cannot be frozen in this model: {problem}. Give a dense tensor.")
    return holders[key]


def slots_of(model: nn.Module) -> dict[str, Slot]:
    return {
        f"{name}.{attribute}".lstrip("."): (group, attribute)
        for name, module in model.named_modules(remove_duplicate=False)
        for group in (module._parameters, module._buffers)
        for attribute, tensor in group.items()
        if tensor is not None
    }


def _check_buffers(slots: dict[str, Slot], held: dict[str, Any]) -> None:
    empty = [key for key, (group, name) in slots.items() if key not in held and group[name].is_meta]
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
    for key, target in held.items():
        if id(target) not in firsts:
            raise ValueError(f"The state dict lacks {key!r}, which the model has.")
        first, source = firsts[id(target)], saved.source(key)
        if source not in saved.tensors or _are_same(saved, source, first):
            source = first
        elif not isinstance(saved.tensors[source], torch.Tensor):  # one layer under two keys
            source = next(each for each in given if _are_same(saved, source, saved.source(each)))
        groups.setdefault(source, []).append(key)
    return groups


def _are_same(saved: Saved, key: str, other: str) -> bool:
    one, two = saved.tensors[key], saved.tensors[other]
    if one is two or saved.is_frozen(key) or saved.is_frozen(other):
        return one is two
    return not (one.is_meta or two.is_meta) and bool(torch.equal(one, two))


def _checked(saved: Saved, key: str, targets: list[Any]) -> torch.Tensor:
    """Dense values in the dtype that they will have: a compact state dict's own, or the model's."""
    values = saved.tensors[key]
    if values.is_meta or values.layout != torch.strided:
        raise ValueError(f"{key!r} has no dense values: it is sparse, or on meta.")
    for target in targets:
        if not isinstance(target, torch.Tensor) or nn.parameter.is_lazy(target):
            raise ValueError(f"The model's {key!r} is lazy or no tensor. Call the model first.")
        if values.shape != target.shape:
            raise misfit(key, values.shape, target.shape)
        if values.dtype != target.dtype and not (
            values.is_floating_point() and target.is_floating_point()
        ):
            raise ValueError(f"{key!r} has dtype {values.dtype}, but the model has {target.dtype}.")
    return values.detach().to(targets[0].dtype if saved.converted is None else values.dtype)


def _put(values: torch.Tensor, slots: list[Slot], held: dict[str, Any]) -> None:
    """In place where it can be, so that optimizers and views go on working."""
    if not slots:
        return
    old = slots[0][0][slots[0][1]]
    is_plain = type(old) in (torch.Tensor, nn.Parameter) and not (old.is_meta or old.is_inference())
    is_theirs_alone = sum(each is old for each in held.values()) == len(slots)
    if is_plain and is_theirs_alone and old.dtype == values.dtype:
        new = old
        old.detach().copy_(values)
    else:
        with torch.inference_mode(False):
            new = values.to("cpu" if old.is_meta else old.device, copy=True)
            if type(old) is FrozenWeight:
                new = old.thawed(new)
            elif isinstance(old, nn.Parameter):
                new = nn.Parameter(new, old.requires_grad)
    for group, name in slots:
        group[name] = new
