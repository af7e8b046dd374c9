"""A model's activations on large tensors: one pass of the kernel, and no temporaries."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._backends.torch import functional, states
from ..._backends.torch.library import LIBRARY
from ..._backends.torch.operators.activations import on_kernel
from ..._backends.torch.tracing import is_exporting
from ..._core.settings import PORTABLE
from ..._core.thresholds import LEAST_MODULE_ELEMENTS
from ..._kernel.routes import why_not
from ..weights import operators
from . import modules

_SERVED = "gradient", "profiler"
_TORCH, _TRANSFORMERS = "torch.nn.modules.activation", "transformers.activations"
_NAMES = {
    (_TORCH, "GELU"): "gelu",
    (_TORCH, "ReLU"): "relu",
    (_TORCH, "SiLU"): "silu",
    (_TRANSFORMERS, "GELUActivation"): "gelu",
    (_TRANSFORMERS, "GELUTanh"): "gelu",
    (_TRANSFORMERS, "NewGELUActivation"): "gelu_tanh",
    (_TRANSFORMERS, "QuickGELUActivation"): "quick_gelu",
    (_TRANSFORMERS, "ReLUSquaredActivation"): "relu2",
    (_TRANSFORMERS, "SiLUActivation"): "silu",
}
# These take several of torch's operations, so the kernel wins at any size.
_SPELLED_OUT = "NewGELUActivation", "QuickGELUActivation"
# torch.ao fuses these with a ReLU, which it knows by its exact class.
_FUSED_BY_TORCH = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm2d, nn.BatchNorm3d


class ConvertedActivation(modules.Reclassed):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(self, ConvertedActivation):  # a wrapper has kept this since before `thaw`
            return type(self).forward(self, input)
        is_spelled = type(self).__name__ in _SPELLED_OUT
        if not is_dynamo_compiling() and _suits(input, is_spelled) and (name := name_of(self)):
            if not _must_keep_its_input_free(input, name):
                return on_kernel(input, name)
        elif isinstance(self, FrozenActivation) and is_exporting() and (name := name_of(self)):
            return _OPERATOR(input, name, is_spelled)
        return super().forward(input)


class FrozenActivation(ConvertedActivation):
    """Beside frozen layers, whose rounding makes much of the least difference in their inputs.

    So an exported program has an operator here, which computes just as the module does.
    """


def convert_children(parent: nn.Module, left: set[int]) -> None:
    """But for those whose ids are `left`."""
    children = list(parent.children())
    if any(isinstance(child, _FUSED_BY_TORCH) for child in children):
        return
    kind = FrozenActivation if any(map(modules.frozen_weights, children)) else ConvertedActivation
    for child in filter(name_of, children):
        if id(child) not in left and not modules.has_wrapped_forward(child):
            if isinstance(child, ConvertedActivation):
                modules.restore(child)
            modules.convert(child, kind)


def name_of(module: nn.Module) -> str | None:
    """What the module computes now, if that is surely one of the kernel's activations."""
    kind: Any = getattr(type(module), "original_class", type(module))
    name = _NAMES.get((kind.__module__, kind.__name__))
    if not name or getattr(kind.forward, "__globals__", {}).get("__name__") != kind.__module__:
        return None
    if name != "gelu":
        return None if getattr(module, "inplace", False) else name
    held = getattr(module, "act", nn.functional.gelu)  # transformers keeps a function, or a partial
    form = getattr(held, "keywords", vars(module)).get("approximate", "none")
    is_torchs = getattr(held, "func", held) is nn.functional.gelu
    return {"none": "gelu", "tanh": "gelu_tanh"}.get(form) if is_torchs else None


def _suits(X: Any, is_spelled: bool) -> bool:
    if type(X) is not torch.Tensor or PORTABLE or states.guard(_SERVED, X) is not None:
        return False
    is_large = is_spelled or X.numel() >= LEAST_MODULE_ELEMENTS
    return is_large and X.is_cpu and X.is_contiguous() and not why_not(LIBRARY.dtype_name(X))


def _must_keep_its_input_free(X: torch.Tensor, name: str) -> bool:
    """The kernel's backward pass reads the input, which a ReLU's leaves free to be changed."""
    return name.startswith("relu") and states.needs_gradient(X)


def _in_program(X: torch.Tensor, name: str, is_spelled: bool) -> torch.Tensor:
    if _suits(X, is_spelled) and not _must_keep_its_input_free(X, name):
        return on_kernel(X, name)
    return functional.activation(LIBRARY, name)(X)


_OPERATOR = operators.define_composite(
    "module_activation(Tensor X, str activation, bool is_spelled) -> Tensor", _in_program
)
