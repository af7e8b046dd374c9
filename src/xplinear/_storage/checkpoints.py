"""A layer's tensors in a state dict, where others beside them may change what they mean."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class _Scheme(NamedTuple):
    names: str  # a pattern for what follows the prefix
    meaning: str
    mend: str


_QUANTIZED = _Scheme(
    # GPTQ and AWQ; compressed-tensors, FP8, quanto, MLX and HQQ; bitsandbytes; torch.ao.
    r"qweight|qzeros|g_idx|W_q|SCB|_packed_params\..*|(weight|w)?[._]*(q?scal(e|es|er|ing)|zeros?"
    r"|zero_points?|biases|offsets?|shift|packed|global_scale|absmax|quant_(map|state|scale))"
    r"(_\w*)?|weight\.(_data|quant_state\..*)|(weight_quantizer|weight_fake_quant)\..*",
    "quantized",
    "Read a GPTQ, AWQ or MLX checkpoint with FrozenLinear.from_checkpoint. Otherwise pass the "
    "levels and their scales to FrozenLinear.from_quantized, or multiply them out and call "
    "Linear(W, b).",
)
_APPLY = "Apply them to the weight and the bias, and call Linear(W, b)."
_SCHEMES = (
    _QUANTIZED,
    _Scheme(
        r"(weight|bias)_(g|v|u|orig|mask)|parametrizations\.(weight|bias)\..*",
        "normalized, pruned or parametrized",
        "Call Linear(module.weight, module.bias), or remove the reparametrization before saving.",
    ),
    _Scheme(
        r"(lora|ia3|hada|lokr|oft|boft|vera|delta)[._].*|base_layer\..*",
        "adapted, as by LoRA",
        "Merge the adapter before saving, as peft's merge_and_unload does.",
    ),
    _Scheme(
        r"(weight|bias)\..*|(.*[._])?(pre_quant|act_pre|smooth)_scales?",
        "more than a weight and a bias",
        _APPLY,
    ),
)
# Scales that only say how a faster kernel may round X or the result.
_UNRELATED = r"(input|output|activation|[qkv]|kv)_(scale|zero_point)(_ub)?"


class MissingTensorError(KeyError, ValueError):
    """The prefix is wrong, or else the tensors are damaged."""


def missing(tensors: Mapping[str, Any], key: str, mend: str = "") -> MissingTensorError:
    nearest = difflib.get_close_matches(key, [str(name) for name in tensors], n=5, cutoff=0)
    return MissingTensorError(f"There is no tensor {key!r}. The nearest keys are {nearest}.{mend}")


def check_is_mapping(tensors: Any) -> None:
    if not hasattr(tensors, "keys"):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}, but must map names to arrays. Pass a "
            "module's state_dict(), or what safetensors' load_file returns."
        )


def weight_and_bias(tensors: Mapping[str, Any], prefix: str) -> tuple[Any, Any]:
    """Those of the layer under `prefix`. Whatever else it may compute with is refused."""
    check_is_mapping(tensors)
    key, own = prefix + "weight", names_under(tensors, prefix)
    found = {}
    for name in ("weight", "bias"):
        pruned = [f"{name}_orig", f"{name}_mask"]  # as torch.nn.utils.prune leaves them
        if name in own:
            found[name] = tensors[prefix + name]
        elif all(each in own for each in pruned):
            found[name] = tensors[prefix + pruned[0]] * tensors[prefix + pruned[1]]
            own = [each for each in own if each not in pruned]
    causes = {
        scheme: f"{siblings} show that this layer is {scheme.meaning}"
        for scheme in _SCHEMES
        if (siblings := [prefix + name for name in own if re.fullmatch(scheme.names, name)])
    }
    if "weight" not in found:
        mend = "".join(f" {cause}. {scheme.mend}" for scheme, cause in causes.items())
        if prefix + "description" in tensors:
            mend = " This is a frozen layer: load it with FrozenLinear.from_state_dict."
        raise missing(tensors, key, mend)
    # A calibrated or merged checkpoint has its full weights beside such tensors.
    if_whole = f"If {key!r} and the bias are complete as they are, pass only those."
    for scheme, cause in causes.items():
        if scheme is _QUANTIZED and _holds_levels(found["weight"]):
            raise ValueError(f"{cause}: {key!r} holds levels, not weights. {scheme.mend}")
        raise ValueError(f"{cause}. {scheme.mend} {if_whole}")
    if unknown := [prefix + name for name in own if _may_matter(tensors, prefix, name)]:
        raise ValueError(f"{unknown} may change what this layer computes. {_APPLY} {if_whole}")
    return found["weight"], found.get("bias")


def names_under(tensors: Mapping[str, Any], prefix: str) -> list[str]:
    keys = (key for key in tensors if isinstance(key, str) and key.startswith(prefix))
    return [key.removeprefix(prefix) for key in keys]


def _may_matter(tensors: Mapping[str, Any], prefix: str, name: str) -> bool:
    """Whether it is a tensor of the layer's own module, other than a counter."""
    if "." in name or re.fullmatch(_UNRELATED, name):
        return False
    if name.endswith(("weight", "bias")):  # "head_weight" may be another layer's in a flat dict
        return name not in ("weight", "bias") and prefix.endswith(".")
    value = tensors[prefix + name]
    if not hasattr(value, "shape"):
        return isinstance(value, float)
    return len(value.shape) > 0 or not _holds_levels(value)


def _holds_levels(weight: Any) -> bool:
    dtype = weight.dtype if hasattr(weight, "dtype") else np.asarray(weight).dtype
    return re.search(r"int|bool|float[468]_", str(dtype).lower()) is not None
