"""Which of the kernel's activations a module or a function computes."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

_FUNCTIONS = {
    id(function): name
    for name, functions in {
        "relu": (torch.relu, F.relu),
        "gelu": (F.gelu,),
        "silu": (F.silu,),
        "sigmoid": (torch.sigmoid, F.sigmoid),
        "tanh": (torch.tanh, F.tanh),
        "leaky_relu": (F.leaky_relu,),
    }.items()
    for function in functions
}
FUNCTION_NAMES = frozenset(_FUNCTIONS.values())

_TORCH, _TRANSFORMERS = "torch.nn.modules.activation", "transformers.activations"
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _held_gelu(module: nn.Module) -> str | None:
    held = module.act
    if type(held) is functools.partial and held.func is F.gelu and not held.args:
        return _GELUS.get(held.keywords.get("approximate", "none"))
    return "gelu" if held is F.gelu else None


# By the class that defines `forward`: a name, or how to find it from the module's settings.
_MODULES: dict[tuple[str, str], str | Callable[[Any], str | None]] = {
    (_TORCH, "ReLU"): "relu",
    (_TORCH, "SiLU"): "silu",
    (_TORCH, "Sigmoid"): "sigmoid",
    (_TORCH, "Tanh"): "tanh",
    (_TORCH, "GELU"): lambda module: _GELUS.get(module.approximate),
    (_TORCH, "LeakyReLU"): lambda module: "leaky_relu" if module.negative_slope == 0.01 else None,
    (_TRANSFORMERS, "GELUActivation"): _held_gelu,
    (_TRANSFORMERS, "GELUTanh"): _held_gelu,
    (_TRANSFORMERS, "NewGELUActivation"): "gelu_tanh",
    (_TRANSFORMERS, "QuickGELUActivation"): "quick_gelu",
    (_TRANSFORMERS, "ReLUSquaredActivation"): "relu2",
    (_TRANSFORMERS, "SiLUActivation"): "silu",
}


def name_of(activation: Any) -> Any:
    """Its name for `linear`, or None."""
    if not isinstance(activation, nn.Module):
        return _FUNCTIONS.get(id(activation))
    rule = _rule(getattr(type(activation), "forward", None))  # TorchScript's classes have none
    return rule(activation) if callable(rule) else rule


@functools.lru_cache(maxsize=256)
def _rule(forward: Any) -> Any:
    """From its code, which a patch that borrows the original's names does not have."""
    if not inspect.isfunction(forward):
        return None
    owner = forward.__code__.co_qualname.removesuffix(".forward")
    return _MODULES.get((forward.__globals__.get("__name__", ""), owner))
