"""`FrozenLinear`: a layer that owns its weights."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, NoReturn, get_args, overload

from . import _array_likes, _dtypes, _stored
from ._backends import signature
from ._backends.weights import Compressed, Weights, compress
from ._operands import gather
from ._plan import Plan, describe, is_reusable, remember
from ._typing import Activation, Array, ArrayT, Storage

if TYPE_CHECKING:
    from ._layer import Linear


class FrozenLinear:
    """An immutable layer, made by `Linear.freeze` and called like the layer.

    It is callable from many threads and picklable, across CPU types too. Gradients flow to `X`,
    not to the weights.
    """

    __module__ = "xplinear"  # pickles name the public path
    __slots__ = (
        "__weakref__",
        "_activation",
        "_bias",
        "_labels",
        "_like",
        "_plans",
        "_shape",
        "_storage",
        "_weights",
    )
    _activation: Activation | None
    _bias: Array
    _labels: list[Any] | None
    _like: Array  # one element with the library, device and dtype of the original weights
    _plans: dict[Hashable, Plan]
    _shape: tuple[int, int]
    _storage: Storage | None
    _weights: Weights

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A FrozenLinear is made by freezing a layer: Linear(W, b).freeze().")

    @overload
    def __call__(self, X: ArrayT) -> ArrayT: ...
    @overload
    def __call__(self, X: Any) -> Any: ...
    def __call__(self, X: Any) -> Any:
        """``activation(X Wᵀ + b)`` with the frozen weights."""
        key = signature(X, self._like, None)
        try:
            plan = None if key is None else self._plans.get(key)
        except TypeError:  # symbolic lengths have no hash
            key = plan = None
        if plan is None:
            operands = gather({"X": X, "W": self._like, "b": self._bias})
            call = describe(operands, self._activation, "out_in", self._shape)
            if self._labels is not None:
                _array_likes.check_labels(_array_likes.feature_labels(X, -1), self._labels)
            plan = Plan(operands.backend, call, operands.backend.frozen_route(call, self._weights))
            if key is not None and is_reusable(operands, [X, self._like, self._bias]):
                remember(self._plans, key, plan)
            X = operands.arrays[0]
        return plan.route.run(X, self._weights, self._bias)

    @property
    def in_features(self) -> int:
        return self._shape[1]

    @property
    def out_features(self) -> int:
        return self._shape[0]

    @property
    def activation(self) -> Activation | None:
        return self._activation

    @property
    def storage(self) -> Storage | None:
        """The `storage` that the layer was frozen with."""
        return self._storage

    @property
    def nbytes(self) -> int:
        """The bytes that the weights, their scales and the bias take."""
        bias = 0 if self._bias is None else self._weights.backend.nbytes(self._bias)
        return self._weights.nbytes + bias

    def thaw(self) -> "Linear":
        """A `Linear` with copies of the values that this layer computes with.

        The weights have their original dtype, or float32 if that cannot hold the values.
        """
        from ._layer import Linear

        backend = self._weights.backend
        dtype = backend.dtype_name(self._like)
        if dtype in _dtypes.HALVES and self._storage not in (None, dtype):
            dtype = "float32"
        with backend.on_device(backend.device(self._like)):
            W = backend.copy(backend.astype(self._weights.expanded(), dtype))
        b = None if self._bias is None else backend.copy(self._bias)
        layer = Linear(W, b, activation=self._activation)
        layer._labels = self._labels
        return layer

    def __repr__(self) -> str:
        return (
            f"FrozenLinear(in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._bias is not None}, activation={self._activation!r}, "
            f"storage={self._storage!r})"
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A FrozenLinear is immutable. To change {name}, thaw() it.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A FrozenLinear is immutable. To remove {name}, thaw() it.")

    def __getstate__(self) -> dict[str, Any]:
        # Plain (m, n) arrays: the loading process arranges them for its own CPU.
        values, scales, _ = self._weights.compressed()
        return _stored.stamped(
            values=values,
            scales=scales,
            storage=self._storage,
            like=self._like,  # not a name: unpickling a bfloat16 array imports ml_dtypes
            bias=self._bias,
            activation=self._activation,
            labels=self._labels,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _stored.check_format(state)
        backend, _, (_, values) = gather({"like": state["like"], "W": state["values"]})
        members = {
            "_activation": state["activation"],
            "_bias": state["bias"],
            "_labels": state["labels"],
            "_like": state["like"],
            "_plans": {},
            "_shape": backend.shape(values),
            "_storage": state["storage"],
            "_weights": backend.arrange(Compressed(values, state["scales"], state["storage"])),
        }
        for name, value in members.items():
            object.__setattr__(self, name, value)


def freeze(
    W: Array, b: Array, activation: Activation | None, storage: Any, labels: list[Any] | None
) -> FrozenLinear:
    """The frozen form of a checked layer whose `W` is (m, n)."""
    if storage is not None and not (isinstance(storage, str) and storage in get_args(Storage)):
        raise ValueError(
            f'storage is {storage!r}. Valid values: None, "float16", "bfloat16", "int8".'
        )
    backend, device, (W, b) = gather({"W": W, "b": b})
    dtype = backend.dtype_name(W)
    if storage is not None and dtype not in _dtypes.REALS:
        raise TypeError(
            f'storage="{storage}" needs real floating weights, but W has dtype {dtype}. Freeze '
            "with storage=None, or cast W to float32 first."
        )
    values, scales, _ = compress(backend, backend.detached(W), storage)
    frozen = object.__new__(FrozenLinear)
    frozen.__setstate__(
        _stored.stamped(
            values=values,
            scales=scales,
            storage=storage,
            like=backend.zeros((1, 1), dtype, device),
            bias=None if b is None else backend.copy(b),
            activation=activation,
            labels=labels,
        )
    )
    return frozen
