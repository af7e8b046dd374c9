"""Modules that let the kernel apply the activation that follows one of their layers.

Neither the layer nor the activation changes, so each is what it was when called alone. Their parent
gets a subclass that hands both to `activated`, which decides afresh at every call.
"""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from . import activations, rewriting
from .exporting import is_exporting
from .modules import ConvertedConv1D, ConvertedLinear, Replaced, subclass
from .rewriting import Pair

_LAYERS = ConvertedLinear, ConvertedConv1D
_FORWARDS = tuple(kind.forward for kind in _LAYERS)
_PLAIN_CALL = nn.Module._wrapped_call_impl
_OWN_WAYS = {"__init_subclass__", "__reduce__", "__reduce_ex__", "__deepcopy__", "__copy__"}
_MADE_FOR_SUBCLASSES = "GradientCheckpointingLayer"  # of transformers, which expects FSDP's


def activated(activation: Any, layer: Any, X: Any) -> Any:
    """``activation(layer(X))``, in one pass if nothing could tell."""
    is_layer = not is_dynamo_compiling() and getattr(type(layer), "forward", None) in _FORWARDS
    if is_layer and _is_unwatched(layer):
        name = activations.name_of(activation)
        if name and (not isinstance(activation, nn.Module) or _is_unwatched(activation)):
            Y = layer._activated(X, name)
            if Y is not None:
                return Y
    return activation(layer(X))


def _is_unwatched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    call = type(module).__call__
    is_plain = call is _PLAIN_CALL or (is_exporting() and call is nn.Module.__call__)
    return is_plain and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


class Fusing(Replaced):
    _xplinear_activated = staticmethod(activated)  # `rewriting.HELPER`
    _fused_pairs: tuple[Pair, ...]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original_class, self._fused_pairs), self.__getstate__()


def convert(module: nn.Module) -> None:
    """Do nothing unless some converted layer of `module` is followed by a known activation."""
    original: Any = type(module)
    if isinstance(module, Replaced) or not any(isinstance(m, _LAYERS) for m in module.children()):
        return
    # A class that takes note of its subclasses, or copies itself, could tell.
    bases = (base for base in original.__mro__[:-1] if base.__name__ != _MADE_FOR_SUBCLASSES)
    has_own_ways = any(vars(base).keys() & _OWN_WAYS for base in bases)
    if has_own_ways or type(original) not in (type, abc.ABCMeta):
        return
    if nn.utils.parametrize.is_parametrized(module):
        return
    pairs = tuple(sorted(set(_pairs(module))))
    if pairs or _has_fusable_neighbours(module):
        module.__class__ = _fusing_class(original, pairs)


def _has_fusable_neighbours(module: nn.Module) -> bool:
    steps = list(module) if type(module).forward is nn.Sequential.forward else []
    neighbours = itertools.pairwise(steps)
    return any(isinstance(one, _LAYERS) and activations.name_of(other) for one, other in neighbours)


def _pairs(module: nn.Module) -> Iterator[Pair]:
    held = vars(module) | module._modules
    layers = {name for name, value in held.items() if isinstance(value, _LAYERS)}
    known = {name for name, value in held.items() if activations.name_of(value)}
    for method in _methods(type(module)).values():
        inner = rewriting.undecorated(method)
        names = set(inner.__code__.co_names)
        if names & layers and names & (known | activations.FUNCTION_NAMES):  # parsing is slow
            for function, layer in rewriting.pairs_in(method):
                if layer in layers and activations.name_of(_resolved(function, inner, module)):
                    yield function, layer


def _resolved(dotted: str, method: FunctionType, module: nn.Module) -> Any:
    first, *rest = dotted.split(".")
    value = module if first == method.__code__.co_varnames[0] else method.__globals__.get(first)
    for name in rest:
        value = getattr(value, name, None)
    return value


def _methods(kind: type) -> dict[str, FunctionType]:
    attributes = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    return {
        name: value
        for name, value in attributes.items()
        if type(value) is FunctionType and not name.startswith("__")
        if value is not vars(nn.Module).get(name)
    }


@functools.cache
def _fusing_class(original: Any, pairs: tuple[Pair, ...]) -> Any:
    twins: dict[str, Callable[..., Any]] = {}
    for name, method in _methods(original).items():
        if method is nn.Sequential.forward:
            twins[name] = _in_sequence
        names = rewriting.undecorated(method).__code__.co_names
        names_a_layer = any(layer in names for _, layer in pairs)
        if names_a_layer and (found := rewriting.pairs_in(method).intersection(pairs)):
            twins[name] = rewriting.rewritten(method, found)
    methods = {name: _standing_in(original, name, twin) for name, twin in twins.items()}
    return subclass(original, (Fusing, original), _fused_pairs=pairs, **methods)


def _standing_in(original: type, name: str, twin: Callable[..., Any]) -> Callable[..., Any]:
    method = getattr(original, name)

    @functools.wraps(method)
    def either(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        present = getattr(original, name)  # which another library may have patched since
        # The compiler fuses by itself, and a wrapper may have kept this method since before `thaw`.
        if is_dynamo_compiling() or present is not method or not isinstance(self, Fusing):
            return present(self, *args, **kwargs)
        return twin(self, *args, **kwargs)

    return either


def _in_sequence(self: nn.Sequential, input: Any) -> Any:
    layer = None
    for module in self:
        if layer is not None and activations.name_of(module):
            input, layer = activated(module, layer, input), None
            continue
        if layer is not None:
            input, layer = layer(input), None
        if isinstance(module, _LAYERS):
            layer = module
        else:
            input = module(input)
    return input if layer is None else layer(input)


def _blank(original: Any, pairs: tuple[Pair, ...]) -> Any:
    return object.__new__(_fusing_class(original, pairs))
