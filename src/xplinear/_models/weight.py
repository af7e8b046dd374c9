"""The parameter that a frozen module has in place of its dense one."""

import copy
import os
import warnings
import weakref
from typing import Any, NoReturn, Self, cast

import torch
from torch import nn
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._pytree import tree_leaves, tree_map_only

from .._standard.formats import FORMATS
from . import callers
from .compact import Compact
from .deferred import Deferred
from .read_only import ReadOnly, pattern_of, refusal

aten = torch.ops.aten
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_EMPTY = {dtype: torch.frombuffer(bytearray(8), dtype=dtype)[:0] for dtype in DTYPES}
_COPIES = aten.detach.default, aten.clone.default
_PLACE_OF_WEIGHT = {aten.mm.default: 1, aten.addmm.default: 2, aten.linear.default: 1}
_STEP_TRACERS = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FUNCTIONAL
_PROCESS = os.urandom(8).hex()
_LOADED: "weakref.WeakValueDictionary[str, Compact]" = weakref.WeakValueDictionary()
# These would cut dense pieces from every weight, and put them in its place.
_SHARDERS = tuple(
    f"torch.distributed.{name}" for name in ("fsdp", "_composable.fsdp", "tensor.parallel")
)


class FrozenWeight(ReadOnly):
    """Modules that are tied hold the same one, so it changes in place as a parameter does."""

    compact: Compact
    is_in_out: bool  # whether its last two axes are (n, m)
    trains_when_thawed = False
    is_loading = False  # the one time that `copy_` may write
    warned: set[str] | None = None  # the modules that a warning has named; one set for a model
    _traced_inner: torch.Tensor | None = None
    _last_saved: "tuple[str, weakref.ref[torch.Tensor]] | None" = None

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **marks: Any) -> Any:
        """For libraries that rebuild a parameter as ``type(old)(data, requires_grad)``."""
        if not isinstance(data, FrozenWeight):
            warnings.warn(
                "A frozen weight was rebuilt from dense values, so it is dense again. Call "
                "xplinear.torch.freeze(model) afterwards.",
                stacklevel=2,
            )
        return nn.Parameter(data, requires_grad)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def over(cls, compact: Compact, shape: tuple[int, ...], is_in_out: bool) -> Self:
        weight = cls._blank(shape, compact.dtype)
        weight.compact, weight.is_in_out = compact, is_in_out
        return weight

    @classmethod
    def of(cls, parameter: torch.Tensor, is_in_out: bool, *options: Any) -> Self:
        """The frozen parameter. `options` are storage and quantize_inputs."""
        values = parameter.dense() if isinstance(parameter, FrozenWeight) else parameter.detach()
        compact = Compact.of(values.mT if is_in_out else values, *options)
        return cls.in_place_of(parameter, compact, is_in_out)

    @classmethod
    def in_place_of(cls, parameter: torch.Tensor, compact: Compact, is_in_out: bool) -> Self:
        is_frozen = isinstance(parameter, FrozenWeight)
        weight = cls.over(compact, parameter.shape, is_in_out)
        weight.__dict__.update(_marks(parameter), _is_param=True)
        weight.trains_when_thawed = (
            parameter.trains_when_thawed if is_frozen else parameter.requires_grad
        )
        return weight

    def alias(self, is_transposed: bool = False) -> Self:
        """The present values, whatever becomes of this parameter."""
        if self._traced_inner is not None:
            inner = {"_inner": self._traced_inner}
            return cast(Self, self.__tensor_unflatten__(inner, self.is_in_out, self.shape, None))
        shape = self.shape[::-1] if is_transposed else self.shape
        alias = self.over(self.compact, shape, self.is_in_out != is_transposed)
        alias.key, alias.warned = self.key, self.warned
        alias.trains_when_thawed = self.trains_when_thawed
        return alias

    def dense(self) -> torch.Tensor:
        self._check_expanding()
        stack = self.compact.dense()
        values = stack if self.ndim == 3 else stack[0]
        return values.mT.contiguous() if self.is_in_out else values

    def thawed(self, values: torch.Tensor | None = None) -> nn.Parameter:
        with torch.inference_mode(False):
            parameter = nn.Parameter(
                self.dense() if values is None else values, self.trains_when_thawed
            )
        vars(parameter).update(_marks(self))
        return parameter

    def saved(self, state_dict: dict[str, Any], key: str, may_wait: bool) -> torch.Tensor:
        """Dense values for `key`. Tied keys share them, which is how savers tell a tie."""
        if may_wait:
            waiting = (each for each in state_dict.values() if type(each) is Deferred)
            return next(filter(self._is_source_of, waiting), Deferred(self.alias(), self.dtype))
        if self._last_saved is not None:
            earlier_key, reference = self._last_saved
            earlier = reference()
            if earlier is not None and id(state_dict.get(earlier_key)) == id(earlier):
                return earlier.detach()
        values = self.dense()
        self._last_saved = key, weakref.ref(values)
        return values

    def move(self, device: torch.device, dtype: torch.dtype) -> None:
        """`Module.to`. Off the CPU no kernel reads the layers, so it becomes a dense parameter."""
        if device.type != "cpu" or not dtype.is_floating_point:
            self._become(self.dense().to(device, dtype))
        elif dtype != self.dtype:
            is_wider = torch.promote_types(self.compact.frozen_dtype, dtype) == dtype
            if self.compact.options[0] is None and not is_wider:
                self._hold(self.dense().to(dtype))
            else:
                self.compact = copy.copy(self.compact)
                self.compact.dtype = dtype
            torch.Tensor.data.__set__(self, self._blank(self.shape, dtype))

    def copy_(self, values: torch.Tensor, non_blocking: bool = False) -> Self:
        if not self.is_loading:
            raise refusal("be written to", self.key)
        if self._is_source_of(values):
            return self
        values = (values.dense() if isinstance(values, ReadOnly) else values).cpu()
        if self.compact.options[0] is None or not values.is_floating_point():
            values = values.to(self.dtype)
        # Rounding its own values again could move them, the more so after a cast.
        if not torch.equal(values.to(self.dtype), self.dense().to(values.dtype).to(self.dtype)):
            self._hold(values.to(self.dtype))
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """Its own values in another dtype are a cast, as `prepare_model_for_kbit_training` means.

        Another shape or device makes it dense, as `resize_token_embeddings` needs.
        """
        if self._is_source_of(values):
            self.move(self.device, values.dtype)
            return
        values = values.dense() if isinstance(values, ReadOnly) else values
        if (values.shape, values.device) != (self.shape, self.device):
            self._become(values)
        elif values.dtype in DTYPES and torch.equal(values, self.dense().to(values.dtype)):
            self.move(self.device, values.dtype)
        elif values.dtype == self.dtype:
            raise refusal("be written to", self.key)
        else:
            self._warn("was given other values in another dtype, so it is dense again", 2)
            self._become(values)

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

    @classmethod
    def shortcut(cls, func: Any, *args: Any, **kwargs: Any) -> Any:
        """For code that takes `.weight` and multiplies by itself."""
        if func in _COPIES and _is_kept_by_exporter(args[0]):
            return args[0].alias()
        if any(map(_is_traced, tree_leaves((args, kwargs)))):
            check_recorded_whole(func)
            args, kwargs = tree_map_only(_is_traced, _of_its_shape, (args, kwargs))
            return func(*args, **kwargs)
        weight = args[_PLACE_OF_WEIGHT.get(func, 0)]
        if not isinstance(weight, FrozenWeight):
            return NotImplemented
        compact, is_in_out = weight.compact, weight.is_in_out
        if func in (aten.detach.default, aten.alias.default):
            return weight.alias()
        if func is aten._to_copy.default and _is_cast_to_be_assigned(kwargs):
            return Deferred(weight.alias(), kwargs["dtype"])
        if weight.ndim != 2 or kwargs:
            return NotImplemented
        if _is_transposition(func, args):
            return weight.alias(is_transposed=True)
        with torch.no_grad():  # autograd has recorded the operation already
            if func is aten.embedding.default and not is_in_out:
                return compact.rows(args[1])
            if func is aten.linear.default and not is_in_out and args[0].is_nested:
                return compact.product(args[0], args[2] if len(args) > 2 else None)
            if func is aten.mm.default and is_in_out:
                return compact.product(args[0], None)
            if func is aten.addmm.default and is_in_out:
                return compact.product(args[1], args[0])
        return NotImplemented

    # With these two, torch.compile takes it for a tensor. As a plain object, it fails on reaching a
    # second module that holds the weight. A graph reads `compact`, and never the tensor itself.
    def __tensor_flatten__(self) -> tuple[list[str], bool]:
        return ["_inner"], self.is_in_out

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: bool, shape: Any, strides: Any) -> Any:
        """A tracer's stand-in, which has no values."""
        traced = FrozenWeight._blank(shape, inner["_inner"].dtype)
        traced._traced_inner, traced.compact = inner["_inner"], cast(Compact, _NoValues())
        traced.is_in_out = context
        return traced

    @property
    def _inner(self) -> torch.Tensor:
        return _EMPTY[self.dtype] if self._traced_inner is None else self._traced_inner

    def _is_view(self) -> bool:
        """Or a tracer would repeat on its stand-in the operation that made this one."""
        return False

    def __repr__(self) -> str:
        return super().__repr__() if self._traced_inner is None else "A traced frozen weight"

    def __reduce_ex__(self, protocol: Any) -> Any:
        state = self._state()
        if not callers.is_within("torch.export"):
            return _restored, (tuple(self.shape), state)
        # torch pickles a tied weight anew for each of its names, and loads them in that order.
        mark = f"{_PROCESS} {id(self.compact)}"
        if callers.has_exported(lambda each: getattr(each, "compact", None) is self.compact):
            state["compact"] = None
        return _restored_once, (tuple(self.shape), state, mark)

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_saved"}

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        """The layers are immutable, so copies share them."""
        return _restored(self.shape, self._state())

    def _is_source_of(self, values: Any) -> bool:
        """Whether `values` are known to be its own, without a look at any."""
        source = values.source if type(values) is Deferred else values
        is_alias = type(source) is FrozenWeight and source.compact is self.compact
        return is_alias and source.is_in_out == self.is_in_out

    def _check_expanding(self) -> None:
        if level := callers.level_of_forward():
            cost = "is frozen, but the model's own code reads it, which expands it at every call"
            self._warn(cost, level)
        elif callers.is_within(*_SHARDERS) and not callers.is_running("state_dict"):
            raise refusal("be sharded", self.key)

    def _warn(self, problem: str, level: int) -> None:
        """Once for all the modules whose names differ only in their blocks' numbers."""
        pattern = pattern_of(self.key)
        if self.warned is None:
            self.warned = set()
        if pattern not in self.warned:
            self.warned.add(pattern)
            skip = f"skip=[{pattern!r}]" if pattern else "its module in `skip`"
            mend = f"To keep it dense from the start, freeze with {skip}."
            warnings.warn(f"{self.key or 'A weight'} {problem}. {mend}", stacklevel=level + 1)

    def _become(self, values: torch.Tensor) -> None:
        torch.utils.swap_tensors(self, self.thawed(values))

    def _hold(self, values: torch.Tensor) -> None:
        if self.compact.options[0] not in FORMATS:
            raise refusal(f"take new values, as nothing writes {self.compact.options[0]}", self.key)
        self.compact = Compact.of(values.mT if self.is_in_out else values, *self.compact.options)


class NotTraceableError(UnsupportedOperatorException):  # type: ignore[misc]
    def __str__(self) -> str:
        return str(refusal("be exported, or read inside a graph"))


def check_recorded_whole(func: Any) -> None:
    """Only `torch.export` records an operation on a stand-in, and not the steps inside it.

    Those steps would read the stand-in's inner tensor, which has no values.
    """
    if callers.is_within("torch.onnx") or callers.is_running("run_decompositions"):
        raise refusal("be exported to ONNX, or decomposed")
    is_export = getattr(torch.compiler, "is_exporting", bool)()  # which torch 2.5 lacks
    is_export = is_export or callers.is_within("torch.export", "torch._export")
    if not is_export or any(map(torch._C._get_dispatch_mode, _STEP_TRACERS)):
        # At this error torch.compile ends its graph, and runs the operation eagerly.
        raise NotTraceableError(func)


def _is_traced(value: Any) -> bool:
    return isinstance(value, FrozenWeight) and value._traced_inner is not None


def _of_its_shape(traced: FrozenWeight) -> torch.Tensor:
    return traced._inner.new_empty(traced.shape)


class _NoValues:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else refusal("be exported")


def _restored(shape: tuple[int, ...], state: dict[str, Any]) -> FrozenWeight:
    weight = FrozenWeight.over(state["compact"], shape, state["is_in_out"])
    weight.__dict__.update(state)
    return weight


def _restored_once(shape: tuple[int, ...], state: dict[str, Any], mark: str) -> FrozenWeight:
    compact = _LOADED[mark] = state["compact"] or _LOADED[mark]
    return _restored(shape, state | {"compact": compact})


def _marks(parameter: torch.Tensor) -> dict[str, Any]:
    """The attributes that other libraries have put on a parameter."""
    own = {
        *FrozenWeight.__annotations__,
        *vars(FrozenWeight),
        "key",
        "_is_param",
        "_dynamo_static_input_type",
    }
    return {name: value for name, value in vars(parameter).items() if name not in own}


def _is_kept_by_exporter(weight: FrozenWeight) -> bool:
    """`torch.export` keeps a copy of each parameter, or of its stand-in, which nothing reads."""
    is_the_models = callers.level_of_forward() and not callers.is_running("_clone_input")
    is_its_own = weight._traced_inner is not None or not is_the_models
    return is_its_own and callers.is_within("torch.export")


def _is_cast_to_be_assigned(options: dict[str, Any]) -> bool:
    """Then no value is needed, and a large table's would take more memory than the model."""
    return options.get("dtype") in DTYPES and callers.is_running("prepare_model_for_kbit_training")


def _is_transposition(func: Any, args: Any) -> bool:
    if func is aten.transpose.int:
        return bool(args[1] % 2 != args[2] % 2)
    return func is aten.t.default or (func is aten.permute.default and args[1][0] % 2 == 1)
