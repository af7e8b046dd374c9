"""`Linear`: a layer over arrays that the user keeps."""

import difflib
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Self, overload

import numpy as np

from . import _array_likes, _dtypes, _shapes, _stored
from ._backends import Backend, backend_of
from ._frozen import FrozenLinear, freeze
from ._gradients import linear_vjp
from ._linear import linear
from ._operands import gather, is_python_number
from ._plan import check_activation, weight_labels
from ._typing import Activation, Array, ArrayT, Layout, Pullback, Shape, Storage


class Linear:
    """``activation(X Wᵀ + b)`` over existing arrays, held by reference.

    `W` is (m, n), or (n, m) with ``layout="in_out"``; `b` is (m,) or (1, m). Updates in place are
    seen. This is neither a torch module nor a JAX pytree: inside those, call `linear`.
    """

    __module__ = "xplinear"  # pickles name the public path
    # With slots, `vars(layer)` is just what a user or a subclass added, and pickles keep that.
    __slots__ = (
        "_W",
        "__dict__",
        "__weakref__",
        "_activation",
        "_b",
        "_backend",
        "_features",
        "_labels",
        "_layout",
    )

    def __init__(
        self,
        W: Any,
        b: Any = None,
        *,
        activation: Activation | None = None,
        layout: Layout = "out_in",
    ) -> None:
        check_activation(activation)
        _shapes.check_layout(layout)
        self._activation = activation
        self._hold(W, b, layout)
        self._labels = weight_labels(W, layout)

    @classmethod
    def init(
        cls,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        activation: Activation | None = None,
        like: Any = None,
        rng: "int | np.random.Generator | None" = None,
    ) -> Self:
        """A layer with values uniform in ±1/√in_features, as in torch.

        `like` gives the library, dtype and device (by default NumPy float32). One seed gives the
        same values on every backend.
        """
        check_activation(activation)
        n, m = _count("in_features", in_features), _count("out_features", out_features)
        backend, device, (like,) = gather({"like": np.float32(0) if like is None else like})
        dtype = backend.dtype_name(like)
        if dtype in _dtypes.INTEGERS:
            raise TypeError(f"like has dtype {dtype}, but weights need a floating dtype.")
        generator = np.random.default_rng(rng)
        bound = 1 / math.sqrt(n) if n else 0.0

        def draw(*shape: int) -> Array:
            values = generator.uniform(-bound, bound, shape)
            # Libraries differ in how they round float64 to half precision, but not float32.
            rounded = values.astype(np.float32) if dtype in _dtypes.HALVES else values
            return backend.from_numpy(rounded, dtype, device)

        return cls(draw(m, n), draw(m) if bias else None, activation=activation)

    @classmethod
    def from_state_dict(
        cls,
        tensors: Mapping[str, Any],
        prefix: str = "",
        *,
        activation: Activation | None = None,
        layout: Layout = "out_in",
    ) -> Self:
        """The layer over ``tensors[prefix + "weight"]`` and, if there, ``prefix + "bias"``."""
        if not hasattr(tensors, "keys"):
            raise TypeError(
                f"tensors is a {type(tensors).__name__}, but must map names to arrays. Pass a "
                "module's state_dict(), or what safetensors' load_file returns."
            )
        key = prefix + "weight"
        if key not in tensors:
            keys = [str(name) for name in tensors]
            nearest = difflib.get_close_matches(key, keys, n=5, cutoff=0)
            raise KeyError(f"There is no tensor {key!r}. The nearest keys are {nearest}.")
        return cls(tensors[key], tensors.get(prefix + "bias"), activation=activation, layout=layout)

    @overload
    def __call__(self, X: ArrayT) -> ArrayT: ...
    @overload
    def __call__(self, X: Any) -> Any: ...
    def __call__(self, X: Any) -> Any:
        """``linear(X, ...)`` with the layer's arguments."""
        if self._labels is not None:
            _array_likes.check_labels(_array_likes.feature_labels(X, -1), self._labels)
        return linear(X, self._W, self._b, activation=self._activation, layout=self._layout)

    @overload
    def vjp(self, X: ArrayT) -> tuple[ArrayT, Pullback]: ...
    @overload
    def vjp(self, X: Any) -> tuple[Any, Pullback]: ...
    def vjp(self, X: Any) -> tuple[Any, Pullback]:
        """`linear_vjp` with the layer's arguments; dW and db are shaped like weight and bias."""
        _array_likes.check_labels(_array_likes.feature_labels(X, -1), self._labels)
        Y, pull = linear_vjp(X, self._W, self._b, activation=self._activation, layout=self._layout)
        backend, layout, m = self._backend, self._layout, self.out_features

        def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
            dX, dW, db = pull(dY, wrt=wrt)
            if dW is not None and layout == "in_out":
                dW = backend.transposed(dW)
            return dX, dW, None if db is None else backend.reshape(db, (m,))

        return Y, pullback

    @property
    def weight(self) -> Any:
        """The weights, seen as (out_features, in_features) whatever the layout."""
        return self._W if self._layout == "out_in" else self._backend.transposed(self._W)

    @weight.setter
    def weight(self, value: Any) -> None:
        if self._is_held(value, self.weight):
            return
        # Lists take the layer's library, device and dtype; an array brings its own.
        beside = {"W": self._W} if backend_of(value) is None else {}
        backend, _, (*_, array) = gather({**beside, "weight": value})
        wanted = (self.out_features, self.in_features)
        if backend.shape(array) != wanted:
            raise ValueError(
                f"weight must keep the shape {wanted}, (out_features, in_features), but the new "
                f"one has shape {backend.shape(array)}."
            )
        self._hold(_kept(backend, value, array), self._b, "out_in")
        self._labels = weight_labels(value, "out_in") or self._labels

    @property
    def bias(self) -> Any:
        """The bias, seen as (out_features,), or None."""
        return self._b if self._b is None or self._b.ndim == 1 else self._b[0, :]

    @bias.setter
    def bias(self, value: Any) -> None:
        if not self._is_held(value, self.bias):
            self._hold(self._W, value, self._layout)

    @property
    def in_features(self) -> int:
        return self._features[0]

    @property
    def out_features(self) -> int:
        return self._features[1]

    @property
    def activation(self) -> Activation | None:
        return self._activation

    def state_dict(self, prefix: str = "", *, layout: Layout = "out_in") -> dict[str, Any]:
        """C-contiguous copies of the weight and the bias, under torch's names."""
        _shapes.check_layout(layout)
        W = self._W if layout == self._layout else self._backend.transposed(self._W)
        tensors = {prefix + "weight": self._backend.copy(W)}
        if self._b is not None:
            tensors[prefix + "bias"] = self._backend.copy(self.bias)
        return tensors

    def freeze(self, storage: Storage | None = None) -> FrozenLinear:
        """An immutable layer with its own copy of the weights, arranged for speed.

        `storage` is how the weights are kept: None for their own dtype, "float16", "bfloat16" or
        "int8". It never changes the dtype of results.
        """
        return freeze(self.weight, self.bias, self._activation, storage, self._labels)

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._b is not None}, activation={self._activation!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return _stored.stamped(
            W=self._W,
            b=self._b,
            activation=self._activation,
            layout=self._layout,
            labels=self._labels,
            attributes=vars(self),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _stored.check_format(state)
        self._activation = state["activation"]
        self._hold(state["W"], state["b"], state["layout"])
        self._labels = state["labels"]
        vars(self).update(state["attributes"])

    def _is_held(self, value: Any, seen: Array) -> bool:
        """Whether `value` is what a property returned, as ``layer.weight -= g`` assigns it back."""
        if value is seen or seen is None:
            return value is seen
        return backend_of(value) is self._backend and self._backend.is_same_view(value, seen)

    def _hold(self, W: Any, b: Any, layout: Layout) -> None:
        """Check the arrays, and only then keep them."""
        backend, _, (weight, bias) = gather({"W": W, "b": b})
        shape = backend.shape(weight)
        if len(shape) != 2:
            mend = "For stacked weights use einlinear." if len(shape) > 2 else "Pass W[None, :]."
            raise ValueError(f"W has shape {shape}, but a layer's must have 2 axes. {mend}")
        if None in shape:
            raise ValueError(_shapes.unknown_length("W", shape))
        if bias is not None:
            _check_bias(() if is_python_number(bias) else backend.shape(bias), shape, layout)
        self._backend: Backend = backend
        self._features = _shapes.features(shape, layout)
        self._layout = layout
        self._W, self._b = _kept(backend, W, weight), _kept(backend, b, bias)


def _kept(backend: Backend, given: Any, converted: Array) -> Array:
    """A library's own array as it came, even where a call must convert it; else its conversion."""
    if given is None or backend_of(given) is not None:
        return given
    # pandas lends read-only memory, on which ``layer.weight -= g`` would fail.
    read_only = isinstance(converted, np.ndarray) and not converted.flags.writeable
    return backend.copy(converted) if read_only else converted


def _check_bias(b: Shape, w: Shape, layout: str) -> None:
    n, m = _shapes.features(w, layout)
    if b in ((m,), (1, m)):
        return
    if b == (m, 1):
        raise ValueError(_shapes.column_bias(b))
    other = "in_out" if layout == "out_in" else "out_in"
    raise ValueError(
        f"b has shape {b}, but a layer with W of shape {w} needs {(m,)} or {(1, m)}."
        + (f' If W is stored transposed, pass layout="{other}".' if b in ((n,), (1, n)) else "")
    )


def _count(argument: str, value: Any) -> int:
    try:
        count = operator.index(value)
    except TypeError:
        raise TypeError(f"{argument} is {value!r}, but must be an integer.") from None
    if count < 0:
        raise ValueError(f"{argument} is {count}, but must be 0 or more.")
    return count
