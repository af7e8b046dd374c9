"""ndonnx: the definitions, on arrays whose lengths may be known only when the model runs."""

import itertools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import ndonnx

from .._core import views
from .._core.indexed import taken_from_range
from .._core.library import Library
from .._core.routes import Backend
from .._core.typing import OwnArray as Array
from .._core.typing import Shape


def _arithmetic(operation: Callable[[Any, Any], Any], *, swapped: bool = False) -> Any:
    def method(length: "Length", other: Any) -> Any:
        def value() -> Array:
            pair = _value(length), _value(other)
            return operation(*(pair[::-1] if swapped else pair))

        return value() if isinstance(other, ndonnx.Array) else Length(value)

    return method


class Length:
    """A length that is unknown while the model is built. `value()` gives it as a 0-D array."""

    def __init__(self, value: Callable[[], Array], name: str | None = None) -> None:
        self.value, self.name = value, name

    def __eq__(self, other: object) -> bool:
        """Only the names that the caller gave can tell two apart. The runtime checks the rest."""
        if isinstance(other, Length):
            return self.name is None or other.name is None or self.name == other.name
        return other is None  # as ndonnx itself spells an unknown length

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return repr(self.name)

    def _refuse(self, *_: object) -> NoReturn:
        raise ValueError(
            "An axis of features or heads has an unknown length, where a known one is needed. "
            "Give it as an integer in ndonnx.argument, or reshape the array."
        )

    __lt__ = __le__ = __gt__ = __ge__ = __index__ = __float__ = _refuse
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv)


def _value(length: Any) -> Any:
    return length.value() if isinstance(length, Length) else length


def _is_known(shape: Shape) -> bool:
    return all(isinstance(length, int) for length in shape)


def _as_array(shape: Shape) -> Array:
    return ndonnx.stack([ndonnx.asarray(_value(length), dtype=ndonnx.int64) for length in shape])


def _declared(array: Array, shape: Shape) -> Array:
    """`array`, which has `shape`, with the known lengths that ONNX's inference lost."""
    if _is_known(shape):
        return array if array.shape == shape else ndonnx.reshape(array, shape)
    for axis, length in enumerate(shape):
        if length in (0, 1) and array.shape[axis] is None:
            array = ndonnx.take(array, ndonnx.zeros(length, dtype=ndonnx.int64), axis=axis)
    # ONNX's Expand broadcasts both ways, so a 1 leaves an axis as it is.
    return ndonnx.broadcast_to(array, tuple(n if isinstance(n, int) else 1 for n in shape))


class _Namespace:
    def __getattr__(self, name: str) -> Any:
        return getattr(ndonnx, name)

    def matmul(self, A: Array, B: Array) -> Array:
        """Its result would have no known length, and the next layer needs that of its features."""
        pairs = itertools.zip_longest(A.shape[-3::-1], B.shape[-3::-1], fillvalue=1)
        batch = [b if a == 1 or (a is None and b != 1) else a for a, b in pairs]
        columns = B.shape[-1:] if B.ndim > 1 else ()
        return _declared(A @ B, (*batch[::-1], *A.shape[-2:-1], *columns))


class NdonnxLibrary(Library):
    is_lazy = True

    def shape(self, array: Array) -> Shape:
        if None not in array.shape:
            return tuple(array.shape)

        def unknown(axis: int) -> Length:
            name = array.unwrap_spox().unwrap_tensor().shape[axis]
            is_given = isinstance(name, str) and not name.startswith("unk__")
            return Length(lambda: array.dynamic_shape[axis], name if is_given else None)

        return tuple(unknown(axis) if n is None else n for axis, n in enumerate(array.shape))

    def signature(self, X: Any, W: Any, b: Any) -> None:
        return None  # an unknown length refers to its array

    def pinned(self, array: Array) -> Array:
        return array.copy()  # of the graph's handle

    def tied(self, base: Array, there: views.Change, back: views.Change) -> Array:
        return views.tied(base, there, back)

    def checked(self, index: Array, count: int, check: Any) -> Array:
        return taken_from_range(self, index, count)

    def reported(self, shape: Shape) -> Shape:
        return tuple(None if isinstance(length, Length) else length for length in shape)

    def to_numpy(self, array: Array) -> Array:
        return array.unwrap_numpy()

    def zeros(self, shape: Shape, dtype: str, device: Any) -> Array:
        if _is_known(shape):
            return super().zeros(shape, dtype, device)
        zero = super().zeros((), dtype, device)
        return _declared(ndonnx.broadcast_to(zero, _as_array(shape)), shape)

    def arange(self, stop: Any, device: Any) -> Array:
        return ndonnx.arange(_value(stop), dtype=ndonnx.int64)

    def copy(self, array: Array) -> Array:
        return array.copy()

    def reshape(self, array: Array, shape: Shape) -> Array:
        if _is_known(shape):
            return super().reshape(array, shape)
        return _declared(ndonnx.reshape(array, _as_array(shape)), shape)


BACKEND = Backend(NdonnxLibrary("ndonnx", _Namespace()), {})
