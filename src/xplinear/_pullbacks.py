"""The rules that every pullback shares."""

from collections.abc import Iterable
from typing import Any

from . import _dtypes
from ._backends import Backend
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
    names = list(operands) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
    if any(name not in operands for name in names):
        raise ValueError(f"wrt is {wrt!r}. Valid names: {tuple(operands)}.")
    return [name in names and _has_gradient(backend, operands[name]) for name in operands]


def checked_cotangent(backend: Backend, dY: Any, like: Array, shape: Shape) -> Array:
    """`dY` as an array of the library and device of `like`, with the result's `shape`."""
    dY = gather({"Y": like, "dY": dY}).arrays[1]
    if backend.shape(dY) != shape:
        raise ValueError(f"dY has shape {backend.shape(dY)}, but must have Y's shape {shape}.")
    refuse_complex("A pullback", backend.dtype_name(dY))
    return dY


def _has_gradient(backend: Backend, operand: Any) -> bool:
    if operand is None or is_python_number(operand):
        return isinstance(operand, float)
    return backend.is_differentiable(operand)
