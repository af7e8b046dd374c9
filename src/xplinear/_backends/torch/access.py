"""The kernel's access to CPU tensors. `states.py` says when it may have it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ... import _kernel
from ..._core import dtypes
from ..._core.typing import Array
from ..._kernel.access import Access
from .library import PLAIN
from .states import KERNEL_READS_TENSORS, obstacle

# Made so that no mode that is active at import sees them.
_TEMPLATES = {
    name: torch.frombuffer(bytearray(16), dtype=getattr(torch, name)) for name in dtypes.SUPPORTED
}
_kernel.threads.borrow_team(torch._C.__file__)


class TorchAccess(Access):
    may_pair = True
    # For the routes that have no operator.
    obstacle = staticmethod(partial(obstacle, ("profiler",)))

    def maker(self, dtype: str) -> tuple[Callable[..., Array], Any]:
        # Half the time of `torch.empty`, most of which goes to parsing its arguments.
        return _TEMPLATES[dtype].new_empty, None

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
