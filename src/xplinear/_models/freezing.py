"""Replacing dense weights by frozen ones: all checks first, then one weight at a time."""

import ctypes
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import Linear
from . import modules, tables
from .modules import ConvertedTable
from .survey import Site
from .weight import FrozenWeight

# Every storage holds magnitudes up to this.
_SURELY_STORABLE = 1e4
# Dense weights are kept until their frozen copies take this much, so that a small model changes
# all at once, whatever interrupts it.
_MOST_PENDING_BYTES = 4 << 20

# The modules that hold one weight, each with its name for it.
Tie = list[tuple[Site, str]]


def check_options(storage: Any, quantize_inputs: Any, embeddings: Any) -> None:
    if not isinstance(embeddings, (bool, np.bool_)):
        raise TypeError(f"embeddings is {embeddings!r}, but must be True or False.")
    one = torch.ones((1, 1), dtype=torch.float32, device="cpu")
    Linear(one).freeze(storage, quantize_inputs=quantize_inputs)


def ties(model: nn.Module, sites: list[Site], embeddings: bool) -> list[Tie]:
    """The weights to freeze. A site that shares one with a module that stays gets an obstacle."""
    for site in sites:
        if site.is_adapter and not site.obstacle:
            site.obstacle = "it is an adapter, which stays trainable"
    # A table with a reason here is frozen only with a weight that it is tied to.
    reasons = {
        id(site): tables.why_dense(model, site) if embeddings else "embeddings is False"
        for site in sites
        if site.kind is ConvertedTable
    }
    by_module = {id(site.module): site for site in sites if site.kind}
    holders: dict[Hashable, list[tuple[str, nn.Module, str]]] = {}
    for name, module in model.named_modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                holders.setdefault(identity(tensor), []).append((name, module, attribute))

    def tie_of(site: Site, attribute: str) -> Tie | str:
        """Or the name of a module that keeps the weight dense."""
        tie = []
        for name, module, held_as in holders[identity(site.module._parameters[attribute])]:
            other = by_module.get(id(module))
            joins = other and not other.obstacle and other.is_in_out == site.is_in_out
            if other is None or not joins or held_as not in other.weights:
                return name or "the model"
            tie.append((other, held_as))
        return tie

    while True:  # a stack of experts that is left keeps both of its weights dense
        layers = [s for s in by_module.values() if not s.obstacle and not reasons.get(id(s))]
        found = [(site, tie_of(site, name)) for site in layers for name in site.weights]
        left = [(site, tie) for site, tie in found if isinstance(tie, str)]
        if not left:
            whole = [tie for _, tie in found if not isinstance(tie, str)]
            tied = {id(site) for tie in whole for site, _ in tie}
            for site in sites:
                if id(site) not in tied and not site.obstacle:
                    site.obstacle = reasons.get(id(site), "")
            return list({identity(_weight(tie)): tie for tie in whole}.values())
        for site, keeper in left:
            site.obstacle = f"its weight is tied to {keeper}, which stays dense"


def identity(tensor: torch.Tensor) -> Hashable:
    """The same for two tensors over the same elements."""
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def freeze_all(every: list[Tie], options: tuple[Any, bool]) -> None:
    waiting = [tie for tie in every if not _is_frozen_as(_weight(tie), options)]
    for tie in waiting:
        _check_values(tie, options)
    # If memory runs out, it does so at the first, when nothing has changed.
    waiting.sort(key=lambda tie: -_weight(tie).nbytes)
    pending: list[tuple[Tie, FrozenWeight]] = []
    warned: set[str] = set()
    for tie in waiting:
        pending.append((tie, _frozen(tie, options)))
        if tie is waiting[-1] or sum(W.compact.nbytes for _, W in pending) > _MOST_PENDING_BYTES:
            while pending:
                install(*pending.pop(), warned)
            return_free_memory()


def _weight(tie: Tie) -> torch.Tensor:
    site, attribute = tie[0]
    return site.module._parameters[attribute]


def _is_frozen_as(weight: torch.Tensor, options: tuple[Any, bool]) -> bool:
    return type(weight) is FrozenWeight and weight.compact.options == options


def _check_values(tie: Tie, options: tuple[Any, bool]) -> None:
    """Raise what freezing would. Only a weight with extreme values needs a trial."""
    if options[0] is not None:
        least, most = torch.aminmax(_weight(tie).detach())
        if not -_SURELY_STORABLE <= float(least) <= float(most) <= _SURELY_STORABLE:
            _frozen(tie, options)


def _frozen(tie: Tie, options: tuple[Any, bool]) -> FrozenWeight:
    site, attribute = tie[0]
    try:
        return FrozenWeight.of(_weight(tie), site.is_in_out, *options)
    except ValueError as error:
        key = site.key(attribute)
        raise ValueError(f"{key}: {error} Or name its module in `skip`.") from None


def install(tie: Tie, weight: FrozenWeight, warned: set[str]) -> None:
    weight.key, weight.warned = tie[0][0].key(tie[0][1]), warned
    for site, attribute in tie:
        modules.convert(site.module, site.kind)
        site.module._parameters[attribute] = weight


def return_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MiB for itself, which most weights are."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
