"""The definition of every operation, against the array API standard alone.

A tuned backend subclasses `Backend`, trusts the call that it is given, and overrides what it
does faster or what its library spells differently.
"""

import contextlib
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from .. import _dtypes
from .._calls import AttentionCall, LinearCall, Route
from .._typing import Array, Shape
from . import activations, softmax
from .weights import Compressed, Weights, round_to_half

_NARROWER = {
    "float64": "float32",
    "complex128": "complex64",
    "int64": "int32",
}


class Backend:
    """One array library. Dtypes cross this interface as names, such as "float32"."""

    accepts_numpy = False  # whether NumPy operands may accompany this library's
    has_fixed_defaults = True  # False where users can change the default dtypes

    def __init__(self, name: str, xp: Any, library: str | None = None) -> None:
        self.name = name
        self.library = library or name
        self.xp = xp

    # Describing operands

    def adopt(self, argument: str, value: Any) -> Array:
        """`value` in the form that the routes take, or a refusal."""
        return value

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        """A key under which the plan for these operands may be cached, or None."""
        return None

    def may_cache(self) -> bool:
        """False while a tracer makes shapes symbolic."""
        return True

    def shape(self, array: Array) -> Shape:
        return tuple(array.shape)

    def device(self, array: Array) -> Any:
        """None where the array goes with any device."""
        return array.device

    def dtype_name(self, array: Array) -> str:
        dtype = array.dtype
        if isinstance(dtype, np.dtype):
            return dtype.name
        for name in _dtypes.SUPPORTED:
            if hasattr(self.xp, name) and dtype == getattr(self.xp, name):
                return name
        return str(dtype).rpartition(".")[2]

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        """The default integer and floating dtypes."""
        integer, floating = (self.xp.asarray(value, device=device) for value in (0, 0.0))
        return self.dtype_name(integer), self.dtype_name(floating)

    def offered(self, dtype: str, device: Any) -> str:
        """`dtype`, or its 32-bit kin on a device with no 64-bit types."""
        if dtype not in _NARROWER or not hasattr(self.xp, "__array_namespace_info__"):
            return dtype
        on_device = self.xp.__array_namespace_info__().dtypes(device=device)
        return dtype if dtype in on_device else _NARROWER[dtype]

    def check_product(self, dtype: str, device: Any) -> None:
        """Refuse a dtype that `device` cannot multiply."""

    def is_weak_scalar(self, array: Array) -> bool:
        return False

    def is_differentiable(self, array: Array) -> bool:
        return self.dtype_name(array) in _dtypes.REALS

    def is_same_view(self, array: Array, view: Array) -> bool:
        """Whether `array` is `view` again, where holding it in its base's place loses something."""
        return False

    def nbytes(self, array: Array) -> int:
        bits = "".join(filter(str.isdigit, self.dtype_name(array))) or "8"
        return int(math.prod(self.shape(array))) * int(bits) // 8

    # Making and rearranging arrays

    def on_device(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        """The context in which calls on `xp` compute on `device`."""
        return contextlib.nullcontext()

    def traced_list_dtype(self, numbers: Any) -> str | None:
        """While a compiler that cannot follow NumPy traces the call: the dtype of nested lists.

        `from_numpy` then gets the lists themselves.
        """
        return None

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        return self.xp.asarray(array, dtype=self.dtype(dtype), device=device)

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=device)

    def arange(self, stop: int, device: Any) -> Array:
        return self.from_numpy(np.arange(stop), self.offered("int64", device), device)

    def astype(self, array: Array, dtype: str) -> Array:
        """`array` itself where it has that dtype already."""
        if self.dtype_name(array) == dtype:
            return array
        with np.errstate(all="ignore"):  # for the libraries that compute with NumPy
            return self.xp.astype(array, self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        """A dense array of the same values, outside any autograd graph; may share memory."""
        return array

    def copy(self, array: Array) -> Array:
        """A C-contiguous copy outside any autograd graph."""
        flat = self.xp.reshape(array, (math.prod(array.shape),))
        return self.xp.reshape(self.xp.asarray(flat, copy=True), array.shape)

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array if self.shape(array) == shape else self.xp.reshape(array, shape)

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else self.xp.permute_dims(array, order)

    def transposed(self, array: Array) -> Array:
        """The last two axes swapped."""
        last = array.ndim - 1
        return self.permute(array, (*range(last - 1), last, last - 1))

    def sum_to(self, array: Array, shape: Shape) -> Array:
        """Sum, in float32 or wider, over the axes along which `shape` was broadcast."""
        padded = (1,) * (array.ndim - len(shape)) + shape
        axes = tuple(axis for axis, length in enumerate(padded) if length != array.shape[axis])
        return self.reshape(self.sum(array, axes), shape)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        """A new array in float32 or wider, also where there are no `axes`."""
        wide = self.astype(array, _dtypes.accumulator(self.dtype_name(array)))
        return self.xp.sum(wide, axis=axes) if axes else wide * 1  # `copy` would detach

    # The linear map

    def route(self, call: LinearCall) -> Route:
        wide = _dtypes.accumulator(call.dtype)

        def run(X: Array, W: Array, b: Any) -> Array:
            X, W = self.astype(X, wide), self.astype(W, wide)
            if len(call.w_shape) > 1 and call.layout == "out_in":
                W = self.transposed(W)
            with np.errstate(all="ignore"):
                Z = self.matmul(X, W)
                if call.b_shape is not None:
                    b = self.reshape(self.astype(b, wide), call.flat_bias_shape)
                if b is not None:
                    Z = Z + (call.number_type(b) if call.bias == "number" else b)
            return self.activated(Z, call.activation, call.dtype)

        return Route("portable", "the array API standard serves this library", run)

    def resolve(
        self, call: LinearCall, route: Route, X: Array, W: Array, b: Any
    ) -> tuple[Route, str]:
        """The route and dtype that `route.run` would end up with for these operands, now."""
        return route, call.dtype

    def matmul(self, A: Array, B: Array) -> Array:
        """``A @ B`` for floating operands that may differ in dtype."""
        dtypes = [self.dtype_name(A), self.dtype_name(B)]
        if dtypes[0] != dtypes[1]:
            dtype = _dtypes.promote(dtypes, [], ("int64", "float64"))
            A, B = self.astype(A, dtype), self.astype(B, dtype)
        return A @ B

    def preactivation_dtype(self, dtype: str) -> str:
        """The dtype in which the routes hold ``X Wᵀ + b`` when they apply an activation."""
        return _dtypes.accumulator(dtype)

    def activated(self, Z: Array, activation: str | None, dtype: str) -> Array:
        """``activation(Z)`` rounded to `dtype`. `Z` is not changed."""
        if activation is not None:
            with np.errstate(all="ignore"):
                Z = activations.apply(self, Z, activation)
        return self.astype(Z, dtype)

    def activation_gradient(self, Z: Array, dY: Array, activation: str) -> Array:
        """``dY * activation'(Z)``, for `Z` and `dY` of one dtype."""
        dtype = self.dtype_name(Z)
        Z, dY = (self.astype(array, _dtypes.accumulator(dtype)) for array in (Z, dY))
        with np.errstate(all="ignore"):
            return self.astype(activations.pull_back(self, Z, dY, activation), dtype)

    def normal_cdf(self, Z: Array) -> Array:
        return activations.normal_cdf(self, Z)

    # Frozen weights

    def to_half(self, W: Array, storage: str) -> Array:
        """`W` rounded to "float16" or "bfloat16", in the smallest dtype that the library has."""
        if hasattr(self.xp, storage):
            return self.astype(W, storage)
        return round_to_half(self, W, storage)

    def from_half(self, values: Array) -> Array:
        """What `to_half` returned, as a floating array."""
        return values

    def arrange(self, compressed: Compressed) -> Weights:
        """A copy of the weights in the form that `frozen_route` reads fastest."""
        return Weights(self, compressed)

    def frozen_route(self, call: LinearCall, weights: Weights) -> Route:
        """Like `route`, with a `run` that takes `weights` in W's place."""
        route = self.route(call._replace(w_dtype=weights.expanded_dtype))
        return route._replace(run=lambda X, weights, b: route.run(X, weights.expanded(), b))

    # Attention

    def attention(self, call: AttentionCall, *operands: Array) -> Array:
        """`operands` are Q, K, V, mask and bias."""
        with np.errstate(all="ignore"):
            return softmax.attention(self, call, *operands)

    def attention_gradients(self, call: AttentionCall, *arguments: Any) -> tuple[Any, ...]:
        """`arguments` are Q, K, V, mask, bias, dY and which of dQ, dK, dV, dbias are wanted."""
        with np.errstate(all="ignore"):
            return softmax.gradients(self, call, *arguments)


_FOR_NAMESPACE: dict[Any, Backend] = {}


def for_namespace(xp: Any) -> Backend:
    """The portable backend of an array API namespace; the same object every time."""
    if xp not in _FOR_NAMESPACE:
        name = getattr(xp, "__name__", type(xp).__name__).partition(".")[0]
        _FOR_NAMESPACE.setdefault(xp, Backend(name, xp))
    return _FOR_NAMESPACE[xp]
