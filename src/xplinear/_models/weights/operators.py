"""The operators that stand for frozen modules in an exported program.

A layer's takes the frozen parameter itself, which torch saves as its pickle. So a saved program is
compact and the same on every CPU, and these schemas are stored data.
"""

from collections.abc import Callable
from typing import Any

import torch

from ... import attention, indexed_linear, linear
from ..._backends.torch import functional
from ..._backends.torch.library import LIBRARY
from .. import private
from . import products
from .frozen import FrozenWeight, check_recorded_whole

_LIBRARY = torch.library.Library("xplinear", "FRAGMENT")


def _define(schema: str, frozen: Any, dense: Any, shape: Callable[..., Any]) -> None:
    """`dense` serves a program whose weights were thawed, or cloned as `unflatten` does."""
    name = _LIBRARY.define(schema)

    def run(X: torch.Tensor, W: torch.Tensor, *others: Any) -> Any:
        if type(W) is not FrozenWeight:
            return dense(X, W, *others)
        if W.layers:
            return frozen(X, W, *others)
        check_recorded_whole(getattr(torch.ops.xplinear, name).default)
        m, n = W.shape[-2:][:: -1 if W.is_in_out else 1]
        return X.new_empty(shape(X, m, n, *others), dtype=_result_dtype(X, W))

    # The frozen layer serves autograd and autocast itself.
    _LIBRARY.impl(name, private.untraced(run), private.SUBCLASS_KEY)
    _LIBRARY.impl(name, dense, "CompositeImplicitAutograd")


def define_composite(schema: str, function: Callable[..., Any]) -> Any:
    """An operator with no weight, which a program keeps whole."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    return getattr(torch.ops.xplinear, name).default


def _layout(in_out: bool | None = None) -> Any:
    if in_out is None:
        raise TypeError("This program of an earlier release takes only its own frozen weights.")
    return "in_out" if in_out else "out_in"


def _result_dtype(X: torch.Tensor, W: FrozenWeight) -> torch.dtype:
    if not X.is_floating_point():
        return W.dtype
    dtype = torch.promote_types(X.dtype, W.dtype)
    is_narrowed = torch.is_autocast_enabled("cpu") and dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_narrowed else dtype


def _linear(X: torch.Tensor, W: FrozenWeight, b: Any, activation: Any, *layout: Any) -> Any:
    """Only the programs of earlier releases have an activation here."""
    return functional.activation(LIBRARY, activation)(products.linear(X, W, b))


_define(
    "module_linear(Tensor X, Tensor W, Tensor? b, str? activation, bool? in_out=None) -> Tensor",
    _linear,
    lambda X, W, b, name, *in_out: linear(X, W, b, activation=name, layout=_layout(*in_out)),
    lambda X, m, n, *others: (*X.shape[:-1], m),
)
_define(
    "module_rows(Tensor indices, Tensor W) -> Tensor",
    products.rows,
    torch.nn.functional.embedding,
    lambda indices, m, n: (*indices.shape, n),
)
_define(
    "module_experts(Tensor X, Tensor W, Tensor index, Tensor? b, bool? in_out=None) -> Tensor",
    lambda X, W, index, b, *layout: products.experts(X, W, index, b),
    lambda X, W, index, b, *in_out: indexed_linear(X, W, index, b, layout=_layout(*in_out)),
    lambda X, m, n, index, *others: (*index.shape, m),
)


def _attention(
    Q: torch.Tensor,
    K: torch.Tensor,
    V: torch.Tensor,
    mask: torch.Tensor | None,
    bias: torch.Tensor | None,
    sinks: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    softcap: float | None,
    quantize_inputs: bool = False,
) -> Any:
    options: dict[str, Any] = {"causal": is_causal and "upper_left", "softcap": softcap}
    options.update(grouped=bool(Q.shape[1] != K.shape[1]), quantize_inputs=quantize_inputs)
    Y = attention(Q, K, V, mask=mask, bias=bias, sinks=sinks, scale=scale, **options)
    return Y.contiguous()


# Rounding a layer's inputs makes much of the least difference in them, so the attention between
# frozen layers is the kernel's too.
ATTENTION = define_composite(
    "module_attention(Tensor Q, Tensor K, Tensor V, Tensor? mask, Tensor? bias, Tensor? sinks, "
    "bool is_causal, float? scale, float? softcap, bool quantize_inputs=False) -> Tensor",
    _attention,
)
