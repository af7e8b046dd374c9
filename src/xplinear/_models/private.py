"""All that the wing uses of the private parts of torch and transformers.

The exception is a subclass, which has to spell the methods that it overrides or inherits.
`test_private_names.py` lists both kinds, and says which one a new release has dropped.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, UnsupportedOperatorException
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "UnsupportedOperatorException", "tree_leaves", "tree_map_only"]

EXTENSION = torch._C  # whose questions Dynamo leaves in its graph
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default
# What torch and its compiler note on a parameter of a subclass.
PARAMETER_MARK, COMPILER_MARK = "_is_param", "_dynamo_static_input_type"
# Every call on a tensor subclass has this dispatch key, above autograd's and autocast's.
SUBCLASS_KEY = "PythonTLSSnapshot"

without_function_modes = torch._C.DisableTorchFunction
_ATEN = torch.library.Library("aten", "IMPL")


def parameters(module: nn.Module) -> dict[str, Any]:
    held: dict[str, Any] = module._parameters
    return held


def buffers(module: nn.Module) -> dict[str, Any]:
    held: dict[str, Any] = module._buffers
    return held


def wrapper(kind: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype) -> Any:
    """A tensor with no memory. C code that asks for its address gets an error, not a null."""
    with torch.inference_mode(False):  # or it could not be a view, nor be saved for backward
        blank = kind._make_wrapper_subclass(
            kind, shape, strides, offset, dtype=dtype, device="cpu", storage_size=0
        )
    torch._C._set_throw_on_mutable_data_ptr(blank)
    return blank


def no_storage() -> Any:
    """For a wrapper to hand out. `set_` would resize its own, and then read from address 0."""
    with without_function_modes():
        holder = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        torch._C._set_throw_on_mutable_data_ptr(holder)
        return holder.untyped_storage()


def swap(one: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors`, which refuses a parameter that was ever compiled or viewed."""
    torch.clear_autocast_cache()
    torch._C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(one, name)) is not None:
            setattr(one, name, hooks)  # which hands them to autograd again


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if func.namespace == "c10d" and func._opname.endswith("_"):  # whose schemas do not say
        return list(tree_leaves(args[0]))
    if not func._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(formal.name)
        for position, formal in enumerate(func._schema.arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
    ]
    return list(tree_leaves(written))


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compile would trace what runs between its graphs. Importing it takes seconds."""
    disabled = torch._disable_dynamo(function)

    def call(*args: Any) -> Any:
        return (disabled if "torch._dynamo" in sys.modules else function)(*args)

    return call


def never_compile(function: Callable[..., Any]) -> None:
    """Unlike `untraced`, this leaves no frame around it that would show the arguments."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "skip_code"):  # as torch 2.5 has it
        frames.skip_code(function.__code__)
    else:
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def is_recording_steps() -> bool:
    """Whether a tracer records the operations inside `__torch_dispatch__`, not the one outside."""
    modes = torch._C._TorchDispatchModeKey
    return any(map(torch._C._get_dispatch_mode, (modes.PROXY, modes.FUNCTIONAL)))


def is_in_torch_compile() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def before_data_is_assigned(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """``tensor.data = subclass`` tells the subclass nothing, but torch first asks this question."""
    question = torch.ops.aten._has_compatible_shallow_copy_type.default

    def answer(tensor: torch.Tensor, data: torch.Tensor) -> Any:
        check(tensor, data)
        return question.decompose(tensor, data)

    _ATEN.impl(question, answer, SUBCLASS_KEY)


def jagged_like(X: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    # torch 2.5 has no such properties, and finds these lengths again when it needs them.
    known = getattr(X, "_maybe_min_seqlen", None), getattr(X, "_maybe_max_seqlen", None)
    nested = torch.nested.nested_tensor_from_jagged
    return nested(values, X.offsets(), X.lengths(), X._ragged_idx, *known)


def attention_implementation(config: Any) -> Any:
    return getattr(config, "_attn_implementation", None)


def has_sdpa(model: Any) -> Any:
    """None if it is no model of transformers."""
    return getattr(model, "_supports_sdpa", None)


def has_other_attention_kernels(model: Any) -> bool:
    return any(getattr(model, name, 0) for name in ("_supports_flash_attn", "_supports_flex_attn"))


def are_spread(experts: nn.Module) -> bool:
    return bool(getattr(experts, "_is_expert_parallel", False))


def saves_only_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def prepare_to_save(model: Any, needed: set[str]) -> set[str]:
    """Keep transformers from renaming and splitting. Gives the keys that it still leaves out."""
    model._weight_conversions = []
    dropped = model._keys_to_ignore_on_save = set(model._keys_to_ignore_on_save or ()) - needed
    return dropped


@contextlib.contextmanager
def before_upload(model: Any, step: Callable[[], None]) -> Iterator[None]:
    """Between `save_pretrained`'s writing of a folder and its pushing, where it has no hook."""

    def upload(*args: Any, **kwargs: Any) -> Any:
        step()
        return type(model)._upload_modified_files(model, *args, **kwargs)

    model._upload_modified_files = upload
    try:
        yield
    finally:
        del model._upload_modified_files


def ignore_on_load(model: Any, missing: Iterable[str], unexpected: str) -> None:
    """Keep the keys that match these patterns out of transformers' report."""
    absent, extra = model._keys_to_ignore_on_load_missing, model._keys_to_ignore_on_load_unexpected
    model._keys_to_ignore_on_load_missing = {*(absent or ()), *missing}
    model._keys_to_ignore_on_load_unexpected = {*(extra or ()), unexpected}


def forget_quantization(config: Any) -> None:
    for name in ("quantization_config", "_is_quantized"):
        vars(config).pop(name, None)
