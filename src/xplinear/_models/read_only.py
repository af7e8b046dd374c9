"""Tensors that any operation may read, and none may write."""

import re
import sys
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def pattern_of(key: str) -> str:
    """For `skip`: the weight's module, and those whose names differ in their blocks' numbers."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", key.rpartition(".")[0])


def refusal(action: str, key: str = "") -> RuntimeError:
    """`key` is the weight's name in its model, if that is known."""
    module = pattern_of(key)
    skip = f"freeze with skip=[{module!r}]" if module else "name its module in freeze's `skip`"
    return RuntimeError(
        f"{key}: " * bool(key)
        + f"A frozen weight cannot {action}. Call xplinear.torch.thaw(model) first, or {skip}."
    )


class ReadOnly(torch.Tensor):  # type: ignore[misc]
    """It has a shape and a dtype but no memory. Operations get the values of `dense`."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    key = ""  # the name of the weight whose values these are

    @classmethod
    def _blank(cls, shape: Any, dtype: torch.dtype, strides: Any = None) -> Self:
        with torch.inference_mode(False):  # or it could not be a view, nor be saved for backward
            blank: Self = cls._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device="cpu")
        return blank

    def dense(self) -> torch.Tensor:
        """A new ordinary tensor with these values."""
        raise NotImplementedError

    @classmethod
    def shortcut(cls, func: Any, *args: Any, **kwargs: Any) -> Any:
        """The result of an operation that needs no dense values, or NotImplemented."""
        return NotImplemented

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile would trace what runs between its graphs. Importing it takes seconds.
        dispatch = _untraced_dispatch if "torch._dynamo" in sys.modules else ReadOnly._dispatch
        return dispatch(cls, func, args, kwargs or {})

    @staticmethod
    def _dispatch(kind: "type[ReadOnly]", func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _refuse_writing(func, args, kwargs)
        if (result := kind.shortcut(func, *args, **kwargs)) is not NotImplemented:
            return result
        # Inference mode hands over `linear` or `to` whole, where other modes hand over their steps.
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        has_steps = not any(tensor.is_nested for tensor in tensors)
        if has_steps and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        key = next(tensor.key for tensor in tensors if isinstance(tensor, ReadOnly))
        args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor.dense(), (args, kwargs))
        result = func(*args, **kwargs)
        # Writing to a view of a temporary would be lost without a word.
        as_view = partial(_View, key=key)
        return tree_map_only(torch.Tensor, as_view, result) if func.is_view else result

    def apply_(self, *args: Any) -> NoReturn:
        raise refusal("be written to", self.key)

    map_ = map2_ = apply_

    def untyped_storage(self) -> Any:
        storage = super().untyped_storage()
        # torch would copy from its null pointer.
        storage._share_fd_cpu_ = storage._share_filename_cpu_ = partial(_refuse_sharing, self.key)
        return storage

    def share_memory_(self) -> Self:
        """Nothing writes to it, so another process loses nothing by having a copy."""
        return self

    # These read memory without an operation.
    def numpy(self, *, force: bool = False) -> Any:
        array = self.dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.dense().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.dense().__dlpack__(**options)

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec)

    def __repr__(self) -> str:
        return f"Frozen {self.dense()!r}"


_untraced_dispatch = torch._disable_dynamo(ReadOnly._dispatch)


class _View(ReadOnly):
    _values: torch.Tensor

    def __new__(cls, values: torch.Tensor, key: str) -> Self:
        view = cls._blank(values.shape, values.dtype, values.stride())
        view._values, view.key = values, key
        return view

    def dense(self) -> torch.Tensor:
        return self._values.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.dense()


def _refuse_sharing(key: str, *args: Any) -> NoReturn:
    raise refusal("share its storage, which has no memory", key)


def _check_assignment(tensor: torch.Tensor, data: torch.Tensor) -> Any:
    """``tensor.data = weight`` would give an ordinary tensor a null pointer."""
    if isinstance(data, ReadOnly) and not isinstance(tensor, ReadOnly):
        raise refusal("be another tensor's `.data`, though its `.clone()` can", data.key)
    return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, data)


# torch asks this one question before it assigns. Only calls on tensor subclasses have this key.
_ATEN = torch.library.Library("aten", "IMPL")
_ATEN.impl("_has_compatible_shallow_copy_type", _check_assignment, "PythonTLSSnapshot")


def _refuse_writing(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for position, formal in enumerate(func._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(formal.name)
            for leaf in tree_leaves(given):
                if isinstance(leaf, ReadOnly):
                    raise refusal("be written to", leaf.key)
