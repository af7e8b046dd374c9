"""The kernel's access to CPU tensors, where torch cannot tell the difference."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd import forward_ad

from ... import _kernel
from ..._core import dtypes
from ..._core.typing import Array, Shape
from ..._kernel.access import Access
from .library import PLAIN

# No public call sees functorch transforms or dispatch modes. Without these, stay on F.linear.
_transforms_are_active: Any = getattr(torch._C, "_are_functorch_transforms_active", None)
_count_dispatch_modes: Any = getattr(torch._C, "_len_torch_dispatch_stack", None)
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
# Made so that no mode that is active at import sees them.
_TEMPLATES = {
    name: torch.frombuffer(bytearray(16), dtype=getattr(torch, name)) for name in dtypes.SUPPORTED
}


class _Gate(NamedTuple):
    """The checks of `obstacle` as C functions, for the kernel to make on a repeated call.

    It goes ahead only if they all have their usual answers. Else `obstacle` decides.
    """

    is_tracing: Callable[[], bool]
    is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled
    requires_grad: Callable[[Array], bool] = attrgetter("requires_grad")
    is_negated: Callable[[Array], bool] = torch.Tensor.is_neg
    storage_of: Callable[[Array], Any] = torch.Tensor.untyped_storage
    bytes_of_storage: Callable[[Any], int] = torch.UntypedStorage.nbytes
    storage_offset: Callable[[Array], int] = torch.Tensor.storage_offset
    threads: Callable[[], int] = torch.get_num_threads


def _introduce_tensors() -> bool:
    """Whether the kernel reads tensors itself, which needs a torch that has all these."""
    try:
        exchange = torch.Tensor.__dlpack_c_exchange_api__
        usual_state = {
            torch._C._is_tracing: False,
            torch._C._is_any_autocast_enabled: False,
            torch._C._is_torch_function_mode_enabled: False,
            torch._C._are_functorch_transforms_active: False,
            torch._C._len_torch_dispatch_stack: 0,
            partial(getattr, forward_ad, "_current_level"): -1,
            partial(getattr, torch.autograd.profiler, "_is_profiler_enabled"): False,
        }
    except AttributeError:
        return False
    gate = _Gate(torch._C._is_tracing)
    return _kernel.ISA is not None and _kernel.native.know_tensors(
        PLAIN, exchange, gate, usual_state
    )


KERNEL_READS_TENSORS = _introduce_tensors()
# Whether these are None or readable tensors, and nothing traces, transforms, casts or profiles.
# They may need gradients. False settles nothing. Not for use while torch.compile traces.
are_usual: Callable[..., bool] = (
    _kernel.native.are_usual if KERNEL_READS_TENSORS else lambda *_: False
)
_kernel.threads.borrow_team(torch._C.__file__)


class TorchAccess(Access):
    may_pair = True

    def __init__(self) -> None:
        super().__init__(_allocator)
        self.obstacle = obstacle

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


def obstacle(*operands: Any) -> str | None:
    """Why the kernel must not read these operands now, or None."""
    if torch.jit.is_tracing():
        return "torch.jit is tracing"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if torch.overrides.has_torch_function(operands):
        return "a __torch_function__ override or mode must see the call"
    if problem := why_blind():
        return problem
    if _transforms_are_active():
        return "a torch.func transform is active"
    if _count_dispatch_modes():
        return "a dispatch mode must see the call"
    is_recording, is_known = torch.is_grad_enabled(), are_surely_readable(*operands)
    for operand in operands if is_recording or not is_known else ():
        if operand is not None and isinstance(operand, torch.Tensor):
            if is_recording and operand.requires_grad:
                return "an operand needs a gradient"
            if not is_known and (problem := why_unreadable(operand)):
                return problem
    return None


def obstacle_or_profiler(*operands: Any) -> str | None:
    return "the profiler shows only operators" if is_profiling() else obstacle(*operands)


def are_surely_readable(*operands: Any) -> bool:
    """The kernel's own check, which is ten times as quick as `why_unreadable`."""
    is_usual = KERNEL_READS_TENSORS and forward_ad._current_level < 0
    return bool(is_usual and _kernel.native.are_readable(*operands))


def why_blind() -> str | None:
    if _transforms_are_active is None or _count_dispatch_modes is None:
        return "this torch does not tell whether a transform or a dispatch mode is active"
    return None


def values_are_at_hand(tensor: Array) -> bool:
    """Whether Python may branch on them: a plain CPU tensor that nothing traces or transforms."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) not in PLAIN:
        return False
    probes = _transforms_are_active, _count_dispatch_modes
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and all(probe is not None and not probe() for probe in probes)


def _allocator(shape: Shape, dtype: str) -> Callable[[], Array]:
    # Half the time of `torch.empty`, most of which goes to parsing its arguments.
    return partial(_TEMPLATES[dtype].new_empty, *(shape or [shape]))


def why_unreadable(tensor: Array) -> str | None:
    if type(tensor) not in PLAIN:
        return "an operand is a tensor subclass"
    if tensor.is_nested:
        return "an operand is nested"
    if forward_ad.unpack_dual(tensor).tangent is not None:
        return "an operand has a forward-mode tangent"
    if tensor.is_neg():
        return "an operand is a lazily negated view"
    return None if has_its_memory(tensor) else "an operand's elements are not in dense storage"


def has_its_memory(tensor: Array) -> bool:
    """False for shrunken storage, as FSDP leaves it, and for sparse tensors and wrappers."""
    try:
        available = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:
        return False
    if tensor.is_contiguous():
        extent = tensor.numel()
    else:
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((length - 1) * stride for length, stride in pairs)
    return bool((tensor.storage_offset() + extent) * tensor.itemsize <= available)


ACCESS = TorchAccess()
