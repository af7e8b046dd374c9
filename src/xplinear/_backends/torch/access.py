"""The kernel's access to CPU tensors. `states.py` says when it may have it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import _kernel
from ..._core.typing import OwnArray as Array
from ..._core.typing import Shape
from ..._kernel.access import Access
from . import heuristics
from .library import PLAIN
from .states import KERNEL_READS_TENSORS, guard

# What torch's compiled code allocates with. It skips the dispatcher, and so half of the time.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu
_kernel.threads.borrow_team(torch._C.__file__)


class TorchAccess(Access):
    may_pair = True
    left_to_library = staticmethod(heuristics.left_to_torch)
    # For the routes that have no operator.
    guard = staticmethod(partial(guard, ("profiler",)))

    def maker(self, dtype: str) -> dict[str, Any]:
        return {"empty": _empty_strided, "dtype": getattr(torch, dtype), "needs_strides": True}

    def allocator(self, shape: Shape, dtype: str) -> Callable[[], Array]:
        strides, step = [], 1
        for length in reversed(shape):
            strides.append(step)
            step *= length or 1
        return partial(
            _empty_strided, tuple(shape), tuple(reversed(strides)), getattr(torch, dtype)
        )

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def adapted(*arguments: Any) -> Any:
            described = [
                (a.data_ptr(), a.shape, a.stride(), a) if type(a) in PLAIN else a for a in arguments
            ]
            return function(*described, torch.get_num_threads())

        def direct(*arguments: Any) -> Any:
            return function(*arguments, torch.get_num_threads())

        return direct if KERNEL_READS_TENSORS else adapted

    def each(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        if KERNEL_READS_TENSORS:
            return arrays
        return tuple(None if array is None else self.buffer(array) for array in arrays)

    def buffer(self, array: Array) -> Any:
        # `numpy()` would forbid resizing the storage from then on. NumPy has no bfloat16.
        array = array.detach().resolve_neg()
        return np.from_dlpack(array.view(torch.int16) if array.dtype == torch.bfloat16 else array)

    def writable_buffer(self, array: Array) -> Any:
        # What an older torch exports through DLPack, NumPy takes as read-only.
        return (array.view(torch.int16) if array.dtype == torch.bfloat16 else array).numpy()


ACCESS = TorchAccess()
