"""The parameter that a frozen module has in place of its dense one."""

import copy
import weakref
from typing import Any, NoReturn, Self, cast

import torch
from torch import nn
from torch._subclasses.fake_tensor import UnsupportedOperatorException
from torch.utils._pytree import tree_leaves

from .compact import Compact
from .read_only import ReadOnly, refusal

aten = torch.ops.aten
DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64
_EMPTY = {dtype: torch.frombuffer(bytearray(8), dtype=dtype)[:0] for dtype in DTYPES}


class FrozenWeight(ReadOnly):
    """Modules that are tied hold the same one, so it changes in place as a parameter does."""

    compact: Compact
    is_in_out: bool  # whether its last two axes are (n, m)
    trains_when_thawed = False
    is_loading = False  # the one time that `copy_` may write
    _traced_inner: torch.Tensor | None = None
    _last_saved: "tuple[str, weakref.ref[torch.Tensor]] | None" = None

    def __new__(cls, compact: Compact, shape: tuple[int, ...], is_in_out: bool) -> Self:
        weight = cls._blank(shape, compact.dtype)
        weight.compact, weight.is_in_out = compact, is_in_out
        return weight

    @classmethod
    def of(cls, parameter: torch.Tensor, is_in_out: bool, *options: Any) -> Self:
        """The frozen parameter. `options` are storage and quantize_inputs."""
        is_frozen = isinstance(parameter, FrozenWeight)
        values = parameter.dense() if is_frozen else parameter.detach()
        compact = Compact.of(values.mT if is_in_out else values, *options)
        weight = cls(compact, values.shape, is_in_out)
        weight.__dict__.update(_marks(parameter), _is_param=True)
        weight.trains_when_thawed = (
            parameter.trains_when_thawed if is_frozen else parameter.requires_grad
        )
        return weight

    def dense(self) -> torch.Tensor:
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

    def saved(self, state_dict: dict[str, Any], key: str) -> torch.Tensor:
        """Dense values for `key`. Tied keys share them, which is how savers tell a tie."""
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
            self.data = self.dense().to(device, dtype)
        elif dtype != self.dtype:
            if self.compact.options[0] is None:
                self._hold(self.dense().to(dtype))
            else:
                self.compact = copy.copy(self.compact)
                self.compact.dtype = dtype
            torch.Tensor.data.__set__(self, self._blank(self.shape, dtype))

    def copy_(self, values: torch.Tensor, non_blocking: bool = False) -> Self:
        if not self.is_loading:
            raise refusal("be written to")
        values = values.dense() if isinstance(values, ReadOnly) else values
        values = values.to("cpu", self.dtype)
        # Rounding its own values again could move them.
        if not torch.equal(values, self.dense()):
            self._hold(values)
        return self

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """Another shape, dtype or device makes it dense, as `resize_token_embeddings` needs."""
        if isinstance(values, FrozenWeight) and values.compact is self.compact:
            return
        if (values.shape, values.dtype, values.device) == (self.shape, self.dtype, self.device):
            raise refusal("be written to")
        values = values.dense() if isinstance(values, ReadOnly) else values
        torch.utils.swap_tensors(self, self.thawed(values))

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted:
            raise refusal("be trained")
        self.trains_when_thawed = False

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @classmethod
    def shortcut(cls, func: Any, *args: Any, **kwargs: Any) -> Any:
        """For code that takes `.weight` and multiplies by itself."""
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, FrozenWeight) and each._traced_inner is not None:
                # At this error torch.compile ends its graph, and runs the operation eagerly.
                raise _NotTraceableError(func)
        weight = args[-1] if func in (aten.mm.default, aten.addmm.default) else args[0]
        if not isinstance(weight, FrozenWeight):
            return NotImplemented
        compact, is_in_out = weight.compact, weight.is_in_out
        if func in (aten.detach.default, aten.alias.default):
            return cls(compact, weight.shape, is_in_out)
        if weight.ndim != 2 or kwargs:
            return NotImplemented
        if _is_transposition(func, args):
            return cls(compact, weight.shape[::-1], not is_in_out)
        with torch.no_grad():  # autograd has recorded the operation already
            if func is aten.embedding.default and not is_in_out:
                return compact.rows(args[1])
            if func is aten.mm.default and is_in_out:
                return compact.product(args[0], None)
            if func is aten.addmm.default and is_in_out:
                return compact.product(args[1], args[0])
        return NotImplemented

    # With these two, torch.compile takes it for a tensor. As a plain object, it fails on reaching a
    # second module that holds the weight. A graph reads `compact`, and never the tensor itself.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["_inner"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], context: None, shape: Any, strides: Any) -> Any:
        """A tracer's stand-in, which has no values."""
        traced = FrozenWeight._blank(shape, inner["_inner"].dtype)
        traced._traced_inner, traced.compact = inner["_inner"], cast(Compact, _NoValues())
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
        state = {name: value for name, value in vars(self).items() if name != "_last_saved"}
        return _restored, (tuple(self.shape), state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        """The layers are immutable, so copies share them."""
        return _restored(*self.__reduce_ex__(None)[1])

    def _hold(self, values: torch.Tensor) -> None:
        self.compact = Compact.of(values.mT if self.is_in_out else values, *self.compact.options)


class _NotTraceableError(UnsupportedOperatorException):  # type: ignore[misc]
    def __str__(self) -> str:
        return str(refusal("be exported, or read inside a graph"))


class _NoValues:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else refusal("be exported")


def _restored(shape: tuple[int, ...], state: dict[str, Any]) -> FrozenWeight:
    weight = FrozenWeight(state["compact"], shape, state["is_in_out"])
    weight.__dict__.update(state)
    return weight


def _marks(parameter: torch.Tensor) -> dict[str, Any]:
    """The attributes that other libraries have put on a parameter."""
    own = {
        *FrozenWeight.__annotations__,
        *vars(FrozenWeight),
        "_is_param",
        "_dynamo_static_input_type",
    }
    return {name: value for name, value in vars(parameter).items() if name not in own}


def _is_transposition(func: Any, args: Any) -> bool:
    if func is aten.transpose.int:
        return bool(args[1] % 2 != args[2] % 2)
    return func is aten.t.default or (func is aten.permute.default and args[1][0] % 2 == 1)
