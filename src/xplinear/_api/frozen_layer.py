"""`FrozenLinear`: an immutable layer with its own weights, arranged for speed."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self, overload

import numpy as np

from .._core.typing import ArrayT, OptionalArray, Pullback
from .._core.weights import Weights
from .._dispatch import is_dynamo_tracing
from .._plan.frozen.plan import FROZEN, FrozenState, plan_frozen, thawed
from .._plan.frozen.rows import rows_of
from .._plan.inputs import labels
from .._plan.linear.gradients import planned_vjp
from .._plan.pullbacks import minding_labels, refuse_complex
from .._standard.activations import Activation
from .._storage import imported, packed_levels, pickles, processes, state_dicts
from .explain import Explanation, explanation
from .layer import Linear

_repeat = FROZEN.repeat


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
        plan, X = plan_frozen(X, self._state)
        return plan.route.run(X, self._weights, self._bias)

    @overload
    def vjp(self, X: ArrayT) -> tuple[ArrayT, Pullback]: ...
    @overload
    def vjp(self, X: Any) -> tuple[Any, Pullback]: ...
    def vjp(self, X: Any) -> tuple[Any, Pullback]:
        """As `Linear.vjp`, but dW is None. The weights stay compact, forward and backward."""
        plan, inputs = plan_frozen(X, self._state)
        refuse_complex("vjp", plan.call.dtype)
        Y, pullback = planned_vjp(plan, inputs, self._state.weights, self._state.bias)
        given = X, self._state.labels, None
        return Y, minding_labels(pullback, given, lambda: labels.linear_terms(plan.call, *given))

    def rows(self, indices: Any) -> Any:
        """``thaw().weight[indices]``, decoding those rows alone. Each index is from 0 to m - 1."""
        return rows_of(self._state, indices)

    def explain(self, X: Any) -> Explanation:
        """Describe ``layer(X)`` without computing it, as `explain` does."""
        plan, X = plan_frozen(X, self._state)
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
