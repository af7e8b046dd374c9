"""Which modules of a model can be converted, and why the others cannot. It changes nothing."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import private
from ..weights.frozen import DTYPES, FrozenWeight
from . import activations, attention, modules
from .modules import Converted, ConvertedConv1D, ConvertedExperts, ConvertedLinear, ConvertedTable


@dataclass
class Target:
    """A module that is of interest, under its first name."""

    name: str
    module: nn.Module
    kind: type[Converted] | None  # None for attention, and for what is only reported
    why_left: str = ""
    is_adapter: bool = False
    weights: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        is_stack = self.kind is ConvertedExperts
        self.weights = modules.expert_weights(self.module) if is_stack else ("weight",)

    @property
    def is_in_out(self) -> bool:
        if self.kind is ConvertedExperts:
            return bool(self.module.is_transposed)
        return self.kind is ConvertedConv1D


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        mend = " Pass its `.model`." if isinstance(getattr(model, "model", 0), nn.Module) else ""
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.{mend}")


def find_targets(
    model: nn.Module, skip: str | Iterable[str], allows_meta: bool = False
) -> list[Target]:
    """`allows_meta` is for a model whose weights are still to be loaded."""
    check_model(model)
    named = dict(model.named_modules(remove_duplicate=False))
    skipped = {id(inner) for name in _matches(skip, named) for inner in named[name].modules()}
    adapters = {id(inner) for module in named.values() for inner in _adapters(module)}
    targets = []
    for name, module in model.named_modules():
        if target := _target(name, module, [named[outer] for outer in _outer_names(name)]):
            target.why_left = target.why_left or _off_the_cpu(module, allows_meta)
            target.is_adapter = id(module) in adapters
            if id(module) in skipped:
                target.why_left = "it is in skip"
            targets.append(target)
        elif id(module) in skipped and activations.name_of(module):
            targets.append(Target(name, module, None, "it is in skip"))
    return targets


def patterns(skip: Any) -> list[str]:
    found = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    for pattern in found:
        if not isinstance(pattern, str):
            raise TypeError(
                f"skip holds a {type(pattern).__name__}, but takes the names of modules as "
                'model.named_modules() gives them, or patterns such as "*.mlp".'
            )
    return found


def _matches(skip: Any, names: Iterable[str]) -> Iterator[str]:
    for pattern in patterns(skip):
        if not (found := [name for name in names if fnmatchcase(name, pattern)]):
            inner = f"*.{pattern}"
            is_inner = any(fnmatchcase(name, inner) for name in names)
            near = [inner] if is_inner else difflib.get_close_matches(pattern, list(names))
            mend = f"Did you mean {' or '.join(map(repr, near))}?"
            raise ValueError(
                f"skip has the pattern {pattern!r}, which matches no module's whole name. "
                + (mend if near else "model.named_modules() lists the names.")
            )
        yield from found


def _outer_names(name: str) -> list[str]:
    """From the parent to the root."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in reversed(range(len(parts)))]


def _adapters(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that peft has added to this one, to be trained."""
    for name in getattr(type(module), "adapter_layer_names", ()):
        if isinstance(held := getattr(module, name, None), nn.Module):
            yield from held.modules()


def _target(name: str, module: nn.Module, outer: list[nn.Module]) -> Target | None:
    if kind := _kind(module):
        target = Target(name, module, kind)
        target.why_left = _why_left(target, outer[0] if outer else None)
        return target
    if attention.is_converted(module):
        return Target(name, module, None)
    if attention.uses_the_interface(module):
        owner = next((each for each in outer if private.has_sdpa(each) is not None), None)
        return Target(name, module, None, attention.why_not(module, owner))
    reason = _why_only_reported(module)
    return Target(name, module, None, reason) if reason else None


def _conv1d() -> Any:
    """A model can hold one only if transformers is loaded."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def _kind(module: nn.Module) -> Any:
    if isinstance(module, Converted):
        return module.converted_kind
    if isinstance(module, nn.Linear):
        return ConvertedLinear
    if isinstance(module, _conv1d()):
        return ConvertedConv1D
    if isinstance(module, nn.Embedding):
        return ConvertedTable
    flags = {"has_gate", "has_bias", "is_transposed"}
    return ConvertedExperts if flags <= vars(module).keys() else None


def _why_left(target: Target, parent: nn.Module | None) -> str:
    module = target.module
    if isinstance(parent, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads its weight and never calls it"
    is_converted = isinstance(module, Converted)
    if modules.has_wrapped_forward(module) or not (is_converted or _is_standard(target)):
        return "it has a forward of its own"
    held: list[Any] = [private.parameters(module).get(name) for name in target.weights]
    if parametrize.is_parametrized(module) or any(weight is None for weight in held):
        return "its weight is parametrized"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm makes it write to its weight"
    if private.are_spread(module):
        return "its experts are spread over processes"
    for weight in held:
        if nn.parameter.is_lazy(weight):
            return "it is lazy, and has not been called yet"
        if type(weight) not in (nn.Parameter, FrozenWeight) or weight.layout != torch.strided:
            return "its weight is not a plain dense tensor"
        if weight.dtype not in DTYPES:
            return f"its weight has dtype {weight.dtype}"
        if weight.ndim != (3 if target.kind is ConvertedExperts else 2) or not weight.numel():
            return "its weight is empty or has an unusual shape"
    try:
        if not is_converted:
            modules.converted_class(target.kind, type(module))
    except Exception as error:  # from a metaclass or `__init_subclass__`, which may raise anything
        return f"its class cannot be extended ({error})"
    return ""


def _is_standard(target: Target) -> bool:
    forward = type(target.module).forward
    if target.kind is ConvertedExperts:  # the wrapper that `use_experts_implementation` makes
        return (
            getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"
        )
    if target.kind is ConvertedTable:  # a subclass keeps its `forward`
        return True
    return forward is (nn.Linear if target.kind is ConvertedLinear else _conv1d()).forward


def _off_the_cpu(module: nn.Module, allows_meta: bool) -> str:
    places = (parameter.device for parameter in module.parameters() if not parameter.is_cpu)
    devices = (device for device in places if device.type != "meta" or not allows_meta)
    return next((f"it is on {device}, not the CPU" for device in devices), "")


def _why_only_reported(module: nn.Module) -> str:
    """For modules that a user would expect to be converted."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript" if private.parameters(module).items() else ""
    if isinstance(module, nn.MultiheadAttention):
        return "nn.MultiheadAttention is one operation of torch's"
    if not type(module).__module__.startswith("transformers"):
        return ""
    if type(module).__name__.endswith("Experts") and private.parameters(module):
        return "it does not use transformers' ExpertsInterface"
    attending = [each for each in module.modules() if type(each).__name__.endswith("Attention")]
    return "it does not use transformers' AttentionInterface" if attending == [module] else ""
