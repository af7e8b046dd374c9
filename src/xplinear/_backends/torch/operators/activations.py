"""Activations under autograd: one pass of the kernel each way, where torch's own take longer."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .... import _kernel
from ...._core import dtypes
from ...._core.typing import Array
from ...._kernel import specs
from ...._standard.activations import ACTIVATIONS
from .. import functional
from ..access import ACCESS
from ..library import LIBRARY
from . import states
from .registration import autograd_function, without_transforms

_AS_FAST_IN_TORCH = ("relu", "leaky_relu", "sigmoid", "silu", "tanh")
# Fewer elements do not repay an autograd function in Python.
_LEAST_ELEMENTS = 1 << 16


def activation(name: str | None) -> Callable[[Array], Array]:
    """For a new, contiguous Z that needs a gradient, and may be overwritten."""
    own = functional.activation(LIBRARY, name)
    if states.is_compiling() or name is None:
        return own  # which the compiler fuses with what follows
    if name in _AS_FAST_IN_TORCH:
        return torch.relu_ if name == "relu" else own

    def activate(Z: Array) -> Array:
        is_mapped = torch._C._are_functorch_transforms_active()
        return own(Z) if is_mapped or Z.numel() < _LEAST_ELEMENTS else _recorded(Z, name)

    return activate


def pulled_back(name: str, Z: Array, dY: Array) -> Array:
    """``dY * activation'(Z)``."""
    if states.is_plain_backward(Z, dY):
        return _mapped(_kernel.native.pull_back, name, Z, dY)
    wide = LIBRARY.dtype(dtypes.accumulator(LIBRARY.dtype_name(Z)))
    return ACTIVATIONS[name].pull_back(LIBRARY.xp, Z.to(wide), dY.to(wide)).to(Z.dtype)


@functools.cache
def _spec(name: str, dtype: str) -> bytes:
    return specs.spec(dtype, None, dtype, dtype, name)


def _mapped(function: Callable[..., None], name: str, Z: Array, dY: Array) -> Array:
    result = Z.new_empty(Z.shape)
    ACCESS.adapt(function)(_spec(name, LIBRARY.dtype_name(Z)), Z, dY, result)
    return result


def _forward(Z: Array, name: str) -> Array:
    return _mapped(_kernel.native.finish, name, Z, None)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Array) -> None:
    Z, ctx.name_of_activation = inputs
    ctx.save_for_backward(Z)


def _backward(ctx: Any, dY: Array) -> tuple[Array, None]:
    (Z,) = ctx.saved_tensors
    return pulled_back(ctx.name_of_activation, Z, dY), None


_recorded = without_transforms(autograd_function("KernelActivation", _forward, _setup, _backward))
