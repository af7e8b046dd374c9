"""The two kinds of layer, each of which makes the other."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, Self, overload

import numpy as np

from .._core import dtypes
from .._core.calls import features
from .._core.typing import Array, ArrayT, Layout, OptionalArray, Pullback
from .._core.weights import Weights
from .._dispatch import backend_of, is_dynamo_tracing
from .._plan.frozen.plan import FROZEN, FrozenState, format_of, frozen_weights, plan_frozen, thawed
from .._plan.frozen.rows import rows_of
from .._plan.inputs import labels
from .._plan.inputs.operands import gather
from .._plan.inputs.options import check_activation, check_layout, checked_count
from .._plan.linear.gradients import planned_vjp
from .._plan.linear.layer import checked_arrays, kept
from .._plan.pullbacks import minding_labels, refuse_complex
from .._standard.activations import Activation
from .._standard.formats import Storage
from .._storage import imported, packed_levels, pickles, processes, state_dicts
from .._storage.checkpoints import weight_and_bias
from .explain import Explanation, explain, explanation
from .linear import linear, linear_vjp

_repeat = FROZEN.repeat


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
        "_features",
        "_labels",
        "_layout",
        "_library",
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
        check_layout(layout)
        self._activation = activation
        self._hold(W, b, layout)
        self._labels = labels.of_layer(W, b, layout)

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
        same values on every library.
        """
        check_activation(activation)
        n, m = (
            checked_count("in_features", in_features),
            checked_count("out_features", out_features),
        )
        backend, device, (like,) = gather({"like": np.float32(0) if like is None else like})
        library = backend.library
        dtype = library.dtype_name(like)
        if dtype in dtypes.INTEGERS:
            raise TypeError(f"like has dtype {dtype}, but weights need a floating dtype.")
        generator = np.random.default_rng(rng)
        bound = 1 / math.sqrt(n) if n else 0.0

        def draw(*shape: int) -> Array:
            values = generator.uniform(-bound, bound, shape)
            # Libraries differ in how they round float64 to half precision, but not float32.
            rounded = values.astype(np.float32) if dtype in dtypes.HALVES else values
            return library.from_numpy(rounded, dtype, device)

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
        return cls(*weight_and_bias(tensors, prefix), activation=activation, layout=layout)

    @overload
    def __call__(self, X: ArrayT) -> ArrayT: ...
    @overload
    def __call__(self, X: Any) -> Any: ...
    def __call__(self, X: Any) -> Any:
        """``linear(X, ...)`` with the layer's arguments."""
        if self._labels is not None:
            labels.check_inputs(X, self._labels)
        return linear(X, self._W, self._b, activation=self._activation, layout=self._layout)

    @overload
    def vjp(self, X: ArrayT) -> tuple[ArrayT, Pullback]: ...
    @overload
    def vjp(self, X: Any) -> tuple[Any, Pullback]: ...
    def vjp(self, X: Any) -> tuple[Any, Pullback]:
        """`linear_vjp` with the layer's arguments; dW and db are shaped like weight and bias."""
        labels.check_inputs(X, self._labels)
        Y, pull = linear_vjp(X, self._W, self._b, activation=self._activation, layout=self._layout)
        library, layout, m, held = self._library, self._layout, self.out_features, self._labels

        def pullback(dY: Any, *, wrt: Iterable[str] | None = None) -> tuple[Any, ...]:
            labels.check_outputs("dY", dY, -1, held)
            dX, dW, db = pull(dY, wrt=wrt)
            if dW is not None and layout == "in_out":
                dW = library.transposed(dW)
            return dX, dW, None if db is None else library.reshape(db, (m,))

        return Y, pullback

    def explain(self, X: Any) -> Explanation:
        """`explain` with the layer's arguments."""
        labels.check_inputs(X, self._labels)
        return explain(X, self._W, self._b, activation=self._activation, layout=self._layout)

    @property
    def weight(self) -> Any:
        """The weights, seen as (out_features, in_features) whatever the layout."""
        turn = self._library.transposed
        return self._W if self._layout == "out_in" else self._library.tied(self._W, turn, turn)

    @weight.setter
    def weight(self, value: Any) -> None:
        if self._is_held(value, self.weight):
            return
        # Lists take the layer's library, device and dtype; an array brings its own.
        beside = {"W": self._W} if backend_of(value) is None else {}
        backend, _, (*_, array) = gather({**beside, "weight": value})
        library, wanted = backend.library, (self.out_features, self.in_features)
        if library.shape(array) != wanted:
            raise ValueError(
                f"weight must keep the shape {wanted}, (out_features, in_features), but the new "
                f"one has shape {library.shape(array)}."
            )
        if self._b is not None:  # which stays in the outputs' present order
            labels.check_outputs("weight", value, -2, self._labels)
        new_labels = labels.of_layer(value, None, "out_in", self._labels)
        self._hold(kept(library, value, array), self._b, "out_in")
        self._labels = new_labels

    @property
    def bias(self) -> Any:
        """The bias, seen as (out_features,), or None."""
        if self._b is None or self._b.ndim == 1:
            return self._b
        return self._library.tied(self._b, lambda b: b[0, :], lambda b: b[None, :])

    @bias.setter
    def bias(self, value: Any) -> None:
        if not self._is_held(value, self.bias):
            labels.check_outputs("b", value, -1, self._labels)
            self._hold(self._W, value, self._layout)
            self._labels = labels.of_layer(None, value, self._layout, self._labels)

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
        check_layout(layout)
        W = self._W if layout == self._layout else self._library.transposed(self._W)
        tensors = {prefix + "weight": self._library.copy(W)}
        if self._b is not None:
            tensors[prefix + "bias"] = self._library.copy(self.bias)
        return tensors

    def freeze(
        self, storage: Storage | None = None, *, quantize_inputs: bool = False
    ) -> "FrozenLinear":
        """An immutable layer with its own copy of the weights, arranged for speed.

        `storage` is how the weights are kept: None for their own dtype, "float16", "bfloat16",
        "int8", "int8_rotated" or "int4". It never changes the dtype of results. With the last
        three, `quantize_inputs` lets the CPU kernel round X to 8 bits and multiply integers.
        """
        record = format_of(storage)
        operands = gather({"W": self.weight, "b": self.bias})
        library, (W, b) = operands.backend.library, operands.arrays
        like = library.zeros((1, 1), library.dtype_name(W), operands.device)
        weights = frozen_weights(operands, like, record, quantize_inputs)
        bias = None if b is None else library.copy(b)
        return FrozenLinear._of(FrozenState(weights, like, bias, self._activation, self._labels))

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._b is not None}, activation={self._activation!r})"
        )

    def __getstate__(self) -> dict[str, Any]:
        return pickles.stamped(
            self._labels,
            W=self._W,
            b=self._b,
            activation=self._activation,
            layout=self._layout,
            attributes=vars(self),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        state, self._labels = pickles.to_linear(state)
        self._activation = state["activation"]
        self._hold(state["W"], state["b"], state["layout"])
        vars(self).update(state["attributes"])

    def _is_held(self, value: Any, seen: Array) -> bool:
        """Whether `value` is what a property returned, as ``layer.weight -= g`` assigns it back."""
        if value is seen or seen is None:
            return value is seen
        return backend_of(value) is backend_of(seen) and self._library.is_same_view(value, seen)

    def _hold(self, W: Any, b: Any, layout: Layout) -> None:
        """Check the arrays, and only then keep them."""
        self._library, self._W, self._b = checked_arrays(W, b, layout)
        self._features = features(self._library.shape(self._W), layout)
        self._layout = layout


class FrozenLinear:
    """An immutable layer, made by `Linear.freeze` or from quantized weights, and called alike.

    It is callable from many threads and picklable, across CPU types too. Gradients flow to `X`,
    not to the weights.
    """

    __module__ = "xplinear"  # pickles name the public path
    __slots__ = ("__weakref__", "_bias", "_key", "_state", "_weights")
    _state: FrozenState
    # Those of its fields that every call reads.
    _bias: OptionalArray
    _key: str
    _weights: Weights

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("A FrozenLinear is made by freezing a layer: Linear(W, b).freeze().")

    @classmethod
    def from_gguf(
        cls,
        data: Any,
        kind: str,
        b: Any = None,
        *,
        activation: Activation | None = None,
        quantize_inputs: bool = False,
    ) -> Self:
        """A layer with exactly the weights of a GGUF tensor, kept as compact as they came.

        For a tensor `t` of a `gguf.GGUFReader`, pass ``t.data`` and ``t.tensor_type.name``.
        """
        return cls._of(imported.from_gguf(data, kind, b, activation, quantize_inputs))

    @classmethod
    def from_quantized(
        cls,
        levels: Any,
        scales: Any,
        offsets: Any = None,
        b: Any = None,
        *,
        activation: Activation | None = None,
        quantize_inputs: bool = False,
        group_size: int | None = None,
    ) -> Self:
        """A layer with ``W = scales · levels + offsets``, for (m, n) integers of up to 8 bits.

        `scales` and `offsets` are a scalar, (m,), (m, 1), or (m, groups). A group is a multiple of
        16 inputs. Groups are equal, unless `group_size` gives their size: then the last of the
        ⌈n / group_size⌉ may be short, as in GPTQ and ONNX Runtime. Where both would fit, it is
        needed.
        """
        options = activation, quantize_inputs, group_size
        return cls._of(imported.from_quantized(levels, scales, offsets, b, *options))

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Any],
        prefix: str,
        config: Any,
        *,
        activation: Activation | None = None,
        quantize_inputs: bool = False,
    ) -> Self:
        """The layer under `prefix` in a GPTQ, AWQ or MLX checkpoint, AutoRound's included.

        `config` is the ``quantization_config``, or MLX's ``quantization``, of its ``config.json``.
        A variant that cannot be read exactly is a `ValueError`.
        """
        options = activation, quantize_inputs
        return cls._of(packed_levels.from_checkpoint(tensors, prefix, config, *options))

    @classmethod
    def from_matmul_nbits(
        cls,
        B: Any,
        scales: Any,
        zeros: Any = None,
        b: Any = None,
        *,
        K: int,
        N: int,
        block_size: int,
        bits: int = 4,
        activation: Activation | None = None,
        quantize_inputs: bool = False,
    ) -> Self:
        """The layer of ONNX Runtime's ``MatMulNBits`` node with these inputs and attributes."""
        named = {"B": B, "scales": scales, "zeros": zeros, "b": b}
        sizes = {"K": K, "N": N, "block_size": block_size, "bits": bits}
        return cls._of(packed_levels.from_matmul_nbits(named, sizes, activation, quantize_inputs))

    @classmethod
    def from_state_dict(
        cls,
        tensors: Mapping[str, Any],
        prefix: str = "",
        *,
        activation: Activation | None = None,
        quantize_inputs: bool = False,
    ) -> Self:
        """The layer whose `state_dict` is under `prefix`, in the library of those tensors."""
        return cls._of(state_dicts.to_frozen(tensors, prefix, activation, quantize_inputs))

    @overload
    def __call__(self, X: ArrayT) -> ArrayT: ...
    @overload
    def __call__(self, X: Any) -> Any: ...
    def __call__(self, X: Any) -> Any:
        """``activation(X Wᵀ + b)`` with the frozen weights."""
        if type(X) is np.ndarray or not is_dynamo_tracing():
            Y = _repeat(X, self._weights, self._bias, self._key)
            if Y is not None:
                return Y
        elif (state := self._state).compiled is not None:
            Y = state.compiled(X, self._weights, self._bias, state.activation, state.dtype)
            if Y is not None:
                return Y
        plan, X = plan_frozen(X, self._state, self._bias)
        return plan.route.run(X, self._weights, self._bias)

    @overload
    def vjp(self, X: ArrayT) -> tuple[ArrayT, Pullback]: ...
    @overload
    def vjp(self, X: Any) -> tuple[Any, Pullback]: ...
    def vjp(self, X: Any) -> tuple[Any, Pullback]:
        """As `Linear.vjp`, but dW is None. The weights stay compact, forward and backward."""
        plan, inputs = plan_frozen(X, self._state, self._bias)
        refuse_complex("vjp", plan.call.dtype)
        Y, pullback = planned_vjp(plan, inputs, self._state.weights, self._state.bias)
        given = X, self._state.labels, None
        return Y, minding_labels(pullback, given, lambda: labels.linear_terms(plan.call, *given))

    def rows(self, indices: Any) -> Any:
        """``thaw().weight[indices]``, decoding those rows alone. Each index is from 0 to m - 1."""
        return rows_of(self._state, indices)

    def explain(self, X: Any) -> Explanation:
        """Describe ``layer(X)`` without computing it, as `explain` does."""
        plan, X = plan_frozen(X, self._state, self._bias)
        return explanation(plan, X, self._weights, self._bias)

    @property
    def in_features(self) -> int:
        return self._weights.arrangement.shape[1]

    @property
    def out_features(self) -> int:
        return self._weights.arrangement.shape[0]

    @property
    def activation(self) -> Activation | None:
        return self._state.activation

    @property
    def storage(self) -> str | None:
        """The `storage` of `freeze`, a GGUF type in lower case, or "affine4" or "affine8"."""
        return self._weights.arrangement.format.name

    @property
    def quantize_inputs(self) -> bool:
        """Whether the CPU kernel may round X to 8 bits."""
        return self._weights.arrangement.quantize_inputs

    @property
    def nbytes(self) -> int:
        """The bytes that the weights, all that is kept beside them, and the bias take."""
        arrangement = self._weights.arrangement
        library = arrangement.backend.library
        vectors = [a for a in (self._bias, *self._weights.per_input.values()) if a is not None]
        sizes = [library.shape(a)[0] * library.itemsize(library.dtype_name(a)) for a in vectors]
        return self._weights.nbytes + sum(sizes)

    def state_dict(self, prefix: str = "") -> dict[str, Any]:
        """Plain arrays: copies of the compact weights and bias, the activation and the labels."""
        return state_dicts.of_frozen(self._state, prefix)

    def thaw(self) -> Linear:
        """A `Linear` with copies of the values that this layer computes with.

        The weights have their original dtype, or float32 if that cannot hold the values.
        """
        library = self._weights.arrangement.backend.library
        b = None if self._bias is None else library.copy(self._bias)
        layer = Linear(thawed(self._weights, self._state.like), b, activation=self.activation)
        layer._labels = self._state.labels
        return layer

    def __repr__(self) -> str:
        return (
            f"FrozenLinear(in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._bias is not None}, activation={self.activation!r}, "
            f"storage={self.storage!r})"
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A FrozenLinear is immutable. To change {name}, thaw() it.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A FrozenLinear is immutable. To remove {name}, thaw() it.")

    def __getstate__(self) -> dict[str, Any]:
        return pickles.of_frozen(self._state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._hold(pickles.to_frozen(state))

    @classmethod
    def _of(cls, state: FrozenState) -> Self:
        layer = object.__new__(cls)
        layer._hold(state)
        return layer

    def _hold(self, state: FrozenState) -> None:
        object.__setattr__(self, "_state", state)
        for name in ("bias", "key", "weights"):
            object.__setattr__(self, f"_{name}", getattr(state, name))
        if not is_dynamo_tracing():
            processes.send_by_value(FrozenLinear)
