"""The routes through `torch.nn.functional`, on which every framework feature keeps working."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..._core import dtypes
from ..._core.calls import ActivationCall, LinearCall
from ..._core.library import Library
from ..._core.routes import Route, Shortcut
from ..._core.runs import ActivationRoute, LinearRoute
from ..._core.typing import OwnArray as Array
from ..._standard.activations import ACTIVATIONS
from .library import LIBRARY, PLAIN

_OWN_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda Z: F.gelu(Z, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu2": lambda Z: torch.relu(Z).square(),
    "quick_gelu": lambda Z: Z * torch.sigmoid(1.702 * Z),
    "leaky_relu": F.leaky_relu,
    "softplus": lambda Z: F.softplus(Z, threshold=40),  # torch's 20 is too early for float64
}
_NAN_AT_AN_INFINITY = ("gelu", "gelu_tanh", "silu", "quick_gelu")


def linear_route(library: Library, call: LinearCall) -> LinearRoute:
    uniform = call.is_uniform
    # An operand of another dtype may not fit a half result's range, though the result does.
    work = library.dtype(call.dtype if uniform else dtypes.accumulator(call.dtype))
    fused = _fuses_bias(call)
    bias_shape = (1,) if fused and call.bias == "scalar" else call.flat_bias_shape
    transposes = call.layout == "in_out"
    flattens = call.device.type == "cuda" and fused and len(call.x_shape) > 2
    name = "matmul" if call.batch_ndim else "F.linear"
    activate = activation(library, call.activation)

    plain_bias = call.bias == "none" or (call.bias == "vector" and len(call.b_shape or ()) == 1)
    if uniform and plain_bias and not (transposes or flattens or call.batch_ndim):
        plain = (lambda X, W, b: activate(F.linear(X, W, b))) if call.activation else F.linear
        return Route(name, plain, shortcut=Shortcut(plain))

    def run(X: Array, W: Array, b: Any) -> Array:
        if not uniform:
            X, W = X.to(work), W.to(work)
            b = b if call.b_shape is None else b.to(work)
        if call.b_shape is not None and b.ndim != len(bias_shape):
            b = b.reshape(bias_shape)
        if flattens and type(X) in PLAIN and not X.is_nested and X.layout == torch.strided:
            X = X.contiguous()  # F.linear then flattens it, and addmm fuses the bias
        # F.linear refuses a bias beside some sparse operands that it can multiply.
        joins = fused and W.layout == b.layout == torch.strided
        if call.batch_ndim:
            Y = X @ (W if transposes else W.transpose(-2, -1))  # ONNX export lacks mT
        else:
            Y = F.linear(X, W.t() if transposes else W, b if joins else None)
        if b is not None and not joins:
            # The cast keeps the dtype that autocast gave the product.
            Y = Y + (call.number_type(b) if call.b_shape is None else b.to(Y.dtype))
        Y = activate(Y)
        return Y if uniform or Y.dtype != work else library.astype(Y, call.dtype)

    return Route(name, run, shortcut=Shortcut(run))


def activation_route(library: Library, call: ActivationCall) -> ActivationRoute | str:
    # Z has the result's dtype already, or the one that autocast chose.
    activate = activation(library, call.activation)
    return "" if call.is_gradient else Route("torch", lambda Z, dY: activate(Z))


def activation(library: Library, name: str | None) -> Callable[[Array], Array]:
    if name is None:
        return lambda Z: Z

    def defined(Z: Array) -> Array:
        wide = library.astype(Z, dtypes.accumulator(library.dtype_name(Z)))
        Y: Array = ACTIVATIONS[name].value(library.xp, wide)
        return Y.to(Z.dtype)

    own = _OWN_ACTIVATIONS.get(name, defined)
    if name not in _NAN_AT_AN_INFINITY:
        return own
    # Looking costs one quick pass, where mending every call would cost several slow ones.
    return lambda Z: defined(Z) if _may_be_infinite(Z) else own(Z)


def _may_be_infinite(Z: Array) -> bool:
    """False too where reading Z would wait for a device, or fix a traced graph."""
    return LIBRARY.is_at_hand(Z) and LIBRARY.is_dense(Z) and not math.isfinite(Z.detach().sum())


def _fuses_bias(call: LinearCall) -> bool:
    """Whether b goes into `F.linear`, which adds it before a half-precision product is rounded."""
    if call.bias == "vector":
        return True
    if call.b_shape is None or len(call.w_shape) != 2:
        return False
    if call.bias == "scalar" and call.m == 1:
        return True
    # Only for a matrix X does torch fuse a bias that it must broadcast.
    return call.dtype in dtypes.HALVES and len(call.x_shape) == 2
