"""Activations under autograd: one pass of the kernel each way, where torch's own take longer."""

from collections.abc import Callable
from typing import Any

import torch

from ...._core import thresholds
from ...._core.calls import ActivationCall
from ...._core.typing import OwnArray as Array
from ...._kernel import routes as kernel
from ...._standard.routes import activation_route
from .. import functional, states
from ..access import ACCESS
from ..library import LIBRARY
from .registration import accepted, recording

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
        return own(Z) if is_small or states.has_transforms() else on_kernel(Z, name)

    return activate


def _call(name: str, Z: Array, is_gradient: bool) -> ActivationCall:
    dtype = LIBRARY.dtype_name(Z)
    return ActivationCall(name, dtype, dtype, Z.device, is_gradient)


def _forward(Z: Array, name: str) -> Array:
    return accepted(kernel.activation(ACCESS, LIBRARY, _call(name, Z, False))).run(Z, None)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    Z, ctx.name_of_activation = inputs
    ctx.save_for_backward(Z)


def _backward(ctx: Any, dY: Array) -> tuple[Array, None]:
    (Z,) = ctx.saved_tensors
    call = _call(ctx.name_of_activation, Z, True)
    if states.guard(("profiler",), Z, dY) is None:
        return accepted(kernel.activation(ACCESS, LIBRARY, call)).run(Z, dY), None
    return activation_route(LIBRARY, call).run(Z, dY), None


on_kernel = recording("KernelActivation", _forward, _setup, _backward)
