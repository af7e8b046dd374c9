"""The rules that every pullback shares."""

from collections.abc import Iterable
from typing import Any

from . import _dtypes
from ._backends import Backend, backend_of, signature
from ._operands import gather, is_python_number
from ._typing import Array, Shape


def refuse_complex(function: str, dtype: str) -> None:
    if dtype in _dtypes.COMPLEXES:
        raise TypeError(
            f"{function} is not defined for complex operands (the result is {dtype}). Pass real "
            "operands, or use a library with autograd."
        )


def wanted_gradients(
    backend: Backend, operands: dict[str, Any], wrt: Iterable[str] | None
) -> list[bool]:
    """For each of `operands`, whether its gradient exists and `wrt` asks for it."""
    if wrt is None:
        wrt = operands
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    if not all(isinstance(name, str) and name in operands for name in names):
        raise ValueError(f"wrt is {wrt!r}. Valid names: {tuple(operands)}.")
    return [name in names and _has_gradient(backend, operands[name]) for name in operands]


def checked_cotangent(backend: Backend, dY: Any, like: Array, shape: Shape) -> Array:
    """`dY` as an array of the library and device of `like`, with the result's `shape`."""
    usual = signature(like, like, None)
    if usual is not None and usual == signature(like, dY, None):
        return dY  # just like Y, so there is nothing to convert or refuse
    common, _, (_, dY) = gather({"Y": like, "dY": dY})
    if common is not backend_of(like):
        raise TypeError(
            f"dY is a {common.library} array, but Y is a {backend.name} array. Convert dY, or "
            f"pass a {common.library} operand to the forward call."
        )
    if backend.shape(dY) != shape:
        raise ValueError(f"dY has shape {backend.shape(dY)}, but must have Y's shape {shape}.")
    refuse_complex("A pullback", backend.dtype_name(dY))
    return dY


def _has_gradient(backend: Backend, operand: Any) -> bool:
    if operand is None or is_python_number(operand):
        return isinstance(operand, float)
    return backend.is_differentiable(operand)
