"""Checked descriptions of calls. A record's type names the operation that its routes compute."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

from . import dtypes
from .typing import Array, OptionalArray, OwnArray, Shape
from .weights import Arrangement, Parts, PerInput

TURNED = {"out_in": "in_out", "in_out": "out_in"}


def features(w: Shape, layout: str) -> tuple[int, int]:
    """(n, m): the numbers of inputs and outputs of a W of shape `w`."""
    if len(w) == 1:
        return w[0], 1
    return (w[-1], w[-2]) if layout == "out_in" else (w[-2], w[-1])


def result_shape(x: Shape, w: Shape, layout: str) -> Shape:
    return x[:-1] if len(w) == 1 else (*x[:-1], features(w, layout)[1])


class LinearCall(NamedTuple):
    """``activation(X Wᵀ + b)`` with every rule applied. Dtypes are names, such as "float32".

    Routes are ``run(X, W, b)``. A `w_shape` of more than two axes is a batched product: X is
    (batch..., d, n) and W is (batch..., m, n), or its transpose, with equal batch axes.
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
        if self.dtype in dtypes.INTEGERS:
            return int
        return complex if self.dtype in dtypes.COMPLEXES else float

    @property
    def is_uniform(self) -> bool:
        """Whether every array has the result's dtype."""
        return self.x_dtype == self.w_dtype == (self.b_dtype or self.dtype) == self.dtype

    @property
    def batch_ndim(self) -> int:
        return max(len(self.w_shape) - 2, 0)

    @property
    def flat_bias_shape(self) -> Shape:
        """The shape in which an array b broadcasts against the result without enlarging it."""
        if self.bias == "residual":
            return self.b_shape or ()
        return (self.m,) if self.bias == "vector" else ()

    def without_epilogue(self) -> "LinearCall":
        """The product alone."""
        return self._replace(bias="none", b_shape=None, b_dtype=None, activation=None)

    def on(self, x_shape: Shape, w_shape: Shape) -> "LinearCall":
        """The same product of other operands, whose shapes fit."""
        n, m = features(w_shape, self.layout)
        shape = result_shape(x_shape, w_shape, self.layout)
        b_shape = (m,) if self.bias == "vector" else self.b_shape
        return self._replace(
            x_shape=x_shape, w_shape=w_shape, b_shape=b_shape, n=n, m=m, shape=shape
        )

    def input_gradient(self, dz_dtype: str) -> "LinearCall":
        """For a matrix W: the call that gives each row's term of dX, in float32 or wider."""
        wide, turned = dtypes.accumulator(self.dtype), TURNED[self.layout]
        call = self.without_epilogue()._replace(x_dtype=dz_dtype, dtype=wide, layout=turned)
        return call.on(self.shape, self.w_shape)


class FrozenCall(NamedTuple):
    """A `LinearCall` on frozen weights. Routes are ``run(X, weights, b)``."""

    # Its `w_dtype` is that of the decoded weights. The layout "in_out" asks for ``dX = dZ W``,
    # with no bias and no activation.
    product: LinearCall
    weights: Arrangement

    @property
    def is_gradient(self) -> bool:
        return self.product.layout == "in_out"

    def gradient(self, dz_dtype: str) -> "FrozenCall":
        return FrozenCall(self.product.input_gradient(dz_dtype), self.weights)


class RowsCall(NamedTuple):
    """A new (count, n) array of rows of frozen weights. Routes are ``run(weights, indices)``.

    `indices` is a 1-D array of the weights' library, of int64 or else the widest that the device
    has. They are all in range, except that a lazy array's blocks are still to be checked.
    """

    weights: Arrangement
    dtype: str


class EncodeCall(NamedTuple):
    """The parts that hold some rows of weights, or a refusal. Routes are ``run(*sources)``."""

    weights: Arrangement
    example: OwnArray  # of the sources' kind
    # (library, *sources) → their parts, for weights that are imported. None where the one source
    # is W, for the format's own encoder.
    convert: Callable[..., Parts] | None = None

    @property
    def function(self) -> Callable[..., Parts]:
        return self.convert or cast("Callable[..., Parts]", self.weights.format.encode)


class DecodeCall(NamedTuple):
    """The (rows, n) values that frozen weights' parts store. Routes are ``run(**parts)``."""

    weights: Arrangement


class ArrangeCall(NamedTuple):
    """A layer's own copy of its weights. Routes are ``run(blocks)``, for consecutive `Parts`."""

    weights: Arrangement
    example: OwnArray  # of the parts' kind
    per_input: PerInput  # which no one else holds
    may_keep: bool = False  # whether there is one block, which no one else will change


class ActivationCall(NamedTuple):
    """``activation(Z)``, rounded to `dtype`. Routes are ``run(Z, dY)``, and do not change Z."""

    activation: str
    z_dtype: str
    dtype: str
    device: Any
    # Asks for ``dY * activation'(Z)``, where both are of one shape and dtype. Else dY is None.
    is_gradient: bool = False


class AttentionOperands(NamedTuple):
    Q: Array
    K: Array
    V: Array
    mask: OptionalArray = None
    bias: OptionalArray = None
    sinks: OptionalArray = None  # routes get them as a bias of shape (..., 1, 1)

    def named(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def map(self, function: Callable[[Array], Array]) -> "AttentionOperands":
        """`function` of each operand that is present."""
        mapped: list[Any] = [None if array is None else function(array) for array in self]
        return AttentionOperands(*mapped)


class AttentionCall(NamedTuple):
    """``softmax(cap(Q Kᵀ · scale) + bias) V``. Routes are ``run(operands)``."""

    leading: Shape  # the result's axes before (L, E)
    queries: int  # L
    keys: int  # S
    depth: int  # D
    value_depth: int  # E
    group: int  # query heads for each head of K and V; 1 where they broadcast
    diagonal: int | None  # query i sees key j where j <= i + diagonal; None where it sees the last
    lower_diagonal: int | None  # and j >= i + lower_diagonal; None where it sees the first
    scale: float
    softcap: float | None
    keywords: tuple[str, ...]  # those that the caller gave, such as "mask" and "causal"
    dtype: str
    device: Any
    quantize_inputs: bool = False  # only a permission, and so not among the keywords

    @property
    def shape(self) -> Shape:
        return (*self.leading, self.queries, self.value_depth)

    @property
    def window(self) -> tuple[int, int]:
        """Both diagonals, of causality too, with an open side as one that hides nothing."""
        lower, upper = self.lower_diagonal, self.diagonal
        return -self.queries if lower is None else lower, self.keys if upper is None else upper

    def keys_seen_by(self, queries: slice) -> slice:
        lower, upper = self.window
        first = min(max(queries.start + lower, 0), self.keys)
        return slice(first, min(max(queries.stop + upper, first), self.keys))

    def shifted(self, offset: int) -> "AttentionCall":
        """With the queries `offset` positions later among the keys."""
        lower, upper = (
            d if d is None else d + offset for d in (self.lower_diagonal, self.diagonal)
        )
        return self._replace(lower_diagonal=lower, diagonal=upper)

    def beyond(self, known: Collection[str]) -> str:
        """Why a route that knows only these keywords must decline; empty if it need not."""
        unknown = [keyword for keyword in self.keywords if keyword not in known]
        return f"the faster route does not know {', '.join(unknown)}" if unknown else ""

    def split_heads(self, shape: Shape) -> Shape:
        """`shape` with its heads split into (shared heads, group), so that grouping broadcasts."""
        if self.group == 1 or len(shape) < 3:
            return shape
        heads = shape[-3]
        group = self.group if heads == self.leading[-1] else 1
        return (*shape[:-3], heads // group, group, *shape[-2:])


class AttentionGradientCall(NamedTuple):
    """Routes are ``run(operands, dY, saved=None)``, and return the `wanted` gradients by name."""

    forward: AttentionCall
    wanted: tuple[str, ...]
