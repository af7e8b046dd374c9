"""What the nodes of Dynamo's graph do. A node that is not listed here may do anything."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..._backends.torch.operators import attention, frozen, linear
from .. import private

FLOATS = torch.float32, torch.bfloat16, torch.float16
CASTS = {"to", "float", "half", "bfloat16", "type_as"}
# These give a view where they can, and else a copy.
COPIES = {*CASTS, "contiguous", "clone", "reshape", "flatten"}
VIEWS = COPIES | {
    *("view", "view_as", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
    *("transpose", "permute", "t", "movedim", "getattr"),
    *("getitem", "narrow", "select", "chunk", "split", "unbind"),
}
# Dynamo has answered these itself, and leaves them in the graph.
QUESTIONS = {
    *("size", "numel", "dim", "is_contiguous", "is_floating_point"),
    *("_are_functorch_transforms_active", "_is_autocast_available", "_log_api_usage_once"),
}


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Any:
    return (input,) if training is False or p == 0 else None


def _scaled_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> Any:
    return None if dropout_p != 0 else (query, key, value, attn_mask, is_causal, scale, enable_gqa)


def _unless_in_place(input: Any, inplace: Any = False) -> Any:
    return (input,) if inplace is False else None


# Each puts a call's arguments in order, or gives None. A keyword that is not here is a TypeError.
_SIGNATURES: dict[str, Callable[..., tuple[Any, ...] | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "matmul"), lambda input, other: (input, other)),
    **dict.fromkeys(("neg", "sqrt", "rsqrt", "square", "sigmoid", "tanh"), lambda input: (input,)),
    **dict.fromkeys(("relu", "silu"), _unless_in_place),
    **dict.fromkeys(
        ("getitem", "frozen_linear", "frozen_rows", "dense_linear", "attention"),
        lambda *given: given,
    ),
    "dropout": _dropout,
    "scaled_dot_product_attention": _scaled_attention,
    "pow": lambda input, exponent: (input, exponent),
    "mean": lambda input, dim, keepdim=False: (input, dim, keepdim),
    "cat": lambda tensors, dim=0: (tuple(tensors), dim),
    "gelu": lambda input, approximate="none": (input, approximate),
    "linear": lambda input, weight, bias=None: (input, weight, bias),
    "addmm": lambda input, mat1, mat2: (mat1, mat2, input),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5: (
        (input, normalized_shape, weight, bias, eps)
    ),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: (
        (input, normalized_shape, weight, None, eps)
    ),
    "embedding": lambda input, weight, padding_idx=None, max_norm=None, *_: (
        (input, weight) if max_norm is None else None
    ),
}
# These are left to torch, but change nothing, so that they need not end a run.
_HARMLESS = {
    *("lt", "le", "gt", "ge", "eq", "ne", "and_", "or_", "invert", "floordiv", "mod", "where"),
    *("arange", "ones", "zeros", "full", "tensor", "new_ones", "new_zeros", "masked_fill"),
    *("gather", "repeat", "stack", "cos", "sin", "abs", "long", "int", "bool"),
    *("item", "prod", "sym_float", "sym_sum", "sym_max", "sym_min"),
}
_KNOWN = {*_SIGNATURES, *VIEWS, *QUESTIONS, *_HARMLESS}
_NAMES: dict[Any, str] = {
    **{
        getattr(owner, name): name
        for owner in (operator, math, torch, private.EXTENSION, functional)
        for name in _KNOWN
        if callable(getattr(owner, name, None))
    },
    getattr: "getattr",
    torch.ops.aten.sym_size.int: "size",
    operator.truediv: "div",
    attention.ATTENTION: "attention",
    frozen.FROZEN: "frozen_linear",
    frozen.ROWS: "frozen_rows",
    linear.LINEAR: "dense_linear",
}


def value_of(node: Any) -> Any:
    """What Dynamo saw there: a fake tensor, a symbolic number or a constant."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def is_plain(node: Any) -> bool:
    """Whether it is a dense tensor on the CPU."""
    value = value_of(node)
    return type(value) is private.FakeTensor and value.is_cpu and value.layout == torch.strided


def name_of(node: Any) -> str:
    """The name of a call that changes no tensor and no state; for any other node, nothing."""
    if not isinstance(node, fx.Node) or "out" in node.kwargs:
        return ""
    if node.op == "call_method" and is_plain(node.args[0]):
        name = node.target if node.target in _KNOWN else ""
    else:
        name = _NAMES.get(node.target, "") if node.op == "call_function" else ""
    return name if name not in _SIGNATURES or _ordered(name, node) is not None else ""


def arguments_of(node: fx.Node) -> tuple[Any, ...]:
    """Of a node that has a name. Without a signature, it is the tensor that is viewed or copied."""
    name = name_of(node)
    return (_ordered(name, node) if name in _SIGNATURES else node.args[:1]) or ()


def _ordered(name: str, node: fx.Node) -> tuple[Any, ...] | None:
    try:
        return _SIGNATURES[name](*node.args, **node.kwargs)
    except TypeError:
        return None


def changes_layouts(graph: fx.Graph) -> bool:
    """Whether a tensor gets another shape or memory in place, which outdates Dynamo's examples."""
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op not in ("call_function", "call_method"):
            continue
        if node.kwargs.get("out") is not None or "set_data" in name:
            return True
        packet: Any = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
        overloads = packet.overloads() if hasattr(packet, "overloads") else ()
        if any(torch.Tag.inplace_view in getattr(packet, each).tags for each in overloads):
            return True
    return False


class Free(str):
    """In a pattern: any argument, which is the same wherever this name recurs."""


Found = tuple[dict[str, Any], tuple[fx.Node, ...]]


def matches(pattern: Any, argument: Any, found: Found = ({}, ())) -> Iterator[Found]:
    """Each way that the pattern fits: what its free names stand for, and the nodes of its calls.

    A tuple that starts with a name is a call, a list holds alternatives, and the rest is literal.
    """
    names, calls = found
    if isinstance(pattern, Free):
        if names.get(pattern, argument) == argument:
            yield {**names, pattern: argument}, calls
    elif isinstance(pattern, list):
        for each in pattern:
            yield from matches(each, argument, found)
    elif isinstance(pattern, tuple) and pattern and type(pattern[0]) is str:
        if name_of(argument) == pattern[0]:
            given = arguments_of(argument)
            for order in (given, given[::-1]) if pattern[0] in ("add", "mul") else (given,):
                yield from matches(pattern[1:], order, (names, (*calls, argument)))
    elif isinstance(pattern, tuple):
        if isinstance(argument, tuple | list) and len(argument) == len(pattern):
            for first in matches(pattern[0], argument[0], found) if pattern else ():
                yield from matches(pattern[1:], argument[1:], first)
            yield from () if pattern else (found,)
    elif isinstance(pattern, float) and isinstance(argument, int | float):
        yield from (found,) if math.isclose(pattern, argument, rel_tol=1e-7) else ()
    elif type(pattern) is type(argument) and pattern == argument:
        yield found
