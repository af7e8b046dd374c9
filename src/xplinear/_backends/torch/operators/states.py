"""The states of torch in which the operators may stand in for torch's own functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from .... import _kernel
from ...._core.routes import Route
from ...._core.typing import Array
from .. import access
from ..access import is_profiling
from ..library import PLAIN

# These change nothing in a call whose operands are tensors.
_HARMLESS_MODES = (DeviceContext, BaseTorchFunctionMode)
# An older compiler cannot tell exporting from compiling, or cannot follow `_traced_obstacle`.
_COMPILER_IS_RECENT = torch.__version__ >= "2.8"
# torch 2.5 fails an internal assertion when a nested vmap meets an operator's own rule.
_NESTS_VMAP_RULES = torch.__version__ >= "2.8"

is_compiling = torch.compiler.is_dynamo_compiling
has_function_modes = torch._C._is_torch_function_mode_enabled
_functorch = torch._C._functorch


def why_not(device: Any, lengths: tuple[Any, ...]) -> str:
    """Why no operator may serve a call that is being planned now; empty if one may."""
    if device.type != "cpu":
        return "the kernel takes only tensors on the CPU"
    if _kernel.ISA is None:
        return _kernel.ABSENCE
    if is_compiling():
        if not _COMPILER_IS_RECENT:
            return "the kernel needs torch 2.8 or later under torch.compile"
        if torch.compiler.is_exporting():
            return "an exported graph must load without xplinear"
        return "an operand is nested" if any(length is None for length in lengths) else ""
    if torch.compiler.is_compiling() or not all(type(length) is int for length in lengths):
        return "a traced graph must load without xplinear"
    return ""


def obstacle(*tensors: Array, may_map: bool = False) -> str | None:
    """Why the operators must not take these tensors now. `may_map` allows `torch.vmap`."""
    if is_compiling():
        return _traced_obstacle(tensors)
    if access.are_usual(*tensors):
        return None
    if has_function_modes():
        if not _modes_are_harmless():
            return "a __torch_function__ override or mode must see the call"
        with torch._C.DisableTorchFunction():
            return obstacle(*tensors, may_map=may_map)
    if torch._C._is_tracing():
        return "torch.jit is tracing"
    if problem := access.why_blind():
        return problem
    if torch._C._len_torch_dispatch_stack():
        return "a dispatch mode must see the call"
    if torch._C._are_functorch_transforms_active():
        kinds = [level.key() for level in _functorch.get_interpreter_stack() or ()]
        may_map = may_map and (_NESTS_VMAP_RULES or len(kinds) == 1)
        is_mapping = may_map and set(kinds) == {_functorch.TransformType.Vmap}
        if not is_mapping or forward_ad._current_level >= 0:
            return "a torch.func transform is active"
        tensors = tuple(map(_unbatched, tensors))
    if access.are_surely_readable(*tensors):
        return None
    return next(filter(None, (access.why_unreadable(t) for t in tensors if t is not None)), None)


def route(run: Callable[..., Array], reason: str, blocked: Callable[..., str | None]) -> Route:
    """A route whose `run` is hidden from harmless modes, which are slow to pass each call on."""
    if is_compiling():
        return Route("kernel", run, reason, blocked)

    def unseen(*operands: Any) -> Array:
        if not has_function_modes():
            return run(*operands)
        with torch._C.DisableTorchFunction():
            return run(*operands)

    return Route("kernel", unseen, reason, blocked)


def needs_dispatcher() -> bool:
    """Whether something that `obstacle` lets pass must see the operator itself."""
    return bool(is_compiling() or is_profiling() or torch._C._are_functorch_transforms_active())


def needs_gradient(*tensors: Array) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:  # a generator would take longer than a small product does
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_plain_backward(*tensors: Array) -> bool:
    """Whether nothing differentiates, batches, traces or watches this backward pass."""
    if is_compiling() or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return obstacle(*tensors) is None


def is_compiling_plainly(value: Any) -> bool:
    """Whether torch.compile may hand `value` to an operator. For use while it traces."""
    if not _COMPILER_IS_RECENT or torch.compiler.is_exporting() or type(value) not in PLAIN:
        return False
    return _traced_obstacle((value,)) is None


def _traced_obstacle(tensors: tuple[Array, ...]) -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a torch.func transform or forward mode is active"
    if not _modes_are_harmless():
        return "a __torch_function__ override or mode must see the call"
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN or tensor.is_nested or tensor.layout != torch.strided:
            return "an operand is not a plain dense tensor"
    return None


def _modes_are_harmless() -> bool:
    return all(type(mode) in _HARMLESS_MODES for mode in _get_current_function_mode_stack())


def _unbatched(tensor: Array) -> Array:
    while tensor is not None and _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor
