"""The private names of torch and transformers that the wing uses. A failure says which has gone."""

import ast
import functools
import pkgutil
from pathlib import Path

import pytest
import torch
from tiny_models import build

from xplinear._models import private

# By where each is found: an object that can be imported, or one of `examples`.
NAMES = {
    "torch": "_disable_dynamo _guards _subclasses",
    "torch.utils": "_pytree",
    "torch._C": """_disabled_torch_function_impl _get_dispatch_mode _swap_tensor_impl
        _set_throw_on_mutable_data_ptr _TorchDispatchModeKey _dynamo""",
    "torch:_C._dynamo.eval_frame": "_FrameAction _FrameExecStrategy set_code_exec_strategy",
    "torch:Tensor": "_backward_hooks _is_view _make_wrapper_subclass _post_accumulate_grad_hooks",
    "torch:ops.aten": "_has_compatible_shallow_copy_type _to_copy",
    "torch:ops.aten.mm.default": "_opname _schema",
    "transformers.quantizers.base:HfQuantizer": """_process_model_after_weight_loading
        _process_model_before_weight_loading""",
    "model": """_apply _buffers _hf_peft_config_loaded _keys_to_ignore_on_load_missing
        _keys_to_ignore_on_load_unexpected _keys_to_ignore_on_save _load_from_state_dict _parameters
        _save_to_state_dict _supports_flash_attn _supports_flex_attn _supports_sdpa
        _upload_modified_files""",
    "config": "_attn_implementation",
    "experts": "_apply_gate _is_expert_parallel",
    "jagged": "_maybe_max_seqlen _maybe_min_seqlen _ragged_idx",
}
# These are only set on some objects, so the source that sets or reads each is searched.
IN_SOURCES = {
    "_apply_post_expert_norm": "transformers.integrations.moe",
    "_dynamo_static_input_type": "torch._dynamo.decorators",
    "_is_param": "torch.nn.parameter",
    "_is_quantized": "transformers.quantizers.base",
    "_weight_conversions": "transformers.core_model_loading",
}
LISTED = [(place, name) for place, names in NAMES.items() for name in names.split()]
WING = Path(private.__file__).parent


@functools.cache
def examples():
    model, jagged = build("mixtral"), torch.nested.nested_tensor([[1.0]], layout=torch.jagged)
    experts = model.model.layers[0].mlp.experts
    return {"model": model, "config": model.config, "experts": experts, "jagged": jagged}


@pytest.mark.parametrize(("place", "name"), LISTED)
def test_it_is_still_there(place, name):
    assert hasattr(examples()[place] if place in examples() else pkgutil.resolve_name(place), name)


@pytest.mark.parametrize(("name", "module"), IN_SOURCES.items())
def test_it_is_still_in_use(name, module):
    assert name in Path(pkgutil.resolve_name(module).__file__).read_text("utf-8")


def private_names(path, inherited=True):
    """The attributes with one underscore. `inherited` ones are those of `self` and `super()`."""
    return {
        node.attr
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_"
        if inherited or ast.unparse(node.value) not in ("self", "super()")
    }


def test_they_are_all_listed_and_all_in_one_file():
    assert private_names(Path(private.__file__)) <= {"_C", *IN_SOURCES, *(n for _, n in LISTED)}
    ours = {"_bias", "_key", "_own_names", "_replace", "_count_expansion", "_state", "_weights"}
    for path in WING.glob("*/*.py"):
        assert private_names(path, inherited=False) <= ours, path
