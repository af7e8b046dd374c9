"""Frozen weights under autograd, which would keep every decoded row for the backward pass."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from ..._core import dtypes
from ..._core.calls import ActivationCall, FrozenCall
from ..._core.library import Library
from ..._core.routes import Find, Route
from ..._core.runs import FrozenRoute
from ..._core.typing import OwnArray as Array
from ..._core.weights import Weights
from ..._standard import frozen
from . import tracing
from .library import PLAIN

# Fewer weights take less memory than the function's own records do.
_LEAST_WEIGHTS = 512


def frozen_route(library: Library, frozen_call: FrozenCall, find: Find) -> FrozenRoute | str:
    call, held = frozen_call
    if frozen_call.is_gradient or not {call.x_dtype, call.dtype} <= {*dtypes.REALS}:
        return ""
    if frozen.is_read_in_place(library, call, held) or math.prod(held.shape) < _LEAST_WEIGHTS:
        return ""
    if tracing.is_compiling():
        return _recomputing(frozen.frozen_route(library, frozen_call, find))
    if not all(type(length) is int for length in call.x_shape):
        return ""
    # A GPU multiplies half precision many times faster than float32.
    keeps_dtype = call.device.type == "cuda" and call.x_dtype == call.dtype
    wide = call.dtype if keeps_dtype else dtypes.accumulator(call.dtype)
    bare = frozen_call._replace(product=call.without_epilogue()._replace(dtype=wide))
    calls = {"forward": bare, "backward": bare.gradient(wide)}
    # Found when first needed, since this very candidate is among theirs.
    runner = functools.cache(lambda name: find(calls[name]).run)
    activation = call.activation and ActivationCall(call.activation, wide, wide, call.device)
    activate = find(activation).run if activation else None

    def run(X: Array, weights: Weights, b: Any) -> Array:
        def forward(X: Array) -> Array:
            return runner("forward")(library.astype(X, call.x_dtype), weights, None)

        def backward(dZ: Array) -> Array:
            return runner("backward")(library.astype(dZ, wide), weights, None)

        Z = _Linear.apply(X, forward, backward)
        Z = Z if b is None else Z + b  # outside, since b may have a gradient or a batch too
        Y = Z if activate is None else activate(Z, None)
        return library.astype(Y, library.product_dtype(call.dtype, call.device))

    return Route("autograd", run, guard=_guard)


def _recomputing(definition: Route) -> Route | str:
    """A compiler cannot follow `_Linear`, but it can be told to decode again on the way back."""
    is_exporting = not tracing.CAN_TELL_EXPORTING or tracing.is_exporting()
    if is_exporting or torch._C._are_functorch_transforms_active():
        return ""

    def run(X: Array, weights: Weights, b: Any) -> Array:
        return checkpoint(lambda X: definition.run(X, weights, b), X, use_reentrant=False)

    return Route("autograd", run, guard=_guard)


def _guard(X: Array, weights: Weights, b: Any) -> str | None:
    """Empty, since the reason why the kernel declined still stands."""
    needs_gradient = X.requires_grad and torch.is_grad_enabled()
    is_plain = needs_gradient and type(X) in PLAIN and X.layout == torch.strided and not X.is_nested
    return None if is_plain and not torch.jit.is_tracing() else ""


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """``linear(X)``, for a map whose transpose is known. It saves no tensor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(X: Array, linear: Callable[[Array], Array], transposed: Any) -> Array:
        Y = linear(X)
        return Y.clone() if Y._is_view() else Y  # autograd forbids changing a returned view

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Array) -> None:
        context.linear, context.transposed = inputs[1:]
        context.dtypes = inputs[0].dtype, output.dtype

    @staticmethod
    def backward(context: Any, dY: Array) -> tuple[Any, ...]:
        dX = _Linear.apply(dY, context.transposed, context.linear)
        return dX.to(context.dtypes[0]), None, None

    @staticmethod
    def jvp(context: Any, dX: Array, *constants: None) -> Array:
        dY = _Linear.apply(dX, context.linear, context.transposed)
        return dY.to(context.dtypes[1])
