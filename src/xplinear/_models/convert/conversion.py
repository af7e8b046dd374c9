"""The steps of `accelerate`, `freeze` and `thaw`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..weights.frozen import FrozenWeight, replace
from . import activations, attention, freezing, modules
from .modules import Converted, ConvertedTable, frozen_weights
from .report import Report
from .targets import Target, check_model, find_targets
from .ties import NOT_ASKED, find_ties, identity

# Where an encoder layer keeps its own value of the flag that lets torch fuse it.
_FUSION = "_xplinear_activation_relu_or_gelu"
_LARGE_BYTES = 1 << 15


def accelerate(model: nn.Module, skip: str | Iterable[str]) -> Report:
    targets = [target for target in find_targets(model, skip) if target.kind is not ConvertedTable]
    return _converted("accelerate", model, targets, nbytes(model))


def freeze(
    model: nn.Module, targets: list[Target], storage: Any, quantize_inputs: Any, embeddings: Any
) -> Report:
    freezing.check_options(storage, quantize_inputs, embeddings)
    before, ties = nbytes(model), find_ties(model, targets, embeddings)
    freezing.freeze_all(model, ties, (storage, bool(quantize_inputs)))
    tables = [each for each in targets if each.why_left == NOT_ASKED]
    if not embeddings:
        targets = [each for each in targets if each.kind is not ConvertedTable or not each.why_left]
    table_bytes = sum(W.nbytes for each in tables for W in each.module.parameters(False))
    hint = ""
    if not quantize_inputs and freezing.is_quantized(storage):
        hint = "For speed on batches, add quantize_inputs=True."
    elif not quantize_inputs:
        hint = "For 8 bits, which are smaller and faster, use xplinear.torch.quantize(model)."
    elif not embeddings and table_bytes > nbytes(model) / 4:
        hint = "To shrink the tables too, add embeddings=True."
    return _converted("freeze", model, targets, before, hint * bool(ties))


def follow(
    model: nn.Module, targets: list[Target], converted: set[str] | None, before: int
) -> Report:
    """Convert the modules that were converted when the weights were saved, and no others.

    If that is not known, attention is converted along with the frozen modules.
    """
    if converted is None:
        is_frozen = any(frozen_weights(target.module) for target in targets)
        converted = {target.name for target in targets if is_frozen and not target.kind}
    for target in targets:
        if not (target.why_left or target.name in converted or frozen_weights(target.module)):
            target.why_left = "it was saved unconverted"
            restore(target.module)
    targets = [each for each in targets if each.kind is not ConvertedTable or not each.why_left]
    return _converted("load_state_dict", model, targets, before)


def thaw(model: nn.Module) -> Report:
    check_model(model)
    before = nbytes(model)
    restored = {
        name: type(each).__name__ for name, each in model.named_modules() if is_converted(each)
    }
    aliases: dict[Any, list[FrozenWeight]] = {}
    for W in model.parameters():
        if type(W) is FrozenWeight:
            aliases.setdefault((id(W.layers), W.dtype), []).append(W)
    for weights in aliases.values():
        with torch.inference_mode(False):
            values, is_in_out = weights[0].dense(), weights[0].is_in_out
        for W in weights:
            replace(W, values if W.is_in_out == is_in_out else values.mT)
    for module in model.modules():
        restore(module)
    return Report("thaw", restored, {}, before, nbytes(model))


def is_converted(module: nn.Module) -> bool:
    return isinstance(module, Converted) or attention.is_converted(module)


def restore(module: nn.Module) -> None:
    if isinstance(module, modules.Reclassed):
        modules.restore(module)
    if attention.is_converted(module):
        attention.restore(module)
    if _FUSION in vars(module):
        module.activation_relu_or_gelu = vars(module).pop(_FUSION)


def convert(model: nn.Module, targets: list[Target]) -> None:
    for target in targets:
        if not target.why_left and target.kind:
            modules.convert(target.module, target.kind)
        elif not target.why_left:
            attention.convert(target.module)
    left = {id(target.module) for target in targets if target.why_left}
    for module in model.modules():
        if not any(isinstance(child, Converted) for child in module.children()):
            continue
        activations.convert_children(module, left)
        # Its fused path reads the weights and calls no layer. Torch asks this flag for no more.
        if isinstance(module, nn.TransformerEncoderLayer) and _FUSION not in vars(module):
            vars(module)[_FUSION] = module.activation_relu_or_gelu
            module.activation_relu_or_gelu = 0


def nbytes(model: nn.Module) -> int:
    return sum(size for _, size in _sizes(model).values())


def _converted(
    action: str, model: nn.Module, targets: list[Target], before: int, hint: str = ""
) -> Report:
    convert(model, targets)
    targets = [each for each in targets if not activations.name_of(each.module)]
    converted = {each.name: _description(each.module) for each in targets if not each.why_left}
    left = {target.name: target.why_left for target in targets if target.why_left}
    dense = {
        key: size
        for key, (T, size) in sorted(_sizes(model).items(), key=lambda item: -item[1][1])
        if isinstance(T, nn.Parameter) and type(T) is not FrozenWeight and T.ndim > 1
        if size >= _LARGE_BYTES and action != "accelerate"
    }
    return Report(action, converted, left, before, nbytes(model), dense, hint)


def _description(module: nn.Module) -> str:
    frozen = [weight.description for weight in frozen_weights(module).values()]
    return ", ".join([type(module).__name__, *frozen[:1]])


def _sizes(model: nn.Module) -> dict[str, tuple[Any, int]]:
    """The parameters and buffers that have values, with their bytes, each under its first key."""
    found: dict[Any, tuple[str, Any]] = {}
    for key, T in (*model.named_parameters(), *model.named_buffers()):
        if type(T) is FrozenWeight:
            found.setdefault(identity(T), (key, (T, sum(layer.nbytes for layer in T.layers))))
        elif not nn.parameter.is_lazy(T) and not T.is_meta:
            found.setdefault(identity(T), (key, (T, T.numel() * T.element_size())))
    return dict(found.values())
