"""The rules that every pullback shares."""

from collections.abc import Callable, Iterable
from typing import Any

from .._core import dtypes
from .._core.calls import ActivationCall, LinearCall
from .._core.library import Library
from .._core.routes import Backend
from .._core.typing import Array, OwnArray, Pullback, Shape
from .._dispatch import backend_of, signature
from .cache import routed
from .inputs import labels
from .inputs.operands import gather, is_python_number


def refuse_complex(function: str, dtype: str) -> None:
    if dtype in dtypes.COMPLEXES:
        raise TypeError(
            f"{function} is not defined for complex operands (the result is {dtype}). Pass real "
            "operands, or use a library with autograd."
        )


class Kept:
    """The operands that a pullback reads later. It is refused if they were updated meanwhile."""

    def __init__(self, **operands: Any) -> None:
        self.arrays: list[Any] = []
        self._stamps: dict[str, tuple[Library, Array, tuple[Any, ...]]] = {}
        for name, array in operands.items():
            if (owner := backend_of(array)) is not None:
                array = owner.library.pinned(array)  # noqa: PLW2901
                self._stamps[name] = owner.library, array, owner.library.stamp(array)
            self.arrays.append(array)

    def check(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._stamps:
                continue
            library, array, stamp = self._stamps[name]
            # A tracer may hide facts now, and NaN equals NaN only as text.
            pairs = zip(stamp, library.stamp(array), strict=False)
            if any(old != new and repr(old) != repr(new) for old, new in pairs):
                raise RuntimeError(
                    f"{name} was updated in place after the forward call, so the gradients would "
                    f"be wrong. Call the pullback before the update, or pass a copy of {name}."
                )


def product_vjp(
    backend: Backend,
    call: LinearCall,
    Z: Array,
    operands: dict[str, Any],
    kept: Kept,
    gradients: Callable[[Array, tuple[str, ...]], tuple[Any, ...]],
) -> tuple[Array, Pullback]:
    """Y and its pullback, from Z before the activation and ``gradients(dZ, wanted)``.

    `operands` are X, W and b. Z is kept, so the caller is free to change Y.
    """
    library, name, Y = backend.library, call.activation, Z
    if name is not None:
        wide = library.preactivation_dtype(call.dtype)
        Y = routed(backend, ActivationCall(name, wide, call.dtype, call.device), Z).run(Z, None)
        pull_back = routed(backend, ActivationCall(name, wide, wide, call.device, True), Z).run

    def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        wanted = wanted_gradients(library, operands, wrt)
        dZ = checked_cotangent(library, dY, Y, call.shape)
        if not wanted:
            return None, None, None
        kept.check(["index", *(read for own, read in (("X", "W"), ("W", "X")) if own in wanted)])
        if name is not None:
            dZ = pull_back(Z, library.astype(dZ, library.dtype_name(Z)))
        elif library.dtype_name(dZ) != call.dtype:
            dZ = library.astype(dZ, dtypes.accumulator(call.dtype))
        return gradients(dZ, wanted)

    return Y, pullback


def wanted_gradients(
    library: Library, operands: dict[str, Any], wrt: Iterable[str] | None
) -> tuple[str, ...]:
    """The names of those `operands` whose gradient exists, and which `wrt` asks for."""
    if wrt is None:
        wrt = operands
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    if not all(isinstance(name, str) and name in operands for name in names):
        raise ValueError(f"wrt is {wrt!r}. Valid names: {tuple(operands)}.")
    return tuple(n for n in operands if n in names and _has_gradient(library, operands[n]))


def checked_cotangent(library: Library, dY: Any, like: Array, shape: Shape) -> OwnArray:
    """`dY` as an array of the library and device of `like`, with the result's `shape`."""
    usual = signature(like, like, None) if library.may_cache() else None
    if usual is not None and usual == signature(like, dY, None):
        return dY  # just like Y, so there is nothing to convert or refuse
    common, _, (_, dY) = gather({"Y": like, "dY": dY})
    if common is not backend_of(like):
        title = common.library.title
        raise TypeError(
            f"dY is a {title} array, but Y is a {library.name} array. Convert dY, or pass a "
            f"{title} operand to the forward call."
        )
    if library.shape(dY) != shape:
        raise ValueError(f"dY has shape {library.shape(dY)}, but must have Y's shape {shape}.")
    refuse_complex("A pullback", library.dtype_name(dY))
    return dY


def minding_labels(
    pullback: Pullback, given: Iterable[Any], terms: Callable[[], list[labels.Term]]
) -> Pullback:
    """`pullback`, which compares the labels of dY with those of the `given` operands, if any."""
    if not any(labels.may_have_labels(operand) for operand in given):
        return pullback

    def checked(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
        labels.check_cotangent(terms(), dY)
        return pullback(dY, wrt=wrt)

    return checked


def _has_gradient(library: Library, operand: Any) -> bool:
    if operand is None or is_python_number(operand):
        return isinstance(operand, float)
    return library.is_differentiable(operand)
