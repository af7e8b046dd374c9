"""The calls in which each row chooses its weights."""

import math
from typing import NamedTuple, TypeVar

from . import dtypes
from .calls import FrozenCall, LinearCall
from .library import Library
from .typing import Array, Shape
from .weights import Arrangement

_T = TypeVar("_T")


class FrozenExpert(NamedTuple):
    weights: Arrangement
    b_dtype: str | None


class IndexedCall(NamedTuple):
    """``activation(X W[index]ᵀ + b[index])``. Routes are ``run(X, W, index, b)``.

    With `frozen`, W and b are tuples of each expert's `Weights` and bias, and the layout "in_out"
    asks for the gradient of X. A route checks an index that is at hand; any other gives NaN rows.
    """

    # Its `x_shape` and `shape` are the whole call's, and its `w_shape` and `b_shape` one expert's.
    product: LinearCall
    experts: int
    frozen: tuple[FrozenExpert, ...] | None = None

    @property
    def leading(self) -> Shape:
        """What the leading axes of X and the index broadcast to."""
        return self.product.shape[:-1]

    @property
    def rows(self) -> int:
        """For a call whose lengths are known."""
        return int(math.prod(self.leading))

    def of_expert(self, expert: int, leading: Shape) -> LinearCall | FrozenCall:
        """The plain call on one expert, for an X with these leading axes."""
        call = self.product.on((*leading, self.product.n), self.product.w_shape)
        if self.frozen is None:
            return call
        weights, b_dtype = self.frozen[expert]
        if b_dtype is not None:
            call = call._replace(bias="vector", b_shape=(call.m,), b_dtype=b_dtype)
        return FrozenCall(call._replace(w_dtype=weights.decoded_dtype), weights)

    def with_result(self, dtype: str) -> "IndexedCall":
        """The call that stops before the activation."""
        return self._replace(product=self.product._replace(activation=None, dtype=dtype))

    def input_gradient(self, dz_dtype: str) -> "IndexedCall":
        """The call that gives each row's term of dX, in float32 or wider."""
        frozen = self.frozen and tuple(FrozenExpert(each.weights, None) for each in self.frozen)
        return IndexedCall(self.product.input_gradient(dz_dtype), self.experts, frozen)


class ExpertGradientCall(NamedTuple):
    """The sums over each expert's rows. Routes are ``run(X, dZ, index)``, and give ``(dW, db)``.

    The index is one that `forward` has taken.
    """

    forward: IndexedCall
    dz_dtype: str
    dw_dtype: str | None  # None where it is not wanted
    db_dtype: str | None

    def of_rows(self, count: int) -> LinearCall:
        """``leftᵀ right``, as a call on the transpose of the first of `factors`."""
        call = self.forward.product.without_epilogue()
        (height, width), wide = call.w_shape, dtypes.accumulator(call.dtype)
        left, right = self.factors(call.x_dtype, self.dz_dtype)
        call = call._replace(x_dtype=left, w_dtype=right, dtype=wide, layout="in_out")
        return call.on((height, count), (count, width))

    def factors(self, X: _T, dZ: _T) -> tuple[_T, _T]:
        """In the order of W's axes."""
        return (dZ, X) if self.forward.product.layout == "out_in" else (X, dZ)


def check_index(library: Library, index: Array, count: int, argument: str = "index") -> None:
    """For an index that is at hand. "index" chooses experts, and "indices" a layer's rows."""
    xp = library.xp
    index = library.astype(index, library.supported_dtype("int64", library.device(index)))
    if bool(xp.any((index < 0) | (index >= count))):
        value = least if (least := int(xp.min(index))) < 0 else int(xp.max(index))
        among = f"{count} experts" if argument == "index" else f"a layer of {count} rows"
        mend = " To drop a row, give it any expert and a weight of 0."
        raise IndexError(
            f"{argument} holds {value}, which is out of range for {among}: each must be at least "
            f"0 and less than {count}." + mend * (value < 0 and argument == "index")
        )


def taken_from_range(library: Library, index: Array, count: int) -> Array:
    """The same index, through the library's own check of bounds, which a traced graph keeps."""
    xp, shape = library.xp, library.shape(index)
    beyond = xp.where(index < 0, xp.full_like(index, count), index)
    numbers = library.arange(count, library.device(index))
    return library.reshape(xp.take(numbers, xp.reshape(beyond, (-1,)), axis=0), shape)
