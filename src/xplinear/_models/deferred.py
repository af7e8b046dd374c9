"""Dense values that take no memory until something uses them."""

from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves

from .read_only import ReadOnly

_DESCRIBING = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(torch.Tensor, name).__get__ for name in ("layout", "is_meta", "is_cpu", "nbytes")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "element_size")),
    torch.Tensor.is_floating_point,
}


class Deferred(ReadOnly):
    """At its first use, other than to describe it, this very object becomes an ordinary tensor."""

    source: ReadOnly

    def __new__(cls, source: ReadOnly, dtype: torch.dtype) -> Self:
        deferred = cls._blank(source.shape, dtype)
        deferred.source, deferred.key = source, source.key
        return deferred

    def dense(self) -> torch.Tensor:
        return self.source.dense().to(self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func in _DESCRIBING:
                return func(*args, **kwargs or {})
            for each in tree_leaves((args, kwargs)):
                if type(each) is Deferred:
                    each._settle()
        return func(*args, **kwargs or {})

    def _settle(self) -> None:
        with torch.inference_mode(False):
            torch.utils.swap_tensors(self, self.dense().detach())

    share_memory_, untyped_storage = torch.Tensor.share_memory_, torch.Tensor.untyped_storage

    def numpy(self, *, force: bool = False) -> Any:
        return self.detach().numpy(force=force)
