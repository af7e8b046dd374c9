"""A layer's tensors in a state dict, where others beside them may change what they mean."""

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.warning import warn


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
    "Pass the unpacked levels and their scales to FrozenLinear.from_quantized, or multiply them "
    "out and call Linear(W, b).",
)
_SCHEMES = (
    _QUANTIZED,
    _Scheme(
        r"weight_(g|v|u|orig|mask)|parametrizations\.weight\..*",
        "normalized, pruned or parametrized",
        "Call Linear(module.weight, module.bias), or remove the reparametrization before saving.",
    ),
    _Scheme(
        r"(lora|ia3|hada|lokr)_.*|base_layer\.weight",
        "adapted, as by LoRA",
        "Merge the adapter before saving, as peft's merge_and_unload does.",
    ),
)


def check_is_mapping(tensors: Any) -> None:
    if not hasattr(tensors, "keys"):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}, but must map names to arrays. Pass a "
            "module's state_dict(), or what safetensors' load_file returns."
        )


def weight_and_bias(tensors: Mapping[str, Any], prefix: str) -> tuple[Any, Any]:
    """Those of the layer under `prefix`."""
    check_is_mapping(tensors)
    key, keys = prefix + "weight", [str(name) for name in tensors]
    own = [name.removeprefix(prefix) for name in keys if name.startswith(prefix)]
    found = {
        scheme: f"{siblings} show that this layer is {scheme.meaning}"
        for scheme in _SCHEMES
        if (siblings := [prefix + name for name in own if re.fullmatch(scheme.names, name)])
    }
    if key not in tensors:
        nearest = difflib.get_close_matches(key, keys, n=5, cutoff=0)
        causes = "".join(f" {cause}. {scheme.mend}" for scheme, cause in found.items())
        if prefix + "description" in tensors:
            causes = " This is a frozen layer: load it with FrozenLinear.from_state_dict."
        raise KeyError(f"There is no tensor {key!r}. The nearest keys are {nearest}.{causes}")
    weight = tensors[key]
    for scheme, cause in found.items():
        if scheme is _QUANTIZED and _holds_levels(weight):
            raise ValueError(f"{cause}: {key!r} holds levels, not weights. {scheme.mend}")
        # A calibrated or merged checkpoint has its full weights beside such tensors.
        warn(
            f"{cause}, but only {key!r} and the bias are read. {scheme.mend} If {key!r} is "
            "complete as it is, leave the others out."
        )
    return weight, tensors.get(prefix + "bias")


def _holds_levels(weight: Any) -> bool:
    dtype = weight.dtype if hasattr(weight, "dtype") else np.asarray(weight).dtype
    return re.search(r"int|bool|float[468]_", str(dtype).lower()) is not None
