"""Converted modules. Each keeps its identity, hooks and attributes, and changes only its class."""

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from ... import indexed_linear, linear
from .. import private
from ..weights import products
from ..weights.frozen import FrozenWeight
from ..weights.wrapper import DenseView, refusal

# By kind and by the original's id. A class that was made in a function goes with its last module.
_CLASSES: "weakref.WeakValueDictionary[tuple[type, int], type]" = weakref.WeakValueDictionary()


def frozen_weights(module: nn.Module) -> dict[str, FrozenWeight]:
    return {name: W for name, W in private.parameters(module).items() if type(W) is FrozenWeight}


class Reclassed(nn.Module):  # type: ignore[misc]
    """A module whose class is made of one of these and its original one."""

    original_class: type
    converted_kind: type

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile a converted {type(self).__name__}. Call "
            "xplinear.torch.thaw(model) first."
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time by its name."""
        return _blank, (self.converted_kind, self.original_class), self.__getstate__()


class Converted(Reclassed):
    """Each `forward` serves dense and frozen weights, so a weight may be replaced at any time."""

    def extra_repr(self) -> str:
        frozen = [weight.description for weight in frozen_weights(self).values()]
        return ", ".join(filter(None, [super().extra_repr(), *frozen[:1]]))

    def __repr__(self) -> str:
        """For a class with a text of its own, such as `Conv1D`."""
        text: str = super().__repr__()
        extra = self.extra_repr()
        return text if extra in text or not frozen_weights(self) else f"{text[:-1]}, {extra})"

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` goes around `register_parameter` in a module that has none of its own."""
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if hasattr(param, "device_mesh") and name in frozen_weights(self):
            raise refusal("be sharded", self._parameters[name].key)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        for weight in frozen_weights(self).values():
            example = fn(torch.empty(0, dtype=weight.dtype, device="cpu"))
            weight.move(example.device, example.dtype)
        frozen = frozen_weights(self)
        self._parameters.update(dict.fromkeys(frozen))
        try:
            return super()._apply(fn, *args, **kwargs)
        finally:
            self._parameters.update(frozen)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            for name, weight in frozen_weights(self).items():
                destination[prefix + name] = weight.for_state_dict()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """torch writes to tensors that stand in for the frozen weights, or assigns others."""
        frozen, held = frozen_weights(self), self._parameters
        stand_ins = {
            name: nn.Parameter(W.for_state_dict(False), False) for name, W in frozen.items()
        }
        held.update(stand_ins)
        try:
            super()._load_from_state_dict(*args, **kwargs)
        finally:
            for name, weight in frozen.items():
                if held[name] is stand_ins[name]:
                    held[name] = weight
                elif type(held[name]) is DenseView:
                    held[name] = nn.Parameter(held[name].clone(), False)


class ConvertedLinear(Converted):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        held = self._parameters  # quicker than `self.weight`, which only parametrizing needs
        if "weight" in held and "bias" in held:
            W, b = held["weight"], held["bias"]
        else:
            W, b = self.weight, self.bias
        if isinstance(W, FrozenWeight) and not W.is_in_out:  # not the transpose of another
            return products.linear(input, W, b)
        return linear(input, W, b)


class ConvertedConv1D(Converted):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        W = self.weight
        if isinstance(W, FrozenWeight) and W.is_in_out:
            return products.linear(x, W, self.bias)
        return linear(x, W, self.bias, layout="in_out")


class ConvertedTable(Converted, nn.Embedding):  # type: ignore[misc]
    """A token table that is frozen, or is tied to a frozen layer."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        W = self.weight
        if not isinstance(W, FrozenWeight) or W.is_in_out:
            return nn.Embedding.forward(self, input)  # a wrapper may call this after `thaw`
        return products.rows(input, W)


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
        if isinstance(W, FrozenWeight):
            return products.experts(X, W, index, b)
        return indexed_linear(X, W, index, b, layout="in_out" if self.is_transposed else "out_in")


def expert_weights(module: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def has_wrapped_forward(module: nn.Module) -> bool:
    """Removing one of accelerate's hooks leaves the class's own method on the instance."""
    return "forward" in vars(module) and module.forward != type(module).forward.__get__(module)


def convert(module: nn.Module, kind: Any) -> None:
    if not isinstance(module, Reclassed):
        vars(module).pop("forward", None)
        module.__class__ = converted_class(kind, module.__class__)


def restore(module: Reclassed) -> None:
    if "original_class" in vars(type(module)):
        module.__class__ = module.original_class
    else:  # it was parametrized or sharded later, which gave this one module a subclass
        bases = type(module).__bases__
        type(module).__bases__ = tuple(vars(base).get("original_class", base) for base in bases)


def converted_class(kind: Any, original: Any) -> Any:
    """Raises what a class does that allows no subclass, or whose instances cannot change class."""
    if (found := _CLASSES.get((kind, id(original)))) is None:
        # Tables often scale what `super().forward` gives, so their own `forward` stays in front.
        stays_in_front = kind is ConvertedTable and original is not nn.Embedding
        bases = (original, kind) if stays_in_front else (kind, original)
        # torch.fx and transformers tell modules by these names.
        names = {"__module__": original.__module__, "__qualname__": original.__qualname__}
        members = names | {"original_class": original, "converted_kind": kind}
        found = type(original)(original.__name__, bases, members)
        object.__new__(original).__class__ = found
        _CLASSES[kind, id(original)] = found
    return found


def _blank(kind: Any, original: Any) -> Any:
    """Pickles name this."""
    return object.__new__(converted_class(kind, original))
