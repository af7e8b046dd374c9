"""Converted modules. Each keeps its identity, hooks and attributes, and changes only its class."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_compiling

from .. import indexed_linear, linear
from .._api.external_bias import repeat
from . import callers, exporting, replicas
from .exporting import is_exporting
from .weight import FrozenWeight

_INSIDE_PEFT_MODEL = "base_model.model."

replicas.watch()


class Replaced(nn.Module):  # type: ignore[misc]
    """A base of the classes that `subclass` makes."""

    _original_class: type

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a converted {type(self).__name__}. Call "
            "xplinear.torch.thaw(model) first."
        )


class Converted(Replaced):
    """Each `forward` serves dense and frozen weights, so a weight may be replaced at any time."""

    def extra_repr(self) -> str:
        frozen = [weight.compact.description for weight in self._frozen_weights().values()]
        return ", ".join(filter(None, [super().extra_repr(), *frozen[:1]]))

    def __repr__(self) -> str:
        """For a class with a text of its own, such as `Conv1D`."""
        text: str = super().__repr__()
        extra = self.extra_repr()
        return text if extra in text or not self._frozen_weights() else f"{text[:-1]}, {extra})"

    def _frozen_weights(self) -> dict[str, FrozenWeight]:
        return {name: W for name, W in self._parameters.items() if type(W) is FrozenWeight}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        for weight in self._frozen_weights().values():
            example = fn(torch.empty(0, dtype=weight.dtype, device="cpu"))
            weight.move(example.device, example.dtype)
        frozen = self._frozen_weights()
        self._parameters.update(dict.fromkeys(frozen))
        try:
            return super()._apply(fn, *args, **kwargs)
        finally:
            self._parameters.update(frozen)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        frozen = self._frozen_weights()
        if frozen and not keep_vars:
            # peft and its users take the whole state dict, and keep only the adapters.
            may_wait = _INSIDE_PEFT_MODEL in prefix or callers.is_within(
                "peft", "transformers.integrations.peft"
            )
            for name, weight in frozen.items():
                destination[prefix + name] = weight.saved(destination, prefix + name, may_wait)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        frozen = self._frozen_weights().values()
        for weight in frozen:
            weight.is_loading = True
        try:
            super()._load_from_state_dict(*args, **kwargs)
        finally:
            for weight in frozen:
                weight.is_loading = False

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _blank, (kind_of(self), self._original_class), self.__getstate__()


class ConvertedLinear(Converted):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        held = self._parameters  # quicker than `self.weight`, which only parametrizing needs
        if "weight" in held and "bias" in held:
            W, b = held["weight"], held["bias"]
        else:
            W, b = self.weight, self.bias
        if type(W) is FrozenWeight:
            return _frozen_product(input, W, b)
        return linear(input, W, b)

    def _activated(self, X: Any, activation: Any) -> Any:
        return _activated(self._parameters, X, activation, "out_in")


class ConvertedConv1D(Converted):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        W = self.weight
        if type(W) is FrozenWeight:
            return _frozen_product(x, W, self.bias)
        return linear(x, W, self.bias, layout="in_out")

    def _activated(self, X: Any, activation: Any) -> Any:
        return _activated(self._parameters, X, activation, "in_out")


def _frozen_product(X: torch.Tensor, W: FrozenWeight, b: torch.Tensor | None) -> torch.Tensor:
    compact = W.compact
    if is_compiling():
        if is_exporting():
            return exporting.LINEAR(X, W, b, None)
    elif compact.dtype is compact.frozen_dtype and (b is None or b.dtype is compact.dtype):
        # In a model this Python runs cold, so a repeated call takes the fewest steps.
        layer = compact.layers[0]
        if (Y := repeat(X, layer._weights, b, layer._key, None)) is not None:
            return Y
    return compact.product(X, b)


def _activated(held: dict[str, Any], X: Any, activation: Any, layout: Any) -> Any:
    """A layer and its activation in one pass; None where autograd or a tracer must see both."""
    W, b = held.get("weight"), held.get("bias", False)
    if is_exporting():
        is_fusable = type(W) is FrozenWeight and (b is None or getattr(b, "dtype", 0) == W.dtype)
        return exporting.LINEAR(X, W, b, activation) if is_fusable else None
    if type(X) is not torch.Tensor or X.is_nested or b is False or torch._C._is_tracing():
        return None
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", 0) for each in (X, W, b)):
        return None
    if type(W) is FrozenWeight:
        return W.compact.fused_product(X, b, activation)
    if type(W) is nn.Parameter and X.is_cpu:
        return linear(X, W, b, activation=activation, layout=layout)
    return None


class ConvertedTable(Converted, nn.Embedding):  # type: ignore[misc]
    """A token table that is frozen, or is tied to a frozen layer."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        W = self.weight
        if type(W) is not FrozenWeight:
            return nn.Embedding.forward(self, input)  # a wrapper may call this after `thaw`
        return exporting.ROWS(input, W) if is_exporting() else W.compact.rows(input)


class ConvertedExperts(Converted):
    """What transformers' `use_experts_implementation` asks of an implementation."""

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if not isinstance(self, Converted):  # a wrapper has kept this method since before `thaw`
            return type(self).forward(self, hidden_states, top_k_index, top_k_weights)
        if not hidden_states.is_cpu:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        up, down = expert_weights(self)
        # transformers' own steps take a row for each pair of a token and an expert.
        inner = self._project(up, hidden_states[:, None, :], top_k_index).flatten(0, 1)
        inner = self._apply_gate(inner) if self.has_gate else self.act_fn(inner)
        experts = top_k_index.flatten()
        Y = self._project(down, inner, experts)
        if getattr(self, "has_post_expert_norm", False):
            Y = self._apply_post_expert_norm(Y, experts)
        Y = Y.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return Y.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, X: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        W, b = getattr(self, name), getattr(self, name + "_bias") if self.has_bias else None
        if type(W) is FrozenWeight:
            if is_exporting():
                return exporting.EXPERTS(X, W, index, b)
            return W.compact.indexed_product(X, index, b)
        return indexed_linear(X, W, index, b, layout="in_out" if self.is_transposed else "out_in")


KINDS = ConvertedLinear, ConvertedConv1D, ConvertedTable, ConvertedExperts


def expert_weights(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def kind_of(module: nn.Module) -> type[Converted] | None:
    return next((kind for kind in KINDS if isinstance(module, kind)), None)


def convert(module: nn.Module, kind: Any) -> None:
    if not isinstance(module, Converted):
        module.__class__ = _converted_class(kind, module.__class__)


def restore(module: Replaced) -> None:
    if "_original_class" in vars(type(module)):
        module.__class__ = module._original_class
    else:  # it was parametrized or sharded later, which gave this one module a subclass
        bases = type(module).__bases__
        type(module).__bases__ = tuple(vars(base).get("_original_class", base) for base in bases)


@functools.cache
def _converted_class(kind: Any, original: Any) -> Any:
    # Tables often scale what `super().forward` gives, so their own `forward` stays in front.
    stays_in_front = kind is ConvertedTable and original is not nn.Embedding
    bases = (original, kind) if stays_in_front else (kind, original)
    return subclass(original, bases)


def subclass(original: Any, bases: tuple[type, ...], **attributes: Any) -> Any:
    # torch.fx and transformers tell modules by these names.
    attributes.update(__module__=original.__module__, __qualname__=original.__qualname__)
    return type(original)(original.__name__, bases, attributes | {"_original_class": original})


def _blank(kind: Any, original: Any) -> Any:
    return object.__new__(_converted_class(kind, original))
