"""A model's activations on large tensors: one pass of the kernel, and no temporaries."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._backends.torch import states
from ..._backends.torch.library import LIBRARY
from ..._backends.torch.operators.activations import on_kernel
from ..._core import thresholds
from ..._core.settings import PORTABLE
from ..._kernel.routes import why_not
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
_SPELLED_OUT = "NewGELUActivation", "QuickGELUActivation"
# torch.ao fuses these with a ReLU, which it knows by its exact class.
_FUSED_BY_TORCH = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.BatchNorm2d, nn.BatchNorm3d


class ConvertedActivation(modules.Reclassed):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(self, ConvertedActivation):  # a wrapper has kept this since before `thaw`
            return type(self).forward(self, input)
        name = not is_dynamo_compiling() and _suits(self, input) and name_of(self)
        # The kernel's backward pass reads the input, which a ReLU's leaves free to be changed.
        if name and not (name.startswith("relu") and states.needs_gradient(input)):
            return on_kernel(input, name)
        return super().forward(input)


def convert_children(parent: nn.Module, left: set[int]) -> None:
    """But for those whose ids are `left`."""
    if not any(isinstance(child, _FUSED_BY_TORCH) for child in parent.children()):
        for child in filter(name_of, parent.children()):
            if id(child) not in left and not modules.has_wrapped_forward(child):
                modules.convert(child, ConvertedActivation)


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


def _suits(module: nn.Module, X: Any) -> bool:
    if type(X) is not torch.Tensor or PORTABLE or states.guard(_SERVED, X) is not None:
        return False
    is_spelled = type(module).__name__ in _SPELLED_OUT
    least = thresholds.LEAST_SPELLED_ELEMENTS if is_spelled else thresholds.LEAST_MODULE_ELEMENTS
    is_large = X.numel() >= least
    return is_large and X.is_cpu and X.is_contiguous() and not why_not(LIBRARY.dtype_name(X))
