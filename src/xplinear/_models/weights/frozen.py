"""The parameter that a frozen module has in place of its dense one."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import nn

from ... import FrozenLinear, Linear
from ..._api import external_bias
from ..._backends.torch import tracing
from ..._standard.formats import FORMATS
from .. import heap, private
from . import products, replicas
from .expansion import Expansion
from .wrapper import DenseView, Wrapper, pattern_of, refusal

aten = torch.ops.aten
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
# Saving or inspecting a weight expands it once or twice. A `forward` that reads it goes on.
_EXPANSIONS_TO_WARN = 16

Layers = tuple[FrozenLinear, ...]


class FrozenWeight(Wrapper):
    """Modules that are tied hold the same one, so it changes in place as a parameter does.

    Its inner tensors, `inner0` and so on, are the memory of its layers.
    """

    # One for a matrix, or one for each expert of a stack; none in a tracer's stand-in. They hold
    # no bias: that stays a parameter of the module, which may train it or share it.
    layers: Layers = ()
    is_in_out: bool  # whether its last two axes are (n, m)
    is_cast: bool  # whether its dtype is another than that of its layers
    packing: str  # how the kernel's operators read `inner0`; empty if they cannot
    inner_names: list[str]
    trains_when_thawed = False
    expansions: list[int]  # a count that its aliases share
    no_storage: Any  # what it and its aliases give for their storage
    last_saved: "weakref.ref[Expansion] | None" = None

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **marks: Any) -> Any:
        """For libraries that rebuild a parameter as ``type(old)(data, requires_grad)``."""
        if not isinstance(data, FrozenWeight):
            _warn_dense_again("A frozen weight was rebuilt from dense values")
        return nn.Parameter(data.clone() if type(data) is DenseView else data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def over(cls, layers: Layers, shape: Any, is_in_out: bool, strides: Any = None) -> Self:
        replicas.watch(FrozenWeight)
        heap.keep_temporaries()
        weight = cls.blank(shape, strides, external_bias.dtype_of(layers[0]))
        weight.is_in_out, weight.expansions = is_in_out, [0]
        weight.no_storage = private.no_storage()
        weight.hold(layers)
        return weight

    @classmethod
    def of(cls, values: torch.Tensor, is_in_out: bool, options: tuple[Any, bool]) -> Self:
        """`options` are storage and quantize_inputs."""
        return cls.over(_layers_of(values, is_in_out, options), values.shape, is_in_out)

    def hold(self, layers: Layers) -> None:
        tensors, self.packing = external_bias.memory_of(layers)
        self.layers, self.is_cast = layers, self.dtype != external_bias.dtype_of(layers[0])
        self.inner_names = [f"inner{number}" for number in range(len(tensors))]
        self.__dict__.update(zip(self.inner_names, tensors, strict=True))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self.inner_names, (self.is_in_out, self.packing, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: Any, shape: Any, strides: Any) -> Any:
        """A tracer's stand-in."""
        traced = FrozenWeight.blank(shape, strides, context[2])
        traced.__dict__.update(inner, inner_names=list(inner), is_cast=False)
        traced.is_in_out, traced.packing = context[:2]
        return traced

    @property
    def options(self) -> tuple[Any, bool]:
        return self.layers[0].storage, self.layers[0].quantize_inputs

    @property
    def description(self) -> str:
        storage, quantize_inputs = self.options
        return "frozen" + f" as {storage}" * bool(storage) + " with 8-bit inputs" * quantize_inputs

    def alias(self, is_transposed: bool = False) -> Self:
        """The present values, whatever becomes of this parameter."""
        order = -1 if is_transposed else 1
        alias = self.blank(self.shape[::order], self.stride()[::order], self.dtype)
        alias.__dict__.update(
            {name: vars(self)[name] for name in self._own_names() & vars(self).keys()}
        )
        alias.is_in_out, alias.last_saved = self.is_in_out != is_transposed, None
        return alias

    def dense(self) -> torch.Tensor:
        if self.ndim == 2:
            values = self.layers[0].thaw().weight.to(self.dtype)
            values = values.mT if self.is_in_out else values
            if values.stride() == self.stride():
                return values
        dense = torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="cpu")
        if self.ndim == 2:
            return dense.copy_(values)
        for matrix, layer in zip(dense.mT if self.is_in_out else dense, self.layers, strict=True):
            matrix.copy_(layer.thaw().weight)
        return dense

    def for_state_dict(self, is_shared: bool = True) -> DenseView:
        """Tied keys share their values, which is how savers tell a tie."""
        expansion = self.last_saved() if self.last_saved and is_shared else None
        if expansion is None or expansion.is_written or not expansion.is_current():
            expansion = Expansion(self.alias(), self.dtype, self)
            self.last_saved = weakref.ref(expansion)
        return DenseView.of(self, self.key, expansion)

    def load(self, values: torch.Tensor) -> None:
        """Freeze new values with the same storage."""
        if self._has_values_of(values):
            return
        values = (values.dense() if isinstance(values, Wrapper) else values).cpu()
        storage = self.options[0]
        if storage is None or not values.is_floating_point():
            values = values.to(self.dtype)
        # Rounding its own values again could move them, the more so after a cast.
        if not self._is_cast_to(values):
            if storage not in FORMATS:
                raise refusal(f"take new values, as nothing writes {storage}", self.key)
            self.hold(_layers_of(values.to(self.dtype), self.is_in_out, self.options))

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """`Module.to`. Off the CPU no kernel reads the layers, so it becomes a dense parameter."""
        if device.type != "cpu" or not dtype.is_floating_point:
            replace(self, self.dense().to(device, dtype))
        elif dtype != self.dtype:
            layers, held = self.layers, external_bias.dtype_of(self.layers[0])
            if self.options[0] is None and torch.promote_types(held, dtype) != dtype:
                layers = _layers_of(self.dense().to(dtype), self.is_in_out, self.options)
            torch.Tensor.data.__set__(self, self.blank(self.shape, self.stride(), dtype))
            self.hold(layers)

    def assign_data(self, values: torch.Tensor) -> None:
        """Its own values in another dtype are a cast, as `prepare_model_for_kbit_training` means.

        Another shape or device makes it dense, as `resize_token_embeddings` needs.
        """
        if self._has_values_of(values):
            self.move(self.device, values.dtype)
            return
        values = values.clone() if isinstance(values, Wrapper) else values
        if (values.shape, values.device) != (self.shape, self.device):
            replace(self, values)
        elif values.dtype in DTYPES and torch.equal(values, self.dense().to(values.dtype)):
            self.move(self.device, values.dtype)
        elif values.dtype == self.dtype:
            raise refusal("be written to", self.key)
        else:
            _warn_dense_again(f"{self.key or 'A weight'} was given other values in another dtype")
            replace(self, values)

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise refusal("be trained", self.key)
        self.trains_when_thawed = False

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def data_ptr(self) -> int:
        """peft and accelerate compare the addresses of weights."""
        return 0

    def untyped_storage(self) -> Any:
        return self.no_storage if self.layers else super().untyped_storage()

    def storage(self) -> NoReturn:
        """safetensors asks for this last, of a weight that an unconverted module has given it."""
        whole = "If it is tied to a module outside the part that you froze, freeze the whole model."
        raise RuntimeError(f"{refusal('give its memory to be saved', self.key)} {whole}")

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        place, operation = _OPERATIONS.get(func, (0, None))
        if operation and type(args[place]) is FrozenWeight and args[place].layers:
            with torch.no_grad():  # autograd has recorded the operation already
                if (result := operation(*args, **kwargs)) is not None:
                    return result
        weights = [W for W in private.tree_leaves((args, kwargs)) if type(W) is FrozenWeight]
        if not weights[0].layers:
            return _traced(func, args, kwargs)
        if not func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
            weights[0]._count_expansion()
        return NotImplemented

    def _is_view(self) -> bool:
        """Or a tracer would repeat on its stand-in the operation that made this one."""
        return False

    def __repr__(self) -> str:
        return f"Frozen {self.dense()!r}" if self.layers else "A traced frozen weight"

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = {name: getattr(self, name) for name in ("is_in_out", "key", "trains_when_thawed")}
        state |= marks(self) | {private.PARAMETER_MARK: isinstance(self, nn.Parameter)}
        return restored, (self.layers, tuple(self.shape), self.stride(), self.dtype, state)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """The layers are immutable, so copies share them. Only a shared tuple means a tie."""
        layers, *others = self.__reduce_ex__(0)[1]
        return restored(memo.setdefault(id(layers), (*layers,)), *others)

    def _own_names(self) -> set[str]:
        return {*FrozenWeight.__annotations__, *self.inner_names, "key", "trains_when_thawed"}

    def _has_values_of(self, values: Any) -> bool:
        """Whether `values` are known to be its own, without a look at any."""
        source = frozen_source(values)
        is_alias = source is not None and source.layers is self.layers
        return is_alias and source.is_in_out == self.is_in_out

    def _is_cast_to(self, values: torch.Tensor) -> bool:
        """Most other values differ in the first row already, which spares the expansion."""

        def agree(own: torch.Tensor, given: torch.Tensor) -> bool:
            own = own.to(self.dtype).to(given.dtype)
            return bool(torch.equal(own.to(self.dtype), given.to(self.dtype)))

        own = self.layers[0].rows(torch.zeros((), dtype=torch.int64, device="cpu"))
        given = (values.mT if self.is_in_out else values)[(0,) * (self.ndim - 1)]
        return agree(own, given) and agree(self.dense(), values)

    def _count_expansion(self) -> None:
        self.expansions[0] += 1
        if self.expansions[0] == _EXPANSIONS_TO_WARN:
            # Python shows a text once, so one warning serves the modules of all blocks.
            pattern = pattern_of(self.key.rpartition(".")[0])
            warnings.warn(
                f"The weight of {pattern!r} is frozen, but code keeps reading it, which expands it "
                f"each time. To keep it dense from the start, freeze with skip=[{pattern!r}].",
                stacklevel=1,
            )


def replace(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """Freeze or thaw a parameter. It stays the same object, for optimizers and for ties."""
    if isinstance(values, FrozenWeight):
        values.__dict__.update({private.PARAMETER_MARK: True}, trains_when_thawed=trains(parameter))
    else:
        with torch.inference_mode(False):
            values = values.clone() if values.is_inference() else values
            values = nn.Parameter(values, trains(parameter))
    values.__dict__.update(marks(parameter))
    private.swap(parameter, values)


def trains(parameter: torch.Tensor) -> bool:
    """Now, or once it is thawed."""
    return bool(parameter.requires_grad or getattr(parameter, "trains_when_thawed", False))


def frozen_source(values: Any) -> Any:
    """The frozen weight that `values` are, or are the whole of, but for their dtype; or None."""
    if type(values) is DenseView and values.part is None:
        return values.expansion.frozen
    return values if type(values) is FrozenWeight else None


def marks(parameter: torch.Tensor) -> dict[str, Any]:
    """The attributes that other libraries have put on a parameter."""
    own = parameter._own_names() if isinstance(parameter, FrozenWeight) else set()
    own |= {private.PARAMETER_MARK, private.COMPILER_MARK}
    return {name: value for name, value in vars(parameter).items() if name not in own}


def restored(layers: Layers, shape: Any, strides: Any, dtype: Any, state: dict[str, Any]) -> Any:
    """Pickles name this."""
    weight = FrozenWeight.over(layers, shape, state["is_in_out"], strides)
    weight.move(weight.device, dtype)
    weight.__dict__.update(state)
    return weight


def _layers_of(values: torch.Tensor, is_in_out: bool, options: tuple[Any, bool]) -> Layers:
    W = values.dense() if isinstance(values, Wrapper) else values.detach()
    W = W.mT if is_in_out else W
    matrices = W.unbind() if W.ndim == 3 else [W]
    return tuple(Linear(each).freeze(options[0], quantize_inputs=options[1]) for each in matrices)


def _warn_dense_again(cause: str) -> None:
    mend = "Call xplinear.torch.freeze(model) afterwards."
    warnings.warn(f"{cause}, so it is dense again. {mend}", stacklevel=3)


def _cast(W: FrozenWeight, dtype: Any = None, **options: Any) -> Any:
    """A cast is often assigned back, and a large table's would take more memory than the model."""
    same = {"device": W.device, "layout": W.layout, "memory_format": torch.preserve_format}
    is_cast = dtype in DTYPES and all(not v or v == same.get(k) for k, v in options.items())
    return DenseView.of(W, W.key, Expansion(W.alias(), dtype), dtype) if is_cast else None


class OnMeta(torch.Tensor):  # type: ignore[misc]
    """Dynamo saves the guards of a subclass with its like on meta, and rebuilds it from that."""

    __tensor_unflatten__ = staticmethod(FrozenWeight.__tensor_unflatten__)


def _on_meta(W: FrozenWeight, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    empty = torch.empty_strided(W.shape, W.stride(), dtype=dtype or W.dtype, device="meta")
    return empty.as_subclass(OnMeta) if device == empty.device else None


def _turned(W: FrozenWeight, first: int = 0, second: int = 1) -> Any:
    return W.alias(first % 2 != second % 2) if W.ndim == 2 else None


def _product(X: torch.Tensor, W: FrozenWeight, b: Any, is_in_out: bool) -> Any:
    return products.linear(X, W, b) if W.ndim == 2 and W.is_in_out == is_in_out else None


def _rows(W: FrozenWeight, indices: torch.Tensor, *options: Any) -> Any:
    return None if W.is_in_out else products.rows(indices, W)


def _indexed(W: FrozenWeight, indices: list[Any]) -> Any:
    index = indices[0]
    is_rows = W.ndim == 2 and len(indices) == 1 and index.dtype in (torch.int64, torch.int32)
    return _rows(W, torch.where(index < 0, index + len(W), index)) if is_rows else None


# What needs no dense values: the weight's place among the arguments, and the result or None.
_OPERATIONS: dict[Any, tuple[int, Callable[..., Any]]] = {
    aten.detach.default: (0, FrozenWeight.alias),
    aten.alias.default: (0, FrozenWeight.alias),
    aten.t.default: (0, _turned),
    aten.transpose.int: (0, _turned),
    aten.permute.default: (0, lambda W, order: _turned(W, 0, order[0])),
    # A strict export keeps a copy of every parameter, and reads none.
    aten.clone.default: (0, lambda W, **_: W.alias() if private.is_in_torch_compile() else None),
    aten.empty_like.default: (0, _on_meta),
    private.TO_COPY: (0, _cast),
    aten.embedding.default: (0, _rows),
    aten.index.Tensor: (0, _indexed),
    aten.mm.default: (1, lambda X, W: _product(X, W, None, True)),
    aten.addmm.default: (2, lambda b, X, W, **scales: None if scales else _product(X, W, b, True)),
    aten.linear.default: (
        1,
        lambda X, W, b=None: _product(X, W, b, False) if X.is_nested else None,
    ),
}


class NotTraceableError(private.UnsupportedOperatorException):  # type: ignore[misc]
    """At this error torch.compile ends its graph, and runs the operation eagerly."""

    def __str__(self) -> str:
        return str(refusal("be decomposed, exported to ONNX, or viewed inside a graph"))


def check_recorded_whole(func: Any) -> None:
    """`torch.export` records an operation, and not its steps, which would store the packing."""
    if not tracing.is_exporting() or private.is_recording_steps():
        raise NotTraceableError(func)


def _traced(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation on a tracer's stand-in."""
    is_compiled = private.is_in_torch_compile() and not tracing.is_exporting()
    if func is aten.detach.default and not is_compiled:
        return args[0].alias()

    def values(W: FrozenWeight) -> torch.Tensor:
        if is_compiled and W.packing and not func.is_view:  # a write to a view would be lost
            return products.traced_dense(W)
        check_recorded_whole(func)
        return W.inner0.new_empty_strided(W.shape, W.stride(), dtype=W.dtype)

    args, kwargs = private.tree_map_only(FrozenWeight, values, (args, kwargs))
    return func(*args, **kwargs)
