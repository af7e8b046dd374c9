"""The steps of `accelerate`, `freeze` and `thaw`."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from . import attention, freezing, fusion, modules
from .modules import Converted, ConvertedTable, Replaced
from .report import Report
from .survey import Site, check_model, survey
from .weight import FrozenWeight

# Where an encoder layer keeps its own value of the flag that lets torch fuse it.
_FUSION = "_xplinear_activation_relu_or_gelu"


def accelerate(model: nn.Module, skip: str | Iterable[str]) -> Report:
    sites = [site for site in survey(model, skip) if site.kind is not ConvertedTable]
    before = _nbytes(model)
    _convert(model, sites)
    return _report("accelerate", model, sites, before)


def freeze(
    model: nn.Module, storage: Any, quantize_inputs: bool, skip: str | Iterable[str]
) -> Report:
    sites = survey(model, skip)
    freezing.check_options(storage, quantize_inputs)
    for site in sites:
        if site.is_adapter and not site.obstacle:
            site.obstacle = "it is an adapter, which stays trainable"
    before, ties = _nbytes(model), freezing.ties(model, sites)
    tied = {id(site) for tie in ties for site, _ in tie}
    sites = [site for site in sites if site.kind is not ConvertedTable or id(site) in tied]
    freezing.freeze_all(ties, (storage, bool(quantize_inputs)))
    _convert(model, sites)
    return _report("freeze", model, sites, before)


def thaw(model: nn.Module) -> Report:
    check_model(model)
    before, restored = _nbytes(model), {}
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
        if isinstance(module, Replaced):
            modules.restore(module)
        if attention.is_converted(module):
            attention.restore(module)
        if _FUSION in vars(module):
            module.activation_relu_or_gelu = vars(module).pop(_FUSION)
    return Report("thaw", restored, {}, before, _nbytes(model))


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
    return Report(action, converted, left, before, _nbytes(model))


def _description(module: nn.Module) -> str:
    if not (names := _frozen_names(module)):
        return type(module).__name__
    return f"{type(module).__name__}, {module._parameters[names[0]].compact.description}"


def _nbytes(model: nn.Module) -> int:
    """Of the parameters and buffers, each counted once."""
    tensors = {
        freezing.identity(tensor): tensor
        for tensor in (*model.parameters(), *model.buffers())
        if not nn.parameter.is_lazy(tensor) and not tensor.is_meta
    }
    return sum(
        each.compact.nbytes if type(each) is FrozenWeight else each.numel() * each.element_size()
        for each in tensors.values()
    )
