"""torch's primitives."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch

from ..._core import dtypes, lengths
from ..._core.indexed import taken_from_range
from ..._core.library import Library, sampling_step
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from . import tracing

PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {getattr(torch, name): name for name in dtypes.SUPPORTED}


class TorchLibrary(Library):
    is_standard = False
    has_views = True
    einsum = staticmethod(torch.einsum)

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        if type(X) not in PLAIN or type(W) not in PLAIN or tracing.is_compiling():
            return None
        try:
            if type(b) in PLAIN:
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
        return not torch.jit.is_tracing()

    def shape(self, array: Array) -> Shape:
        if array.is_nested:
            return _nested_shape(array)
        if not tracing.is_compiling() and torch.jit.is_tracing():
            with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):
                return tuple(lengths.RecordedLength(int(n), n) for n in array.shape)
        return tuple(array.shape)

    def is_fixed(self, length: Any) -> bool:
        # Dynamo presents symbolic lengths as ints.
        return type(length) is int and not torch.compiler.is_dynamo_compiling()

    def surely_equal(self, first: Any, second: Any) -> bool:
        if self.is_fixed(first) and self.is_fixed(second):
            return bool(first == second)
        if lengths.is_recorded(first) or lengths.is_recorded(second):
            return first is second
        # Slow to import, but whatever made a length symbolic has done so.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return bool(statically_known_true(first == second))

    def dtype_name(self, array: Array) -> str:
        dtype = array.dtype
        return _DTYPE_NAMES[dtype] if dtype in _DTYPE_NAMES else str(dtype).rpartition(".")[2]

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return "int64", _DTYPE_NAMES[torch.get_default_dtype()]

    def supported_dtype(self, dtype: str, device: Any) -> str:
        if device.type == "mps":
            return {"float64": "float32", "complex128": "complex64"}.get(dtype, dtype)
        return dtype

    def check_product(self, dtype: str, device: Any) -> None:
        if device.type == "cuda" and dtype in dtypes.INTEGERS:
            raise TypeError(
                f"The operands are integers, and torch cannot multiply {dtype} on {device}. Cast "
                "one of them to a floating dtype: float64 is exact up to 2**53."
            )

    def product_dtype(self, dtype: str, device: Any) -> str:
        kind = device.type
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        if casts and dtype in (*dtypes.HALVES, "float32"):
            return _DTYPE_NAMES[torch.get_autocast_dtype(kind)]
        return dtype

    def preactivation_dtype(self, dtype: str) -> str:
        return dtype

    def is_dense(self, array: Array) -> bool:
        if not isinstance(array, torch.Tensor):
            return True
        return array.layout == torch.strided and not (array.is_nested or _is_distributed(array))

    def is_same_view(self, array: Array, view: Array) -> bool:
        # A view of a Parameter made under no_grad would never receive a gradient.
        return bool(
            isinstance(array, torch.Tensor)
            and array._base is not None
            and array._base is view._base
            and _view_of_base(array) == _view_of_base(view)
        )

    def stamp(self, array: Array) -> tuple[Any, ...]:
        """Samples too, where they are at hand: `W.data -= g` counts no version."""
        if tracing.is_compiling() or torch.jit.is_tracing():
            return ()
        version = None if array.is_inference() else array._version
        if not (self.is_at_hand(array) and self.is_dense(array)):
            return (version,)
        plain, size = array.detach(), array.numel()
        step = sampling_step(size)
        if plain.is_contiguous():
            return version, plain.as_strided((size // step,), (step,)).tolist()
        return version, plain.take(torch.arange(0, size, step, device="cpu")).tolist()

    def checked(self, index: Array, count: int, check: Any) -> Array:
        return taken_from_range(self, index, count)

    def computing(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def expanded_at_once(self, device: Any) -> int:
        # Each run costs a GPU launches, and a compiler nodes in its graph.
        is_dear = device.type != "cpu" or tracing.is_compiling()
        return 1 << 22 if is_dear else super().expanded_at_once(device)

    def can_read(self, array: Array) -> bool:
        if tracing.is_compiling() or torch.jit.is_tracing() or type(array) not in PLAIN:
            return False
        # No public call sees `vmap` or `make_fx`.
        is_batched = torch._C._functorch.is_functorch_wrapped_tensor(array)
        return not (array.is_meta or is_batched or torch._C._len_torch_dispatch_stack())

    def is_at_hand(self, array: Array) -> bool:
        is_readable = self.can_read(array) and array.is_cpu
        return is_readable and not torch._C._are_functorch_transforms_active()

    def is_static(self, length: Any) -> bool:
        if not torch.compiler.is_dynamo_compiling():
            return type(length) is int and not torch.jit.is_tracing()
        # To torch.compile a symbolic length passes for an int.
        from torch.fx.experimental.symbolic_shapes import has_static_value

        return bool(has_static_value(length))

    def traced_list_dtype(self, numbers: Any) -> str | None:
        return self.dtype_name(torch.tensor(numbers)) if tracing.is_compiling() else None

    def to_numpy(self, array: Array) -> Array:
        if type(array) in PLAIN:
            return array.numpy(force=True)
        # A subclass may have no memory of its own, and then only an operation reaches its values.
        plain = torch.empty(array.shape, dtype=array.dtype, device="cpu")
        try:
            plain.copy_((array.full_tensor() if hasattr(array, "full_tensor") else array).detach())
        except (AttributeError, RuntimeError, ValueError) as error:
            raise NotImplementedError(f"{type(array).__name__} gives no plain copy") from error
        return plain.numpy()

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        if not isinstance(array, np.ndarray):
            return torch.tensor(array, dtype=self.dtype(dtype), device=device)
        if not tracing.is_compiling() and array.dtype.kind == "V":
            array = array.astype(np.float32)  # torch does not know ml_dtypes' bfloat16
        # The copy is writable and has positive strides, as torch needs.
        host = torch.from_numpy(np.array(array, order="C"))
        return host.to(device=device, dtype=self.dtype(dtype))

    def constant(self, table: tuple[Any, ...], dtype: str, like: Array) -> Array:
        if tracing.is_compiling() or torch.jit.is_tracing() or type(like) not in PLAIN:
            return super().constant(table, dtype, like)
        return _uploaded(table, self.dtype(dtype), like.device)

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        return torch.zeros(live_shape(shape), dtype=self.dtype(dtype), device=device)

    def zeros_from(self, operands: Sequence[Array], shape: Shape, dtype: str, device: Any) -> Array:
        reached = [a for a in operands if a is not None and a.is_floating_point()]
        zero = sum([a[..., :0].sum() for a in reached], self.zeros((), dtype, device))
        return self.astype(zero.expand(live_shape(shape)).clone(), dtype)

    def arange(self, stop: int, device: Any) -> Array:
        return torch.arange(lengths.live(stop), device=device)

    def astype(self, array: Array, dtype: str) -> Array:
        return array if array.dtype == self.dtype(dtype) else array.to(self.dtype(dtype))

    def detached(self, array: Array) -> Array:
        return array.detach() if array.layout == torch.strided else array.detach().to_dense()

    def dequantized(self, array: Array) -> Array:
        if type(array) in PLAIN:
            return array
        # A subclass's own methods, not the built-in one. torchao's NF4 has only the second name.
        for name in ("dequantize", "get_original_weight"):
            if inspect.ismethod(method := getattr(array, name, None)):
                # SmoothQuant and AWQ keep a factor for each input apart, and apply it to X.
                factors, plain = getattr(array, "act_pre_scale", None), method()
                return (plain if factors is None else plain * factors).to(array.dtype)
        return array

    def copy(self, array: Array) -> Array:
        return self.detached(array).clone(memory_format=torch.contiguous_format)

    def can_fill(self, like: Array) -> bool:
        return type(like) in PLAIN and not like.is_meta

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array if has_shape(self, array, shape) else array.reshape(live_shape(shape))

    # Autograd would make an array of the whole's size for each slice.

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        return tuple(array.split(lengths))

    def unstack(self, array: Array) -> Sequence[Array]:
        return tuple(array.unbind())

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else array.permute(order)

    def sum_to(self, array: Array, shape: Shape) -> Array:
        own = self.shape(array)
        padded = (1,) * (len(own) - len(shape)) + tuple(shape)
        split: list[Any] = []
        axes: list[int] = []
        for length, kept in zip(own, padded, strict=True):
            if lengths.may_broadcast_later(length, kept):
                # As (kept, rest), which is right both where `kept` stays 1 and where it grows.
                split += [kept, length // kept]
                axes.append(len(split) - 1)
                continue
            split.append(length)
            if self.surely_equal(kept, 1) or kept != length:
                axes.append(len(split) - 1)
        if len(split) > len(own):
            array = self.reshape(array, tuple(split))
        return self.reshape(self.sum(array, tuple(axes)), shape)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        wide = self.astype(array, dtypes.accumulator(self.dtype_name(array)))
        return wide.sum(axes) if axes else wide * 1


LIBRARY = TorchLibrary("torch", xp)


def has_shape(library: Library, array: Array, shape: Shape) -> bool:
    """Whether it surely has, whatever a tracer makes of the lengths."""
    if tracing.is_compiling():
        return False  # asking takes long, and the compiler drops a reshape that does nothing
    own = library.shape(array)
    if set(map(type, (*own, *shape))) == {int}:
        return own == shape
    return len(own) == len(shape) and all(
        library.surely_equal(a, b) for a, b in zip(own, shape, strict=True)
    )


def live_shape(shape: Shape) -> list[Any]:
    return [lengths.live(length) for length in shape]


@functools.cache
def _uploaded(table: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Array:
    """A plain tensor, whichever mode or transform the first call ran under."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        return torch.tensor(table, dtype=dtype, device=device)


def _is_distributed(array: Array) -> bool:
    return hasattr(type(array), "device_mesh")


def _view_of_base(view: Array) -> tuple[Any, ...]:
    geometry = view.shape, view.stride(), view.storage_offset()
    return *geometry, view.dtype, view.is_conj(), view.is_neg()


def _nested_shape(array: Array) -> Shape:
    if array.layout != torch.strided:
        return tuple(array.shape)
    parts = [part.shape for part in array.unbind()]
    columns = zip(*parts, strict=True)
    return (len(parts), *(column[0] if len(set(column)) == 1 else None for column in columns))
