"""Checked descriptions of calls: what the rules hand to a backend, and what it hands back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import _dtypes
from ._typing import Array, Shape


class LinearCall(NamedTuple):
    """``activation(X Wᵀ + b)`` with every rule applied. Dtypes are names, such as "float32".

    A `w_shape` of more than two axes is a batched product: X is (batch..., d, n) and W is
    (batch..., m, n), with equal batch axes.
    """

    x_shape: Shape
    w_shape: Shape
    b_shape: Shape | None  # None where b is absent or a Python number
    x_dtype: str
    w_dtype: str
    b_dtype: str | None  # None where b_shape is
    bias: str  # "none", "number", "scalar" (one element), "vector" (m) or "residual"
    activation: str | None
    layout: str
    n: int
    m: int  # 1 for a 1-D W
    shape: Shape
    dtype: str
    device: Any

    @property
    def rows(self) -> int | None:
        """The number of samples, or None where a length is unknown."""
        count = 1
        for length in self.x_shape[:-1]:
            if length is None:
                return None
            count *= length
        return count

    @property
    def number_type(self) -> type:
        """What a Python number b is added as: libraries refuse a bool, or an int beyond theirs."""
        if self.dtype in _dtypes.INTEGERS:
            return int
        return complex if self.dtype in _dtypes.COMPLEXES else float

    @property
    def batch_ndim(self) -> int:
        return max(len(self.w_shape) - 2, 0)

    @property
    def flat_bias_shape(self) -> Shape:
        """The shape in which an array b broadcasts against the result without enlarging it."""
        if self.bias == "residual":
            return self.b_shape or ()
        return (self.m,) if self.bias == "vector" else ()


class AttentionCall(NamedTuple):
    """``softmax(Q Kᵀ · scale + bias) V`` with every rule applied."""

    leading: Shape  # the result's axes before (L, E)
    queries: int  # L
    keys: int  # S
    depth: int  # D
    value_depth: int  # E
    group: int  # query heads for each head of K and V; 1 where they broadcast
    diagonal: int | None  # query i sees key j where j <= i + diagonal; None where not causal
    scale: float
    dtype: str
    device: Any

    @property
    def shape(self) -> Shape:
        return (*self.leading, self.queries, self.value_depth)


class Route(NamedTuple):
    """One way to compute a `LinearCall`: ``run(X, W, b)``."""

    name: str
    reason: str
    run: Callable[[Array, Any, Any], Array]
