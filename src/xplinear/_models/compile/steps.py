"""The steps of a program, on strided views whose lengths may be symbolic."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .nodes import value_of

# An int, or a sympy expression. Comparing those, unlike torch's SymInt, adds no guard.
Length = Any
NORMS = "layer_norm", "rms_norm"
_FUNCTIONS = {"FloorDiv": operator.floordiv, "Max": max, "Min": min}


def plain(length: Any) -> Length:
    """In a form that equal lengths share."""
    if isinstance(length, torch.SymInt):
        length = length.node.expr
    if isinstance(length, int):
        return length
    return int(length) if length.is_Integer else length.expand()


def is_computable(length: Length, symbols: Collection[Any]) -> bool:
    if isinstance(length, int) or length.is_Integer or length in symbols:
        return True
    is_power = length.is_Pow and length.exp.is_Integer and length.exp > 0
    is_known = length.is_Add or length.is_Mul or is_power or type(length).__name__ in _FUNCTIONS
    return is_known and all(is_computable(each, symbols) for each in length.args)


def function_of(symbols: Sequence[Any], lengths: Any) -> Callable[..., Any]:
    """From the symbols' values to those of a length, or of a tuple of them."""
    function: Callable[..., Any] = sympy.lambdify(symbols, lengths, [_FUNCTIONS], docstring_limit=0)
    return function


def dtype_name(dtype: torch.dtype) -> str:
    """The kernel lacks the types of packed weights and of indices, and needs only their sizes."""
    name = str(dtype).removeprefix("torch.")
    return {"uint8": "int8", "int64": "float64"}.get(name, name)


class View(NamedTuple):
    """Of the memory of the node `base`, in elements. An axis of length 1 has a stride of 0."""

    base: fx.Node
    dtype: torch.dtype
    shape: tuple[Length, ...]
    strides: tuple[Length, ...]
    offset: Length = 0
    # Where padding is skipped: the axes to narrow to one sequence, and whether sequences adjoin.
    batch_axes: tuple[int, ...] = ()
    position_axes: tuple[int, ...] = ()
    is_packed: bool = False

    @staticmethod
    def of(node: fx.Node) -> "View":
        value = value_of(node)
        return View(node, value.dtype, (), ()).laid_out(value.shape, value.stride())

    def laid_out(self, shape: Sequence[Any], strides: Sequence[Any] | None = None) -> "View":
        """The same memory under other axes, which without strides are C-contiguous."""
        shape = tuple(map(plain, shape))
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        pairs = zip(shape, strides, strict=True)
        return self._replace(
            shape=shape, strides=tuple(0 if n == 1 else plain(s) for n, s in pairs)
        )

    @property
    def size(self) -> Length:
        return plain(math.prod(self.shape))

    @property
    def is_contiguous(self) -> bool:
        return self == self.laid_out(self.shape)


@dataclass(eq=False)
class Step:
    """As `Step` in the kernel's `ops/prepared/program.hpp`, which lists each function's operands.

    An operand is a view, None, or a number: a float, or the node that gives it.
    """

    function: str
    operands: list[Any]
    results: list[View]
    operations: list[dict[str, Any]] = field(default_factory=list)  # options, but for the dtypes
    numbers: list[Any] = field(default_factory=list)
    is_gated: bool = False
    by_sequence: bool = False
    mask: fx.Node | None = None  # what hides an attention's keys

    def reads(self) -> Iterator[View]:
        return (each for each in self.operands if isinstance(each, View))
