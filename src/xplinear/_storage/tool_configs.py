"""What the config of a GPTQ, AWQ or MLX checkpoint says of one layer."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

_SYNONYMS = {"w_bit": "bits", "q_group_size": "group_size", "method": "quant_method"}
# Where any of these is set, the layer computes with more than its levels and scales.
_EXTRAS = {
    **dict.fromkeys(
        ("rotation", "rotation_config", "spinquant_config", "hadamard_config"), "rotates its inputs"
    ),
    "adapter": "has an adapter",
    "activation": "quantizes its inputs",
    "is_marlin_format": "is packed for Marlin",
}
_AUTO_ROUND_PACKINGS: dict[str, "Packing"] = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
# From the first of these up to the second, GPTQModel subtracts 1 from whole words of zero points.
_BORROWING_VERSIONS = (0, 9), (7, 7)

Packing = Literal["gptq", "gptq_v2", "awq", "mlx"]


class LayerConfig(NamedTuple):
    packing: Packing
    bits: int
    group_size: int | None  # None for the whole row
    is_symmetric: bool
    needs_g_idx: bool
    borrows: bool  # whether a zero point of 0 is known to have borrowed from its neighbour


def unreadable(prefix: str, cause: str, mend: str = "") -> ValueError:
    mend = mend or "Expand it with the tool that wrote it, and freeze a Linear of the result."
    return ValueError(f"The layer under {prefix!r} cannot be read exactly: {cause}. {mend}")


def layer_config(config: Any, prefix: str, likely_method: str) -> LayerConfig:
    """`likely_method` is what the tensors look like, for a config that names none."""
    given = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(given, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}, but must be a dict: the quantization_config, or "
            "MLX's quantization, of the model's config.json."
        )
    settings = {_SYNONYMS.get(key, str(key)): value for key, value in given.items()}
    settings |= _overrides(settings, prefix)
    bits, size = settings.get("bits"), settings.get("group_size")
    method = _text(settings.get("quant_method") or likely_method)
    packing = _packing(settings, prefix, method)
    if type(bits) is not int or type(size) is not int or not (size > 0 or size == -1):
        raise ValueError(
            f"config has bits={bits!r} and group_size={size!r}, but needs whole numbers. Pass the "
            "quantization_config, or MLX's quantization, of the model's config.json."
        )
    for key, meaning in _EXTRAS.items():
        if settings.get(key):
            raise unreadable(prefix, f"config has {key}={settings[key]!r}, so it {meaning}")
    if (settings.get("act_bits") or 16) < 16:
        raise unreadable(prefix, "config has act_bits, so it quantizes its inputs")
    if _text(settings.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        raise unreadable(prefix, f"config has data_type={settings['data_type']!r}")
    # GPTQModel packs 5 to 7 bits in planes, and AutoRound one after another.
    is_stream = packing == "mlx" or method == "auto-round"
    valid = (4,) if packing == "awq" else range(2, 9) if is_stream else (2, 3, 4, 8)
    if bits not in valid:
        raise unreadable(prefix, f"it has {bits} bits, and {packing} is read with {list(valid)}")
    flags = settings.get("sym") is True, bool(settings.get("desc_act")), _borrows(settings, bits)
    return LayerConfig(packing, bits, None if size == -1 else size, *flags)


def _overrides(settings: Mapping[str, Any], prefix: str) -> Mapping[str, Any]:
    """The layer's own settings, which each tool keeps in another place."""
    name, extra = prefix.removesuffix("."), settings.get("extra_config") or {}
    found: Any = {}
    if name in settings and isinstance(settings[name], Mapping):  # MLX, which inherits nothing
        found = {"bits": 4, "group_size": 64, "mode": "affine", **settings[name]}
    elif namesakes := _namesakes(settings, name):
        cause = f"config has other settings for {namesakes[:3]}, and this may be that layer"
        raise unreadable(prefix, cause, "Give the tensors and prefix the names that config has.")
    elif name in extra:  # AutoRound
        found = extra[name]
    elif matches := [own for pattern, own in extra.items() if re.search(pattern, name)]:
        found = matches[0]
        if any(own != found for own in matches):
            raise unreadable(prefix, "several entries of extra_config match it, and they differ")
    else:  # GPTQModel, where the first pattern that matches decides
        for pattern, own in (settings.get("dynamic") or {}).items():
            if re.match(re.sub(r"^[+-]:", "", pattern), name):
                found = own or {}
                break
    return {key: value for key, value in found.items() if value is not None}


def _namesakes(settings: Mapping[str, Any], name: str) -> list[str]:
    """Shapes cannot tell MLX's 8 bits in groups of 32 from 4 bits in groups of 64."""
    return [
        key
        for key, own in settings.items()
        if isinstance(own, Mapping)
        and own.get("bits", settings.get("bits")) != settings.get("bits")
        and (not name or f".{key}".endswith(f".{name}") or name.endswith(f".{key}"))
    ]


def _packing(settings: Mapping[str, Any], prefix: str, method: str) -> Packing:
    if method == "auto-round":
        named = _text(settings.get("packing_format"))
        if named.endswith("mlx"):
            cause = "this config omits the layers that have other bits, and their shapes fit too"
            raise unreadable(prefix, cause, "Pass the quantization of config.json instead.")
        if named not in _AUTO_ROUND_PACKINGS:
            raise unreadable(
                prefix, f"config has packing_format={settings.get('packing_format')!r}"
            )
        return _AUTO_ROUND_PACKINGS[named]
    if method == "mlx":
        if settings.get("mode", "affine") != "affine":
            raise unreadable(prefix, f"config has mode={settings['mode']!r}, which is not affine")
        return "mlx"
    if method not in ("gptq", "awq"):
        raise unreadable(prefix, f"config has quant_method={method!r}")
    keys = ("checkpoint_format", "format", "version")[: 3 if method == "awq" else 2]
    formats = {_text(settings[key]) for key in keys if settings.get(key)}
    if method == "awq" and formats <= {"gemm"} and _text(settings.get("backend")) != "llm-awq":
        return "awq"
    if method == "gptq" and formats in (set(), {"gptq"}, {"gptq_v2"}):
        return "gptq_v2" if "gptq_v2" in formats else "gptq"
    raise unreadable(prefix, f"config has the {method} format {sorted(formats) or 'llm-awq'}")


def _borrows(settings: Mapping[str, Any], bits: int) -> bool:
    tools = str((settings.get("meta") or {}).get("quantizer"))
    found, (first, last) = re.search(r"gptqmodel:(\d+)\.(\d+)", tools), _BORROWING_VERSIONS
    return bits != 3 and found is not None and first <= (int(found[1]), int(found[2])) <= last


def _text(value: Any) -> str:
    """transformers' configs hold enums."""
    return str(getattr(value, "value", value)).lower()
