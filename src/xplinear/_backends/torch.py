"""PyTorch: `F.linear`, so that every framework feature keeps working, or the CPU kernel."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
import torch.nn.functional as F

from .. import _dtypes
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array, Shape
from . import torch_attention, torch_kernel
from .packed import PackedWeights, is_packable
from .portable import Backend
from .weights import Compressed, Weights

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {getattr(torch, name): name for name in _dtypes.SUPPORTED}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": torch.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda Z: F.gelu(Z, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class TorchBackend(Backend):
    has_fixed_defaults = False

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        if type(X) not in _PLAIN or type(W) not in _PLAIN:
            return None
        try:
            if type(b) in _PLAIN:
                return (
                    X.shape, X.dtype, X.device, W.shape, W.dtype, W.device,
                    b.shape, b.dtype, b.device,
                )  # fmt: skip
            if isinstance(b, torch.Tensor):
                return None
            b_type: Any = type(b)
            return X.shape, X.dtype, X.device, W.shape, W.dtype, W.device, b_type
        except RuntimeError:  # a strided nested tensor has no shape
            return None

    def may_cache(self) -> bool:
        return not torch_kernel.is_tracing()

    def shape(self, array: Array) -> Shape:
        if array.is_nested:
            return _nested_shape(array)
        if not torch.compiler.is_compiling() and torch_kernel.is_tracing():
            with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
                return tuple(int(length) for length in array.shape)
        return tuple(array.shape)

    def dtype_name(self, array: Array) -> str:
        dtype = array.dtype
        return _DTYPE_NAMES[dtype] if dtype in _DTYPE_NAMES else str(dtype).rpartition(".")[2]

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return "int64", _DTYPE_NAMES[torch.get_default_dtype()]

    def offered(self, dtype: str, device: Any) -> str:
        if device.type == "mps":
            return {"float64": "float32", "complex128": "complex64"}.get(dtype, dtype)
        return dtype

    def check_product(self, dtype: str, device: Any) -> None:
        if device.type == "cuda" and dtype in _dtypes.INTEGERS:
            raise TypeError(
                f"The operands are integers, and torch cannot multiply {dtype} on {device}. Cast "
                "one of them to a floating dtype: float64 is exact up to 2**53."
            )

    def is_same_view(self, array: Array, view: Array) -> bool:
        # A view of a Parameter made under no_grad would never receive a gradient.
        return bool(
            isinstance(array, torch.Tensor)
            and array._base is not None
            and array._base is view._base
            and _view_of_base(array) == _view_of_base(view)
        )

    def traced_list_dtype(self, numbers: Any) -> str | None:
        return self.dtype_name(torch.tensor(numbers)) if torch.compiler.is_compiling() else None

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        if not isinstance(array, np.ndarray):
            return torch.tensor(array, dtype=self.dtype(dtype), device=device)
        if not torch.compiler.is_compiling() and array.dtype.kind == "V":
            array = array.astype(np.float32)  # torch does not know ml_dtypes' bfloat16
        # The copy is writable and has positive strides, as torch needs.
        host = torch.from_numpy(np.array(array, order="C"))
        return host.to(device=device, dtype=self.dtype(dtype))

    def arange(self, stop: int, device: Any) -> Array:
        return torch.arange(stop, device=device)

    def astype(self, array: Array, dtype: str) -> Array:
        return array if array.dtype == self.dtype(dtype) else array.to(self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        return array.detach() if array.layout == torch.strided else array.detach().to_dense()

    def copy(self, array: Array) -> Array:
        return self.detached(array).clone(memory_format=torch.contiguous_format)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array if self.shape(array) == shape else array.reshape(shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else array.permute(order)

    def route(self, call: LinearCall) -> Route:
        route = self._framework_route(call)
        return torch_kernel.route(call, route) if torch_kernel.is_faster(call) else route

    def resolve(
        self, call: LinearCall, route: Route, X: Array, W: Array, b: Any
    ) -> tuple[Route, str]:
        obstacle = torch_kernel.obstacle(X, W, b) if route.name == "kernel" else None
        if obstacle is not None:
            route = self._framework_route(call)._replace(reason=obstacle)
        kind = call.device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        if casts and call.dtype in (*_dtypes.HALVES, "float32"):
            return route, _DTYPE_NAMES[torch.get_autocast_dtype(kind)]
        return route, call.dtype

    def preactivation_dtype(self, dtype: str) -> str:
        return dtype

    def activated(self, Z: Array, activation: str | None, dtype: str) -> Array:
        # Z has the result's dtype already, or the one that autocast chose.
        return Z if activation is None else _ACTIVATIONS[activation](Z)

    def normal_cdf(self, Z: Array) -> Array:
        return torch.special.ndtr(Z)

    def arrange(self, compressed: Compressed) -> Weights:
        values = compressed.values
        if type(values) in _PLAIN and values.is_cpu and is_packable(self, compressed):
            with torch.inference_mode(False):  # the layer may later feed autograd
                return PackedWeights(
                    self, compressed, lambda memory, like: torch.from_numpy(memory).view(like.dtype)
                )
        with torch.inference_mode(False):
            return super().arrange(compressed)

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        route = super().frozen_route(call, weights)
        if isinstance(weights, PackedWeights) and torch_kernel.can_take(call):
            return torch_kernel.packed_route(call, weights, route)
        return route

    def attention(self, call: AttentionCall, *operands: Array) -> Array:
        return torch_attention.attention(self, call, *operands)

    def _framework_route(self, call: LinearCall) -> Route:
        dtypes = [call.x_dtype, call.w_dtype, call.b_dtype or call.dtype]
        uniform = all(dtype == call.dtype for dtype in dtypes)
        # An operand of another dtype may not fit a half result's range, though the result does.
        work = self.dtype(call.dtype if uniform else _dtypes.accumulator(call.dtype))
        fused = _fuses_bias(call)
        bias_shape = (1,) if fused and call.bias == "scalar" else call.flat_bias_shape
        transposes = call.layout == "in_out"
        flattens = call.device.type == "cuda" and fused and len(call.x_shape) > 2
        name = "matmul" if call.batch_ndim else "F.linear"
        reason = torch_kernel.why_not_faster(call)

        plain_bias = call.bias == "none" or (call.bias == "vector" and len(call.b_shape or ()) == 1)
        if uniform and plain_bias and not (transposes or flattens or call.batch_ndim):
            if call.activation is None:
                return Route(name, reason, F.linear)
            activate = _ACTIVATIONS[call.activation]
            return Route(name, reason, lambda X, W, b: activate(F.linear(X, W, b)))

        def run(X: Array, W: Array, b: Any) -> Array:
            if not uniform:
                X, W = X.to(work), W.to(work)
                b = b if call.b_shape is None else b.to(work)
            if call.b_shape is not None and b.ndim != len(bias_shape):
                b = b.reshape(bias_shape)
            if flattens and type(X) in _PLAIN and not X.is_nested and X.layout == torch.strided:
                X = X.contiguous()  # F.linear then flattens it, and addmm fuses the bias
            # F.linear refuses a bias beside some sparse operands that it can multiply.
            joins = fused and W.layout == b.layout == torch.strided
            if call.batch_ndim:
                Y = X @ W.mT
            else:
                Y = F.linear(X, W.t() if transposes else W, b if joins else None)
            if b is not None and not joins:
                # The cast keeps the dtype that autocast gave the product.
                Y = Y + (call.number_type(b) if call.b_shape is None else b.to(Y.dtype))
            Y = self.activated(Y, call.activation, call.dtype)
            return Y if uniform or Y.dtype != work else self.astype(Y, call.dtype)

        return Route(name, reason, run)


def _fuses_bias(call: LinearCall) -> bool:
    """Whether b goes into `F.linear`, which adds it before a half-precision product is rounded."""
    if call.bias == "vector":
        return True
    if call.b_shape is None or len(call.w_shape) != 2:
        return False
    if call.bias == "scalar" and call.m == 1:
        return True
    # Only for a matrix X does torch fuse a bias that it must broadcast.
    return call.dtype in _dtypes.HALVES and len(call.x_shape) == 2


def _view_of_base(view: Array) -> tuple[Any, ...]:
    geometry = view.shape, view.stride(), view.storage_offset()
    return *geometry, view.dtype, view.is_conj(), view.is_neg()


def _nested_shape(array: Array) -> Shape:
    if array.layout != torch.strided:
        return tuple(array.shape)
    parts = [part.shape for part in array.unbind()]
    columns = zip(*parts, strict=True)
    return (len(parts), *(lengths[0] if len(set(lengths)) == 1 else None for lengths in columns))


BACKEND: Backend = TorchBackend("torch", xp)
