"""The adapter's interface: array primitives, spelled as the array API standard has them.

A backend subclasses `Library` where its library spells one differently. Operations on whole
calls do not belong here: they are routes.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import array_api_compat
import numpy as np

from . import dtypes, views
from .typing import Array, Namespace, OptionalArray, OwnArray, Shape

_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32"}
_DLPACK_CPU = 1
_SAMPLES = 64


def sampling_step(size: int) -> int:
    """It shares no factor with the size, so the samples lie in many rows and many columns."""
    step = size // _SAMPLES or 1
    while size and math.gcd(step, size) > 1:
        step += 1
    return step


def sampled(array: OwnArray) -> bytes:
    is_small = array.size <= _SAMPLES**2
    return bytes((array if is_small else array.flat[:: sampling_step(array.size)]).tobytes())


class Library:
    """One array library. Dtypes cross this interface as names, such as "float32"."""

    accepts_numpy = False  # whether NumPy operands may accompany this library's
    has_fixed_defaults = False  # whether users cannot change the default dtypes
    is_dense_in_memory = True  # False where no call can take the definition as it stands
    is_standard = True  # False where operands of the result's dtype may still need converting
    is_lazy = False  # whether an operation only adds to a graph, which is computed later
    pickles_float64 = True  # False where such an array comes back as float32
    has_views = False  # whether `reinterpret` works
    einsum: Any = None  # the library's own, where it beats a batch of tiny matrix products

    def __init__(self, name: str, xp: Namespace | None = None, title: str | None = None) -> None:
        self.name = name
        self.title = title or name  # what messages call its arrays
        self._xp = xp

    @property
    def xp(self) -> Namespace:
        """The array API namespace. NumPy's is slow to import, so it waits until it is needed."""
        if self._xp is None:
            self._xp = array_api_compat.array_namespace(self.zeros((0,), "float32", None))
        return self._xp

    # Describing operands

    def adopt(self, argument: str, value: Any) -> OwnArray:
        """`value` in the form that the routes take, or a refusal."""
        return value

    def signature(self, X: Any, W: Any, b: Any) -> Hashable | None:
        """A key under which the plan for these operands may be cached, or None.

        Its only tuples are shapes.
        """
        kind: Any = type(X)
        if type(W) is not kind:
            return None
        own: Any = kind, X.shape, X.dtype, self.device(X), W.shape, W.dtype, self.device(W)
        own += (b.shape, b.dtype, self.device(b)) if type(b) is kind else (type(b),)
        return cast("Hashable", own)

    def may_cache(self) -> bool:
        """False while a tracer makes shapes symbolic."""
        return True

    def shape(self, array: Array) -> Shape:
        return tuple(array.shape)

    def is_fixed(self, length: Any) -> bool:
        """False where a tracer may give `length` another value later."""
        return type(length) is int

    def surely_equal(self, first: Any, second: Any) -> bool:
        """Whether two lengths are equal whatever a tracer gives them. Asking constrains neither."""
        return bool(first == second)

    def device(self, array: Array) -> Any:
        """None where the array goes with any device."""
        return getattr(array, "device", None)

    def reported(self, shape: Shape) -> Shape:
        """A shape that was worked out from those of `shape`, as the library itself spells it."""
        return shape

    def is_dense(self, array: Array) -> bool:
        return True

    def is_weak_scalar(self, array: Array) -> bool:
        return False

    def is_differentiable(self, array: Array) -> bool:
        return self.dtype_name(array) in dtypes.REALS

    def is_same_view(self, array: Array, view: Array) -> bool:
        """Whether `array` is `view` again, where holding it in its base's place loses something."""
        return views.have_one_base(array, view)

    def stamp(self, array: OwnArray) -> tuple[Any, ...]:
        """Facts that an update in place would most likely change, if they cost next to nothing."""
        try:
            is_on_cpu = self.is_at_hand(array) and array.__dlpack_device__()[0] == _DLPACK_CPU
            return (sampled(np.from_dlpack(array)),) if is_on_cpu else ()
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            return ()  # the standard lets a library refuse

    def pinned(self, array: OwnArray) -> OwnArray:
        """What keeps these values when `array` is updated, if that is free; else `array`."""
        return array

    def can_read(self, array: Array) -> bool:
        """Whether it has values now: a traced or a lazy array has none."""
        return True

    def is_at_hand(self, array: Array) -> bool:
        """Whether reading its values neither waits for a device nor computes anything."""
        return not self.is_lazy and self.can_read(array)

    def is_static(self, length: Any) -> bool:
        """False for a length that is unknown or symbolic."""
        return type(length) is int

    def checked(self, index: Array, count: int, check: Callable[[Any, Array], None]) -> Array:
        """An `index` that is not at hand, which fails when computed unless it is below `count`.

        ``check(library, index)`` raises our own error for an index whose values can be read.
        """
        check(self, index)
        return index

    def integers(self, vector: Array) -> list[int]:
        """The values of a short array, on the host."""
        if hasattr(vector, "tolist"):
            return list(vector.tolist())
        return [int(vector[index]) for index in range(vector.shape[0])]

    # Dtypes

    def dtype_name(self, array: Array) -> str:
        dtype = array.dtype
        if isinstance(dtype, np.dtype):
            return dtype.name
        for name in dtypes.SUPPORTED:
            if hasattr(self.xp, name) and dtype == getattr(self.xp, name):
                return name
        return str(dtype).rpartition(".")[2]

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def itemsize(self, dtype: str) -> int:
        return int("".join(filter(str.isdigit, dtype)) or "8") // 8

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        """The default integer and floating dtypes."""
        integer, floating = (self.xp.asarray(value, device=device) for value in (0, 0.0))
        return self.dtype_name(integer), self.dtype_name(floating)

    def supported_dtype(self, dtype: str, device: Any) -> str:
        """`dtype`, or its 32-bit kin on a device with no 64-bit types."""
        if dtype not in _NARROWER or not hasattr(self.xp, "__array_namespace_info__"):
            return dtype
        info: Any = self.xp.__array_namespace_info__()
        return dtype if dtype in info.dtypes(device=device, kind=None) else _NARROWER[dtype]

    def check_product(self, dtype: str, device: Any) -> None:
        """Refuse a dtype that `device` cannot multiply."""

    def product_dtype(self, dtype: str, device: Any) -> str:
        """The dtype that a product of `dtype` has right now, which a library's mode may change."""
        return dtype

    def preactivation_dtype(self, dtype: str) -> str:
        """The dtype in which the library's own product hands ``X Wᵀ + b`` to an activation."""
        return dtypes.accumulator(dtype)

    def narrowed(self, dZ: Array, dtype: str) -> tuple[Array, OptionalArray]:
        """A wide gradient, rounded if that speeds up its products with operands of `dtype`.

        With it comes a 0-D factor for those products, or None.
        """
        return dZ, None

    def holder_of(self, half: str, device: Any) -> str:
        """The smallest dtype that holds "float16" or "bfloat16" values. uint16 holds their bits."""
        return half if hasattr(self.xp, half) else "float32"

    # Making and rearranging arrays

    def computing(self, device: Any) -> contextlib.AbstractContextManager[Any]:
        """The context in which calls on `xp` compute on `device`, and do not warn."""
        return np.errstate(all="ignore")  # many libraries compute with NumPy

    def expanded_at_once(self, device: Any) -> int:
        """The most frozen weights that a call holds decoded. These stay in a CPU's cache."""
        return 1 << 19

    def traced_list_dtype(self, numbers: Any) -> str | None:
        """While a compiler that cannot follow NumPy traces the call: the dtype of nested lists.

        `from_numpy` then gets the lists themselves.
        """
        return None

    def from_numpy(self, array: OwnArray, dtype: str, device: Any) -> Array:
        return self.xp.asarray(array, dtype=self.dtype(dtype), device=device)

    def to_numpy(self, array: Array) -> OwnArray:
        """Its values on the host, for a dtype that NumPy has. They may share its memory."""
        own: OwnArray = array
        return np.from_dlpack(own)

    def constant(self, table: tuple[Any, ...], dtype: str, like: Array) -> Array:
        """`table` on the device of `like`. Not to be changed: it may be kept for the next call."""
        return self.from_numpy(table, dtype, self.device(like))

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        return self.xp.zeros(shape, dtype=self.dtype(dtype), device=device)

    def zeros_from(
        self, operands: Sequence[OptionalArray], shape: Shape, dtype: str, device: Any
    ) -> Array:
        """Zeros as a result of `operands`, for an autograd that must reach them through it."""
        return self.zeros(shape, dtype, device)

    def arange(self, stop: int, device: Any) -> Array:
        return self.from_numpy(np.arange(stop), self.supported_dtype("int64", device), device)

    def astype(self, array: Array, dtype: str) -> Array:
        """`array` itself where it has that dtype already."""
        if self.dtype_name(array) == dtype:
            return array
        with np.errstate(all="ignore"):
            return self.xp.astype(array, self.dtype(dtype))

    def reinterpret(self, array: Array, dtype: str) -> Array:
        """The same bytes as another dtype. For one of another size, `array` must be contiguous."""
        own: OwnArray = array  # the standard has no view
        viewed: Array = own.view(self.dtype(dtype))
        return viewed

    def settled(self, array: Array) -> Array:
        """The same values, which a compiler is to compute once instead of at every use."""
        return array

    def detached(self, array: Array) -> Array:
        """An array of the same values, outside any autograd graph; may share memory."""
        return array

    def dequantized(self, array: Array) -> Array:
        """Plain weights in place of another package's quantized ones, which can only multiply."""
        return array

    def copy(self, array: Array) -> Array:
        """A dense, C-contiguous copy outside any autograd graph."""
        flat = self.xp.reshape(array, (math.prod(array.shape),))
        return self.xp.reshape(self.xp.asarray(flat, copy=True), array.shape)

    def rows(self, matrix: Array, rows: slice | None) -> Array:
        """Some rows, or all, as a dense array outside any autograd graph; may share memory."""
        matrix = self.detached(matrix)
        return matrix if rows is None else matrix[rows, :]

    def can_fill(self, like: Array) -> bool:
        """Whether `fill_rows` works, with no copy, on new arrays of this one's kind."""
        return not self.is_lazy and bool(array_api_compat.is_writeable_array(like))

    def fill_rows(self, matrix: Array, start: int, block: Array) -> Array:
        """`matrix`, which is used up, with `block` as its rows from `start` on."""
        matrix[start : start + block.shape[0], :] = block
        return matrix

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array if self.shape(array) == shape else self.xp.reshape(array, shape)

    def split(self, array: Array, lengths: list[int]) -> Sequence[Array]:
        """Consecutive runs of the first axis."""
        ends = itertools.accumulate(lengths)
        return [array[end - length : end, ...] for end, length in zip(ends, lengths, strict=True)]

    def unstack(self, array: Array) -> Sequence[Array]:
        return [array[position, ...] for position in range(array.shape[0])]

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else self.xp.permute_dims(array, order)

    def transposed(self, array: Array) -> Array:
        """The last two axes swapped."""
        last = array.ndim - 1
        return self.permute(array, (*range(last - 1), last, last - 1))

    def tied(self, base: OwnArray, there: views.Change, back: views.Change) -> OwnArray:
        """``there(base)``, such that a write to it reaches `base`. `back` undoes `there`."""
        return there(base)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        """A new array in float32 or wider, also where there are no `axes`."""
        wide = self.astype(array, dtypes.accumulator(self.dtype_name(array)))
        return self.xp.sum(wide, axis=axes) if axes else wide * 1  # `copy` would detach

    def sum_to(self, array: Array, shape: Shape) -> Array:
        """Sum, in float32 or wider, over the axes along which `shape` was broadcast."""
        padded, own = (1,) * (array.ndim - len(shape)) + shape, self.shape(array)
        axes = tuple(axis for axis, length in enumerate(padded) if length != own[axis])
        return self.reshape(self.sum(array, axes), shape)
