"""NumPy's primitives."""

import functools
from typing import Any

import numpy as np

from ..._core import dtypes
from ..._core.library import Library, sampled
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape

# NumPy adds rows one after another; beyond this many, float32 loses too much.
_MOST_TERMS_IN_FLOAT32 = 128


@functools.cache
def _dtype_name(dtype: "np.dtype[Any]") -> str:
    # `dtype.name` costs 2 µs, and calls longdouble float128 or float96.
    if dtype.char in "gG" and dtype.itemsize > (8 if dtype.char == "g" else 16):
        return f"{dtype.type.__name__} ({dtype.name})"
    return dtype.name


class NumPyLike(Library):
    """What NumPy, CuPy and Dask share."""

    has_fixed_defaults = True
    is_standard = False
    has_views = True

    def dtype_name(self, array: Array) -> str:
        return _dtype_name(array.dtype)

    def dtype(self, name: str) -> Any:
        return np.dtype(name)  # "bfloat16" is known wherever an operand has it

    def default_dtypes(self, device: Any) -> tuple[str, str]:
        return _dtype_name(np.dtype(int)), "float64"

    def supported_dtype(self, dtype: str, device: Any) -> str:
        return dtype

    def holder_of(self, half: str, device: Any) -> str:
        return "uint16" if half == "bfloat16" else half  # so that ml_dtypes is not needed

    def permute(self, array: Array, order: tuple[int, ...]) -> Array:
        return array if order == tuple(range(len(order))) else array.transpose(order)


class NumPyLibrary(NumPyLike):
    einsum = staticmethod(np.einsum)

    def adopt(self, argument: str, value: Any) -> Array:
        if type(value) is not np.ndarray:
            # astropy has masked arrays of its own.
            if isinstance(value, np.ma.MaskedArray) or hasattr(type(value), "unmasked"):
                raise TypeError(
                    f"{argument} is a masked array, and the product would ignore its mask. Say "
                    f"what masked entries count as: {argument}.filled(0) or .filled(np.nan)."
                )
            value = np.asarray(value)
        if value.dtype.names is not None:
            raise TypeError(
                f"{argument} has a structured dtype, with the fields {list(value.dtype.names)}, "
                "which is not supported. Select them in the other operands' order, and convert "
                f"with numpy.lib.recfunctions.structured_to_unstructured({argument}[names])."
            )
        return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))

    def signature(self, X: Any, W: Any, b: Any) -> None:
        return None  # the dispatcher signs plain arrays itself

    def stamp(self, array: Array) -> tuple[Any, ...]:
        return (sampled(array),)

    def device(self, array: Array) -> None:
        return None

    def to_numpy(self, array: Array) -> Array:
        return array

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        return np.zeros(shape, dtype)

    def from_numpy(self, array: Array, dtype: str, device: Any) -> Array:
        return self.astype(array, dtype)

    def astype(self, array: Array, dtype: str) -> Array:
        array = np.asarray(array)  # reductions and 0-D arithmetic give scalars
        if _dtype_name(array.dtype) == dtype:
            return array
        with np.errstate(all="ignore"):
            return array.astype(dtype)

    def copy(self, array: Array) -> Array:
        return np.array(self.adopt("array", array), order="C")

    def can_fill(self, like: Array) -> bool:
        return True  # even if `like` itself is read-only

    def reshape(self, array: Array, shape: Shape) -> Array:
        return array.reshape(shape)

    def sum(self, array: Array, axes: tuple[int, ...]) -> Array:
        wide = dtypes.accumulator(self.dtype_name(array))
        terms = 1
        for axis in axes:
            terms *= array.shape[axis]
        total = np.add.reduce(array, axes, wide if terms <= _MOST_TERMS_IN_FLOAT32 else "float64")
        return np.asarray(total)
