"""The steps of `accelerate`, `freeze` and `thaw`."""

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import nn

from . import attention, freezing, fusion, modules
from .modules import Converted, ConvertedTable, Replaced
from .report import Report
from .survey import Site, check_model, survey
from .weight import FrozenWeight

# Where an encoder layer keeps its own value of the flag that lets torch fuse it.
_FUSION = "_xplinear_activation_relu_or_gelu"
_LARGE_BYTES = 1 << 15


def accelerate(model: nn.Module, skip: str | Iterable[str]) -> Report:
    sites = [site for site in survey(model, skip) if site.kind is not ConvertedTable]
    before = nbytes(model)
    _convert(model, sites)
    return _report("accelerate", model, sites, before)


def freeze(
    model: nn.Module,
    storage: Any,
    quantize_inputs: bool,
    skip: str | Iterable[str],
    embeddings: bool,
) -> Report:
    sites = survey(model, skip)
    freezing.check_options(storage, quantize_inputs, embeddings)
    before, ties = nbytes(model), freezing.ties(model, sites, embeddings)
    sites = [s for s in sites if embeddings or s.kind is not ConvertedTable or not s.obstacle]
    freezing.freeze_all(ties, (storage, bool(quantize_inputs)))
    _convert(model, sites)
    return _report("freeze", model, sites, before)


def follow(model: nn.Module, sites: list[Site], converted: set[str] | None, before: int) -> Report:
    """Convert the modules that were converted when the weights were saved, and no others.

    If that is not known, attention is converted along with the frozen modules.
    """
    if converted is None:
        is_frozen = any(_frozen_names(site.module) for site in sites)
        converted = {site.name for site in sites if is_frozen and not site.kind}
    for site in sites:
        if not (site.obstacle or site.name in converted or _frozen_names(site.module)):
            site.obstacle = "it was saved unconverted"
            _restore(site.module)
    sites = [site for site in sites if site.kind is not ConvertedTable or not site.obstacle]
    _convert(model, sites)
    return _report("load_state_dict", model, sites, before)


def thaw(model: nn.Module) -> Report:
    check_model(model)
    before, restored = nbytes(model), {}
    holders: dict[int, list[tuple[nn.Module, str]]] = {}
    for name, module in model.named_modules():
        if isinstance(module, Converted) or attention.is_converted(module):
            restored[name] = type(module).__name__
        for attribute in _frozen_names(module):
            holders.setdefault(id(module._parameters[attribute]), []).append((module, attribute))
    for tie in holders.values():
        first, attribute = tie[0]
        parameter = first._parameters[attribute].thawed()
        for module, attribute in tie:
            module._parameters[attribute] = parameter
    for module in model.modules():
        _restore(module)
        if _FUSION in vars(module):
            module.activation_relu_or_gelu = vars(module).pop(_FUSION)
        if forget := getattr(vars(module).get("hf_quantizer"), "forget", None):
            forget(module)
    return Report("thaw", restored, {}, before, nbytes(model))


def _restore(module: nn.Module) -> None:
    if isinstance(module, Replaced):
        modules.restore(module)
    if attention.is_converted(module):
        attention.restore(module)


def _convert(model: nn.Module, sites: list[Site]) -> None:
    for site in sites:
        if not site.obstacle and site.kind:
            modules.convert(site.module, site.kind)
        elif not site.obstacle:
            attention.convert(site.module)
    for module in model.modules():
        fusion.convert(module)
        # Its fused path reads the weights and calls no layer. Torch asks this flag for no more.
        is_fusable = isinstance(module, nn.TransformerEncoderLayer) and _FUSION not in vars(module)
        if is_fusable and any(isinstance(child, Converted) for child in module.children()):
            vars(module)[_FUSION] = module.activation_relu_or_gelu
            module.activation_relu_or_gelu = 0


def _frozen_names(module: nn.Module) -> list[str]:
    return [name for name, weight in module._parameters.items() if type(weight) is FrozenWeight]


def _report(action: str, model: nn.Module, sites: list[Site], before: int) -> Report:
    converted = {site.name: _description(site.module) for site in sites if not site.obstacle}
    left = {site.name: site.obstacle for site in sites if site.obstacle}
    dense = {} if action == "accelerate" else _large_dense_weights(model)
    return Report(action, converted, left, before, nbytes(model), dense)


def _description(module: nn.Module) -> str:
    if not (names := _frozen_names(module)):
        return type(module).__name__
    return f"{type(module).__name__}, {module._parameters[names[0]].compact.description}"


def nbytes(model: nn.Module) -> int:
    """Of the parameters and buffers, each counted once."""
    return sum(
        each.compact.nbytes if type(each) is FrozenWeight else each.numel() * each.element_size()
        for each in _tensors(model).values()
    )


def _large_dense_weights(model: nn.Module) -> dict[str, int]:
    sizes = {
        key: each.numel() * each.element_size()
        for key, each in _tensors(model).items()
        if isinstance(each, nn.Parameter) and type(each) is not FrozenWeight and each.ndim > 1
    }
    by_size = sorted(sizes.items(), key=lambda item: -item[1])
    return {key: size for key, size in by_size if size >= _LARGE_BYTES}


def _tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Those with values, each under its first key."""
    found: dict[Hashable, tuple[str, torch.Tensor]] = {}
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not nn.parameter.is_lazy(tensor) and not tensor.is_meta:
            found.setdefault(freezing.identity(tensor), (key, tensor))
    return dict(found.values())
