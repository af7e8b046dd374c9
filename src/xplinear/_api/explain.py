"""`explain`: what `linear` would do with a call."""

import sys
from dataclasses import dataclass, field
from typing import Any

from .._core.calls import LinearCall
from .._core.typing import Layout, Shape
from .._dispatch import resolve
from .._plan.linear.plan import Plan, plan_linear
from .._standard.activations import Activation

_IN_ASCII = str.maketrans({"ᵀ": "^T", "→": "->", "·": "."})


@dataclass(frozen=True)
class Explanation:
    """The plan of one `linear` call. Print it to see the formula with this call's shapes."""

    backend: str
    route: str
    shape: Shape
    dtype: Any
    flops: int | None
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        # `print` raises on a symbol that its stream lacks, as a file or a pipe on Windows does.
        try:
            self._text.encode(getattr(sys.stdout, "encoding", None) or "utf-8")
        except (UnicodeError, LookupError):
            return self._text.translate(_IN_ASCII)
        return self._text


def explain(
    X: Any,
    W: Any,
    b: Any = None,
    *,
    activation: Activation | None = None,
    layout: Layout = "out_in",
) -> Explanation:
    """Describe ``linear(X, W, b, ...)`` without computing it; refuse what `linear` refuses.

    The record has `backend`, `route`, `shape`, `dtype` (the library's own dtype object) and
    `flops`: 2 · rows · n · m for the product, or None where a length is unknown.
    """
    plan, operands = plan_linear(X, W, b, activation, layout)
    return explanation(plan, *operands)


def explanation(plan: Plan, X: Any, W: Any, b: Any) -> Explanation:
    """The record of `plan`, for the operands that its route would be given."""
    library, call, route = plan.backend.library, plan.call, resolve(plan.route, X, W, b)
    dtype = library.product_dtype(call.dtype, call.device)
    flops = None if call.rows is None else 2 * call.rows * call.n * call.m
    flops = flops if isinstance(flops, int) else None  # a ragged or symbolic length
    work = "unknown" if flops is None else f"{flops:,}"
    lines = [
        *_formulas(call),
        f"result:  {dtype} on {library.name}, {work} flops",
        f"route:   {route.name}, because {route.reason}",
    ]
    shape, text = library.reported(call.shape), "\n".join(lines)
    return Explanation(library.name, route.name, shape, library.dtype(dtype), flops, text)


def _formulas(call: LinearCall) -> list[str]:
    def formula(product: str) -> str:
        affine = product if call.bias == "none" else f"{product} + b"
        return affine if call.activation is None else f"{call.activation}({affine})"

    vector = len(call.w_shape) == 1
    paper = formula("w · x" if vector else "W x")
    paper_shapes = f"w {(call.n,)}" if vector else f"W {(call.m, call.n)}"
    batched = formula("X W" if vector or call.layout == "in_out" else "X Wᵀ")
    bias = "" if call.bias == "none" else f", b {call.b_shape or ()}"
    return [
        f"paper:   y = {paper}    x {(call.n,)}, {paper_shapes} → y {() if vector else (call.m,)}",
        f"batched: Y = {batched}    X {call.x_shape}, W {call.w_shape}{bias} → Y {call.shape}",
    ]
