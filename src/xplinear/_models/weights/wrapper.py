"""Tensors that have a shape, strides and a dtype, but no memory that torch could read or write."""

import functools
import re
from typing import Any, NoReturn, Self

import torch
from torch import nn

from .. import private


def pattern_of(name: str) -> str:
    """For `skip`: a module, and those whose names differ in their blocks' numbers."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def refusal(action: str, key: str = "") -> RuntimeError:
    """`key` is the weight's name in its model, if that is known."""
    module = pattern_of(key.rpartition(".")[0])
    skip = f"freeze with skip=[{module!r}]" if module else "name its module in freeze's `skip`"
    return RuntimeError(
        f"{key}: " * bool(key)
        + f"A frozen weight cannot {action}. Call xplinear.torch.thaw(model) first, or {skip}."
    )


class Wrapper(torch.Tensor):  # type: ignore[misc]
    """An operation that `shortcut` does not take gets the values of `dense`."""

    __torch_function__ = private.NO_TORCH_FUNCTION
    key = ""  # the name of the weight whose values these are
    expansion: Any = None  # what takes its writes; without one they are refused

    @classmethod
    def blank(cls, shape: Any, strides: Any, dtype: torch.dtype, offset: Any = None) -> Self:
        _guard_data()
        blank: Self = private.wrapper(cls, shape, strides, offset, dtype)
        return blank

    def dense(self) -> torch.Tensor:
        """An ordinary tensor with these values and strides."""
        raise NotImplementedError

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of an operation that needs no dense values, or NotImplemented."""
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(cls, func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.assign_data(values)

    def assign_data(self, values: torch.Tensor) -> None:
        raise refusal("be written to", self.key)

    def apply_(self, *args: Any) -> NoReturn:
        raise refusal("be written to", self.key)

    map_ = map2_ = apply_

    def share_memory_(self) -> Self:
        """Another process gets a copy."""
        return self

    # These read memory without an operation.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("A frozen weight has no dense memory to share. Allow a copy.")
        return self.detach().clone().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)


class DenseView(Wrapper):
    """A frozen weight's dense values, or a view of them. It is saved as an ordinary tensor."""

    part: torch.Tensor | None  # None for the whole of its expansion, which may not exist yet

    @classmethod
    def of(cls, like: torch.Tensor, key: str, expansion: Any, dtype: Any = None) -> Self:
        """The dense `like` itself, or else the whole of `expansion`, which has its shape."""
        view = cls.blank(like.shape, like.stride(), dtype or like.dtype, like.storage_offset())
        view.part = None if isinstance(like, Wrapper) else like
        view.key, view.expansion = key, expansion
        return view

    def dense(self) -> torch.Tensor:
        return self.expansion.values() if self.part is None else self.part

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if type(view := args[0]) is DenseView and view.part is None:
            if func is torch.ops.aten.detach.default:
                return cls.of(view, view.key, view.expansion)
            if func is torch.ops.aten.copy_.default and view.expansion.takes_whole(args[1]):
                return view
        return NotImplemented

    # safetensors reads the memory itself, and tells ties by its address.
    def data_ptr(self) -> Any:
        return self.dense().data_ptr()

    def untyped_storage(self) -> Any:
        return self.dense().untyped_storage()

    def _as_plain(self, values: torch.Tensor) -> torch.Tensor:
        is_parameter = isinstance(self, nn.Parameter)  # as `load_state_dict(assign=True)` makes it
        return nn.Parameter(values, self.requires_grad) if is_parameter else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(self.dense()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._as_plain(self.dense().clone())

    def __repr__(self) -> str:
        return repr(self.dense())


@private.untraced
def _dispatch(kind: type[Wrapper], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    written = [each for each in private.written_by(func, args, kwargs) if isinstance(each, Wrapper)]
    for each in written:
        # A collective writes later, and a change of shape would not reach the wrapper.
        is_followed = func.namespace != "c10d" and torch.Tag.inplace_view not in func.tags
        if each.expansion is None or not is_followed:
            raise refusal("be written to", each.key)
    if (result := kind.shortcut(func, args, kwargs)) is not NotImplemented:
        return result
    # Inference mode hands over `linear` or `to` whole, where other modes hand over their steps.
    tensors = [T for T in private.tree_leaves((args, kwargs)) if isinstance(T, torch.Tensor)]
    has_steps = not any(tensor.is_nested for tensor in tensors)
    if has_steps and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    for each in written:
        each.expansion.before_writing()
    first = next(tensor for tensor in tensors if isinstance(tensor, Wrapper))
    args, kwargs = private.tree_map_only(Wrapper, lambda tensor: tensor.dense(), (args, kwargs))
    result = func(*args, **kwargs)
    for each in written:
        each.expansion.after_writing()
    # A write to a plain view of the dense values would be lost without a word.
    wrap = functools.partial(DenseView.of, key=first.key, expansion=first.expansion)
    return private.tree_map_only(torch.Tensor, wrap, result) if func.is_view else result


@functools.cache
def _guard_data() -> None:
    """``tensor.data = wrapper`` would leave an ordinary tensor without memory."""

    def check(tensor: torch.Tensor, data: torch.Tensor) -> None:
        if isinstance(data, Wrapper) and not isinstance(tensor, Wrapper):
            if data.expansion is None:
                raise refusal("be another tensor's `.data`, though its `.clone()` can", data.key)
            torch.Tensor.data.__set__(data, data.dense().clone())

    private.before_data_is_assigned(check)
