"""Activations under autograd: one pass of the kernel each way, where torch's own take longer."""

from collections.abc import Callable
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes, thresholds
from ...._core.typing import OwnArray as Array
from ...._standard.activations import ACTIVATIONS
from .. import functional, states
from ..access import ACCESS
from ..library import LIBRARY
from .registration import recording

_AS_FAST_IN_TORCH = ("relu", "leaky_relu", "sigmoid", "silu", "tanh")


def activation(name: str | None) -> Callable[[Array], Array]:
    """For a new, contiguous Z that needs a gradient, and may be overwritten."""
    own = functional.activation(LIBRARY, name)
    if states.is_compiling() or name is None:
        return own  # which the compiler fuses with what follows
    if name in _AS_FAST_IN_TORCH:
        return torch.relu_ if name == "relu" else own

    def activate(Z: Array) -> Array:
        is_small = Z.numel() < thresholds.LEAST_ACTIVATION_ELEMENTS
        return own(Z) if is_small or states.has_transforms() else _recorded(Z, name)

    return activate


def _mapped(method: str, name: str, Z: Array, dY: Array) -> Array:
    result, dtype = Z.new_empty(Z.shape), LIBRARY.dtype_name(Z)
    operation = _kernel.native.Operation(x=dtype, b=dtype, y=dtype, activation=name)
    ACCESS.adapt(getattr(operation, method))(Z, dY, result)
    return result


def _forward(Z: Array, name: str) -> Array:
    return _mapped("finish", name, Z, None)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    Z, ctx.name_of_activation = inputs
    ctx.save_for_backward(Z)


def _backward(ctx: Any, dY: Array) -> tuple[Array, None]:
    (Z,), name = ctx.saved_tensors, ctx.name_of_activation
    if states.guard(("profiler",), Z, dY) is None:
        return _mapped("pull_back", name, Z, dY), None
    wide = LIBRARY.dtype(dtypes.accumulator(LIBRARY.dtype_name(Z)))
    dZ: Array = ACTIVATIONS[name].pull_back(LIBRARY.xp, Z.to(wide), dY.to(wide))
    return dZ.to(Z.dtype), None


_recorded = recording("KernelActivation", _forward, _setup, _backward)
