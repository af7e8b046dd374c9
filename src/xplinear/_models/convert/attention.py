"""`attention` inside transformers' models.

The model's config keeps its implementation, since it may be shared, and masks, caches and
generation all depend on that name. Only the attention modules are shown another.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn

from ... import _kernel, attention
from ..._backends.torch import tracing
from ..._backends.torch.operators.attention import ATTENTION
from ..._backends.torch.states import traced_guard
from ..._core.settings import PORTABLE
from .. import private
from ..weights import operators
from ..weights.frozen import FrozenWeight

_NAMES = {"sdpa": "xplinear_sdpa", "eager": "xplinear_eager"}
# Keywords with which a model's eager function chooses keys by itself.
_SELECTIONS = ("indices", "block_indices", "head_mask")
# With fewer scores, skipping some would not repay three more operations.
_LEAST_SCORES_TO_SKIP = 1 << 16
_HAS_KERNEL = _kernel.ISA is not None and not PORTABLE


class ConfigView:
    """A model's config, but for the name of the implementation that xplinear replaces."""

    def __init__(self, config: Any, replaced: str, rounds_inputs: bool = False) -> None:
        _register()
        vars(self).update(viewed=config, replaced=replaced, rounds_inputs=rounds_inputs)

    @property
    def _attn_implementation(self) -> Any:
        chosen = private.attention_implementation(self.viewed)
        return _NAMES[chosen] if chosen == self.replaced else chosen

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # or `copy` might find the config's own methods
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)

    def __reduce__(self) -> Any:
        return ConfigView, (self.viewed, self.replaced, self.rounds_inputs)


def uses_the_interface(module: nn.Module) -> bool:
    """By transformers' conventions. A module that only looks so ignores the name that it gets."""
    held = vars(module)
    is_attention = "is_causal" in held or "Attention" in type(module).__name__
    if "config" not in held or not is_attention:
        return False
    home = sys.modules.get(getattr(type(module).forward, "__module__", ""))
    is_outer = any(map(uses_the_interface, module.children()))
    return hasattr(home, "ALL_ATTENTION_FUNCTIONS") and ("is_causal" in held or not is_outer)


def is_converted(module: nn.Module) -> bool:
    return type(vars(module).get("config")) is ConfigView


def why_not(module: nn.Module, owner: nn.Module | None) -> str:
    """Why it must keep its own attention, or nothing. `owner` is the nearest transformers model."""
    if not hasattr(sys.modules.get("transformers"), "AttentionMaskInterface"):
        return "this transformers has no AttentionMaskInterface"
    config = vars(module).get("config")
    chosen = private.attention_implementation(config)
    if chosen not in _NAMES:
        return f"its attention implementation is {chosen!r}"
    if chosen == "sdpa":
        return ""
    if owner is None or private.has_sdpa(owner) or getattr(config, "output_attentions", False):
        return "eager attention was chosen, which returns the attention weights"
    # Only a model that runs on other kernels has put all that its attention does into keywords.
    if not private.has_other_attention_kernels(owner) or _eager_function(module) is None:
        return "its attention has a formula of its own"
    return ""


def convert(module: nn.Module) -> None:
    config = module.config
    if is_converted(module):
        config, replaced = config.viewed, config.replaced
    else:
        replaced = private.attention_implementation(config)
    weights = (W for W in module.parameters() if type(W) is FrozenWeight)
    module.config = ConfigView(config, replaced, any(W.options[1] for W in weights))


def restore(module: nn.Module) -> None:
    module.config = module.config.viewed


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for replaced, function in (("sdpa", _in_place_of_sdpa), ("eager", _in_place_of_eager)):
        AttentionInterface.register(_NAMES[replaced], function)
        # For a module that makes masks itself: under an unknown name it would get none.
        AttentionMaskInterface.register(_NAMES[replaced], AttentionMaskInterface()[replaced])


def _in_place_of_sdpa(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **options: Any,
) -> Any:
    if args or options.get("softcap") is not None or not _suits(query, attention_mask, options):
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
        return sdpa(module, query, key, value, attention_mask, *args, **options)
    is_causal = options.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds the causal pattern and the window. Without one, a lone query sees every key,
    # and further keys than queries are the empty places of a static cache.
    causal = "upper_left" if query.shape[2] > 1 and attention_mask is None and is_causal else False
    return _attend(module, query, key, value, attention_mask, options, causal=causal)


def _in_place_of_eager(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **options: Any,
) -> Any:
    if (
        args
        or not _suits(query, attention_mask, options)
        or module.config.output_attentions
        or any(options.get(name) is not None for name in _SELECTIONS)
    ):
        return _eager_function(module)(module, query, key, value, attention_mask, *args, **options)
    sinks = options.get("s_aux", options.get("sinks"))
    softcap = options.get("softcap")
    return _attend(module, query, key, value, attention_mask, options, softcap=softcap, sinks=sinks)


def _eager_function(module: nn.Module) -> Any:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def _suits(query: torch.Tensor, mask: torch.Tensor | None, options: dict[str, Any]) -> bool:
    bias = options.get("position_bias")
    return (
        query.is_cpu
        and not torch.jit.is_tracing()  # whose lengths are tensors
        and query.ndim == 4
        and (mask is None or mask.ndim == 4)
        and (bias is None or bias.ndim == 4)
        and not options.get("dropout")
        and not options.get("output_attentions")
        and not isinstance(options.get("scaling"), torch.Tensor)
    )


def _attend(
    module: nn.Module,
    Q: torch.Tensor,
    K: torch.Tensor,
    V: torch.Tensor,
    mask: torch.Tensor | None,
    options: dict[str, Any],
    **more: Any,
) -> tuple[torch.Tensor, None]:
    bias = options.get("position_bias")
    if mask is not None and mask.dtype != torch.bool:
        mask, bias = _keys_with_weight(Q, mask), mask if bias is None else bias + mask
    scale, grouped = options.get("scaling"), Q.shape[1] != K.shape[1]
    rounds = more["quantize_inputs"] = getattr(module.config, "rounds_inputs", False)
    if tracing.is_exporting() and any(type(W) is FrozenWeight for W in module.parameters()):
        sinks, causal, softcap = more.get("sinks"), bool(more.get("causal")), more.get("softcap")
        Y = operators.ATTENTION(Q, K, V, mask, bias, sinks, causal, scale, softcap, rounds)
    elif torch.compiler.is_dynamo_compiling() and bias is None and _is_usual(Q, K, V, mask, more):
        # Tracing the plan would leave hundreds of guards to check at every call.
        group, diagonal = Q.shape[1] // K.shape[1], 0 if more.get("causal") else None
        Y, _ = ATTENTION(
            Q, K, V, mask, None, None, group, None, diagonal, scale, None, False, rounds
        )
    else:
        Y = attention(Q, K, V, mask=mask, bias=bias, scale=scale, grouped=grouped, **more)
    return Y.transpose(1, 2).contiguous(), None


def _is_usual(Q: Any, K: Any, V: Any, mask: Any, more: dict[str, Any]) -> bool:
    """Whether `attention` would surely hand these to its operator as they are."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or traced_guard(Q, K, V, mask):
        return False
    is_plain = more.get("softcap") is None and more.get("sinks") is None
    fits = K.shape == V.shape and K.shape[1] * (Q.shape[1] // K.shape[1]) == Q.shape[1]
    return _HAS_KERNEL and is_plain and fits and Q.dtype is K.dtype is V.dtype is torch.float32


def _keys_with_weight(Q: torch.Tensor, added: torch.Tensor) -> torch.Tensor | None:
    """A boolean mask for an additive one, whose lowest float would not let a block be skipped.

    A row that has nothing higher keeps all its keys, as it does in the model's own attention.
    """
    if tracing.is_compiling() or not added.is_floating_point():
        return None
    if Q.shape[:-1].numel() * added.shape[-1] < _LEAST_SCORES_TO_SKIP:
        return None
    added = added.detach()
    return ~(added < added.amax(-1, keepdim=True) + torch.finfo(added.dtype).min / 2)
