"""From a node, and the pattern that ends at it, to steps. What is not sure to fit is left alone."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx

from ..._backends.torch import heuristics
from ..._backends.torch.weights import Packing
from ..._core import thresholds
from ..._kernel import attention, routes
from .nodes import CASTS, COPIES, FLOATS, Free, arguments_of, is_plain, matches, name_of, value_of
from .simplify import Simplified
from .steps import Step, View, dtype_name, plain

_OPEN = 1 << 55  # a diagonal that hides nothing
_MOST_NORM_COLUMNS = 1 << 16  # a norm's sums are plain floats


class _Declined(Exception):
    """Torch must run this node."""


def _require(condition: Any) -> None:
    if not condition:
        raise _Declined


class Lowering:
    """Of one node. Each method takes a call's or a pattern's arguments, and gives the steps."""

    def __init__(self, graph: Simplified, node: fx.Node) -> None:
        self.graph, self.node = graph, node
        self.y = self.view(node)

    def view(self, node: Any, dtypes: Any = FLOATS) -> View:
        _require(self.graph.is_described(node) and value_of(node).dtype in dtypes)
        return View.of(node)

    def optional(self, node: Any) -> View | None:
        return None if node is None else self.view(node)

    def number(self, given: Any) -> Any:
        if isinstance(given, fx.Node):
            _require(isinstance(value_of(given), torch.SymFloat))
            return given
        _require(type(given) is float or (type(given) is int and abs(given) <= 1 << 24))
        return float(given)

    def product(self, x: View, w: View, b: Any, activation: Any, **options: Any) -> list[Step]:
        _require(self.y.is_contiguous and not routes.why_not("float32", activation))
        options["activation"] = activation
        return [Step("product", [x, w, self.optional(b)], [self.y], [options])]

    def linear(self, X: Any, W: Any, b: Any = None, act: Any = None, layout: str = "out_in") -> Any:
        x, w = self.view(X, [self.y.dtype]), self.view(W, [self.y.dtype])
        _require(len(w.shape) == 2)
        rows = plain(math.prod(x.shape[:-1]))
        is_few = isinstance(rows, int) and rows <= thresholds.MOST_BFLOAT16_ROWS
        _require(x.dtype != torch.bfloat16 or not heuristics.HAS_BFLOAT16 or is_few)
        return self.product(x, w, b, act, in_out=layout == "in_out", may_pair=True)

    def matmul(self, X: Any, W: Any, b: Any = None) -> Any:
        return self.linear(X, W, b, layout="in_out")

    def frozen(self, X: Any, packed: Any, b: Any, weights: str, activation: Any, _: Any) -> Any:
        options = Packing.parsed(weights).options
        return self.product(
            self.view(X), self.view(packed, [torch.uint8]), b, activation, **options
        )

    def rows(self, indices: Any, packed: Any, weights: str, _: Any) -> list[Step]:
        held, chosen = Packing.parsed(weights), self.view(indices, [torch.int64])
        column = chosen.laid_out((*chosen.shape, 1), (*chosen.strides, 0))
        operands = [column, self.view(packed, [torch.uint8])]
        return [Step("rows", operands, [self.y], [held.options | {"table_rows": held.m}])]

    def attention(self, Q: Any, K: Any, V: Any, mask: Any, bias: Any, *rest: Any) -> list[Step]:
        sinks, group, lowest, highest, scale, softcap, saves, *quantizes = rest
        q, k, v = map(self.view, (Q, K, V))
        depths = q.shape[-1], v.shape[-1]
        _require(all(isinstance(each, int) and each <= attention.MOST_DEPTH for each in depths))
        _require(saves is False and type(group) is int and isinstance(softcap, float | None))
        _require(self.y.strides[-1] in (0, 1))
        hidden = None if mask is None else self.view(mask, [torch.bool])
        operands = [q, k, v, hidden, self.optional(bias), self.optional(sinks)]
        options = {"group": group, "softcap": softcap or 0.0, "quantize_inputs": any(quantizes)}
        scale = self.number(1 / math.sqrt(depths[0]) if scale is None else scale)
        reach = -_OPEN if lowest is None else lowest, _OPEN if highest is None else highest
        return [
            Step("attention", operands, [self.y], [options], [scale, *reach], mask=mask or bias)
        ]

    def scaled_attention(self, Q: Any, K: Any, V: Any, mask: Any, *options: Any) -> list[Step]:
        is_causal, scale, is_grouped = options
        q, k, v = (self.view(each, [self.y.dtype]).shape for each in (Q, K, V))
        _require(len(q) == len(k) >= 3 and q[:-3] == k[:-3] and k[:-2] == v[:-2])
        _require(not heuristics.torch_attends_faster(dtype_name(self.y.dtype), _OPEN))
        _require(is_causal is False or (is_causal is True and mask is None))
        _require(q[-3] == k[-3] or (is_grouped is True and isinstance(q[-3] + k[-3], int)))
        masks = (
            (mask, None) if is_plain(mask) and value_of(mask).dtype == torch.bool else (None, mask)
        )
        group, highest = 1 if q[-3] == k[-3] else q[-3] // k[-3], 0 if is_causal else None
        return self.attention(Q, K, V, *masks, None, group, None, highest, scale, None, False)

    def activation(self, x: Any, name: str) -> list[Step]:
        return [Step("activation", [self.view(x)], [self.y], [{"activation": name}])]

    def gelu(self, x: Any, approximate: Any) -> list[Step]:
        return self.activation(x, "gelu" if approximate == "none" else "gelu_tanh")

    def arithmetic(self, a: Any, b: Any = -1.0, *, function: str) -> list[Step]:
        if function in ("add", "multiply") and not is_plain(a):
            a, b = b, a
        operands = [self.view(each) if is_plain(each) else self.number(each) for each in (a, b)]
        return [Step(function, operands, [self.y])]

    def norm(self, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, function: str) -> Any:
        columns = self.view(x).shape[-1:]
        _require(isinstance(shape, tuple | list) and tuple(shape) == columns)
        _require(columns and isinstance(columns[0], int) and columns[0] <= _MOST_NORM_COLUMNS)
        # torch's default differs between its releases for the other dtypes.
        eps = torch.finfo(torch.float32).eps if eps is None and self.y.dtype == FLOATS[0] else eps
        operands = [self.view(x), None, self.optional(weight), self.optional(bias)]
        return [Step(function, operands, [self.y], numbers=[self.number(eps)])]

    def spelled_rms_norm(self, x: Any, axis: Any, eps: Any) -> Any:
        shape = self.view(x).shape
        _require(axis in (-1, len(shape) - 1, (-1,), [-1]) and shape == self.y.shape)
        return self.norm(x, shape[-1:], None, None, eps, "rms_norm")

    def rotary(self, x: Any, cos: Any, sin: Any, low: Any, high: Any, axis: Any) -> list[Step]:
        whole = self.graph.resolved(self.view(x))
        _require(whole.shape == self.y.shape and axis in (-1, len(whole.shape) - 1))
        _require(isinstance(columns := whole.shape[-1], int) and columns % 2 == 0)
        first = whole.laid_out((*whole.shape[:-1], columns // 2), whole.strides)
        second = first._replace(offset=plain(first.offset + columns // 2 * whole.strides[-1]))
        _require([self.graph.resolved(self.view(each)) for each in (low, high)] == [first, second])
        return [Step("rotary", list(map(self.view, (x, cos, sin))), [self.y])]

    def copy(self, x: Any) -> list[Step]:
        source = self.view(x)
        _require(source.shape == self.y.shape or self.y.is_contiguous)
        target = self.y if source.shape == self.y.shape else self.y.laid_out(source.shape)
        return [Step("copy", [source], [target])]

    def cat(self, tensors: Any, axis: Any) -> list[Step]:
        _require(type(axis) is int and all(map(is_plain, tensors)))
        steps, offset = [], 0
        for piece in (self.view(each) for each in tensors if View.of(each).size != 0):
            target = self.y.laid_out(piece.shape, self.y.strides)._replace(offset=plain(offset))
            steps.append(Step("copy", [piece], [target]))
            offset += piece.shape[axis] * self.y.strides[axis]
        return steps


def _activation(name: str) -> Callable[..., list[Step]]:
    return partial(Lowering.activation, name=name)


_CALLS: dict[str, Callable[..., list[Step]]] = {
    **dict.fromkeys(COPIES, Lowering.copy),
    **dict.fromkeys(("linear", "dense_linear"), Lowering.linear),
    **dict.fromkeys(("matmul", "addmm"), Lowering.matmul),
    **{name: _activation(name) for name in ("relu", "silu", "sigmoid", "tanh")},
    **{name: partial(Lowering.norm, function=name) for name in ("layer_norm", "rms_norm")},
    "add": partial(Lowering.arithmetic, function="add"),
    "sub": partial(Lowering.arithmetic, function="subtract"),
    "mul": partial(Lowering.arithmetic, function="multiply"),
    "neg": partial(Lowering.arithmetic, function="multiply"),
    "div": partial(Lowering.arithmetic, function="divide"),
    "gelu": Lowering.gelu,
    "cat": Lowering.cat,
    "frozen_linear": Lowering.frozen,
    "frozen_rows": Lowering.rows,
    "scaled_dot_product_attention": Lowering.scaled_attention,
}


def _squared(x: Any) -> list[Any]:
    return [("pow", x, 2.0), ("square", x), ("mul", x, x)]


_X, _AXIS = Free("x"), Free("axis")
_WIDENED = [_X, *((cast, _X) for cast in CASTS)]
_VARIANCE = ("add", ("mean", _squared(_WIDENED), _AXIS, True), Free("eps"))
_RMS_NORM = [
    ("mul", _X, [("rsqrt", _VARIANCE), ("pow", _VARIANCE, -0.5)]),
    ("div", _X, ("sqrt", _VARIANCE)),
]
_TURNED = ("cat", (("neg", Free("high")), Free("low")), _AXIS)
_ROTARY = ("add", ("mul", _X, Free("cos")), ("mul", _TURNED, Free("sin")))
_CUBIC = ("mul", math.sqrt(2 / math.pi), ("add", _X, ("mul", 0.044715, ("pow", _X, 3.0))))
_PATTERNS: list[tuple[Any, Callable[..., list[Step]]]] = [
    (_RMS_NORM, Lowering.spelled_rms_norm),
    (_ROTARY, Lowering.rotary),
    (("mul", ("mul", 0.5, _X), ("add", 1.0, ("tanh", _CUBIC))), _activation("gelu_tanh")),
    (("mul", _X, ("sigmoid", ("mul", 1.702, _X))), _activation("quick_gelu")),
    (("mul", _X, ("sigmoid", _X)), _activation("silu")),
    (_squared(("relu", _X)), _activation("relu2")),
]


def readings(graph: Simplified, node: fx.Node) -> Iterator[tuple[list[Step], set[fx.Node]]]:
    """Ways to compute the node, the longest first: the steps, and the nodes that they replace."""
    name, value = name_of(node), value_of(node)
    if not name or not is_plain(node) or value.requires_grad or node in graph.aliases:
        return
    ways = []
    for pattern, lower in _PATTERNS:
        for names, calls in matches(pattern, node):
            # A cast inside a pattern must not be there to round.
            if all(value_of(n).dtype == FLOATS[0] for n in calls if name_of(n) in CASTS):
                ways.append((partial(lower, **{str(k): v for k, v in names.items()}), (), calls))
    if name in _CALLS and arguments_of(node):
        ways.append((partial(_CALLS[name]), arguments_of(node), (node,)))
    elif name == "getitem" and node.args[1] == 0 and name_of(node.args[0]) == "attention":
        ways.append((partial(Lowering.attention), arguments_of(node.args[0]), (node.args[0], node)))
    for lower, arguments, calls in ways:
        try:
            yield lower(Lowering(graph, node), *arguments), set(calls)
        except _Declined:
            continue
