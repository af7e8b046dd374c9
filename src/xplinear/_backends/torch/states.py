"""What the kernel may take: one table of torch's states, and what a tensor must be.

The kernel asks the table's questions itself on a repeated call, and goes ahead if every answer is
the usual one. Otherwise `guard` decides, for a route that names the states which it serves.
"""

from collections.abc import Callable, Collection
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ... import _kernel
from ..._core.typing import OwnArray as Array
from . import tracing
from .library import PLAIN

# These change nothing in a call whose operands are tensors, so every route hides from them.
_HARMLESS_MODES = (DeviceContext, BaseTorchFunctionMode)
# An older torch cannot tell exporting from compiling, cannot follow `traced_guard`, and fails
# an internal assertion when a nested vmap meets an operator's own rule.
_IS_RECENT = torch.__version__ >= "2.8"
_functorch = torch._C._functorch

is_compiling = torch.compiler.is_dynamo_compiling
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
is_casting: Callable[[], bool] = partial(torch.is_autocast_enabled, "cpu")
has_function_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
# For what no public call sees.
has_transforms: Callable[[], bool] = torch._C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack


def _has_harmful_modes() -> bool:
    return not all(type(mode) in _HARMLESS_MODES for mode in _get_current_function_mode_stack())


def _is_only_mapping() -> bool:
    kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
    is_mapping = set(kinds) == {_functorch.TransformType.Vmap} and forward_ad._current_level < 0
    return is_mapping and (_IS_RECENT or len(kinds) == 1)


class State(NamedTuple):
    question: Callable[[], Any]  # a C function, which is quick but may raise a false alarm
    usual_answer: Any
    reason: str
    confirm: Callable[[], bool] = lambda: True


STATES = {
    "jit": State(torch._C._is_tracing, False, "torch.jit is tracing"),
    "autocast": State(torch._C._is_any_autocast_enabled, False, "autocast is on", is_casting),
    "function mode": State(
        has_function_modes, False, "a __torch_function__ mode must see the call", _has_harmful_modes
    ),
    "dispatch mode": State(count_dispatch_modes, 0, "a dispatch mode must see the call"),
    "transform": State(
        has_transforms, False, "a torch.func transform is active", lambda: not _is_only_mapping()
    ),
    "vmap": State(has_transforms, False, "a torch.func transform is active"),
    # Only an operand's own tangent is in the way.
    "forward mode": State(partial(getattr, forward_ad, "_current_level"), -1, "", lambda: False),
    "profiler": State(
        partial(getattr, torch.autograd.profiler, "_is_profiler_enabled"),
        False,
        "the profiler shows only operators",
    ),
}
# A route may also serve "gradient", where an operand needs one, and "compiler".


def guard(served: Collection[str], *tensors: Any) -> str | None:
    """Why a route that serves these states must not take these tensors now, or None."""
    if is_compiling():
        return traced_guard(*tensors) if "compiler" in served else "torch.compile is tracing"
    if "gradient" not in served and needs_gradient(*tensors):
        return "an operand needs a gradient"
    if _are_usual(*tensors):
        return None
    for name, (question, usual_answer, reason, confirm) in STATES.items():
        if question() != usual_answer and name not in served and confirm():
            return reason
    with torch._C.DisableTorchFunction():
        return why_unreadable(*map(_unbatched, tensors) if has_transforms() else tensors)


def traced_guard(*tensors: Any) -> str | None:
    """The questions that a compiler can answer. Its graph checks them again at every call."""
    if not _IS_RECENT:
        return "the kernel needs torch 2.8 or later under torch.compile"
    if tracing.is_exporting():
        return "an exported graph must load without xplinear"
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward mode is active"
    if _has_harmful_modes():
        return "a __torch_function__ mode must see the call"
    for each in tensors:
        if each is None:
            continue
        if each.__class__ not in PLAIN or each.is_nested or each.layout != torch.strided:
            return "an operand is not a plain dense tensor"
    return None


def why_not(device: Any, lengths: tuple[Any, ...]) -> str:
    """Why the kernel can serve a call that is being planned in no state; empty if it may."""
    if device.type != "cpu":
        return "the kernel takes only tensors on the CPU"
    if is_compiling():
        is_nested = any(length is None for length in lengths)
        return "an operand is nested" if is_nested else traced_guard() or ""
    # Symbolic and ragged lengths are not ints, and comparing them would constrain them.
    if tracing.is_compiling() or not all(type(length) is int for length in lengths):
        return "a traced graph must load without xplinear"
    return ""


def why_unreadable(*tensors: Any) -> str | None:
    if forward_ad._current_level < 0 and _are_readable(*tensors):
        return None
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            continue
        if type(tensor) not in PLAIN:
            return "an operand is a tensor subclass"
        if tensor.is_nested:
            return "an operand is nested"
        if has_tangent(tensor):
            return "an operand has a forward-mode tangent"
        if tensor.is_neg():
            return "an operand is a lazily negated view"
        if not _has_its_memory(tensor):
            return "an operand's elements are not in dense storage"
    return None


def check_memory(*tensors: Array) -> None:
    """For an operator: a compiled graph's guards do not notice that storage has been freed."""
    if not _are_readable(*tensors) and not all(t is None or _has_its_memory(t) for t in tensors):
        raise RuntimeError("An operand's storage is smaller than its shape needs.")


def needs_gradient(*tensors: Any) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator would take longer than a small product does
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                return True
    return False


def needs_dispatcher() -> bool:
    """Whether something that `guard` lets pass must see the operator itself."""
    return bool(is_compiling() or is_profiling() or has_transforms() or count_dispatch_modes())


def has_tangent(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None


def _has_its_memory(tensor: Array) -> bool:
    """False for shrunken storage, as FSDP leaves it, and for sparse tensors and wrappers."""
    try:
        available = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    except RuntimeError:
        return False
    extent = tensor.numel()
    if not tensor.is_contiguous():
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        extent = 1 + sum((length - 1) * stride for length, stride in pairs)
    return not extent or bool((tensor.storage_offset() + extent) * tensor.itemsize <= available)


def _unbatched(tensor: Any) -> Any:
    while isinstance(tensor, torch.Tensor) and _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _introduce_tensors() -> bool:
    """Whether the kernel reads tensors and asks the questions itself. That needs a recent torch."""
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if _kernel.ISA is None or exchange is None:
        return False
    # No mode may see the example made.
    with torch._C.DisableTorchFunction():
        example = torch.frombuffer(bytearray(4), dtype=torch.float32)
        questions = {
            "is_negated": example.is_neg,
            "storage_of": example.untyped_storage,
            "bytes_of_storage": example.untyped_storage().nbytes,
            "storage_offset": example.storage_offset,
            "requires_grad": attrgetter("requires_grad"),
            "is_tracing": torch._C._is_tracing,
            "is_grad_enabled": torch.is_grad_enabled,
            "threads": torch.get_num_threads,
        }
    usual = {state.question: state.usual_answer for state in STATES.values()}
    return bool(_kernel.native.know_tensors(PLAIN, exchange, questions, usual))


KERNEL_READS_TENSORS = _introduce_tensors()
# The kernel's own checks are ten times as quick. False settles nothing.
_are_usual, _are_readable = (
    (_kernel.native.are_usual, _kernel.native.are_readable)
    if KERNEL_READS_TENSORS
    else (lambda *_: False,) * 2
)
