"""The operators that stand for frozen modules in an exported program.

A layer's takes the frozen parameter itself, which torch saves as its pickle. So a saved program is
compact and the same on every CPU, and these schemas are stored data.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import attention
from .read_only import refusal
from .weight import FrozenWeight, check_recorded_whole

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)

_LIBRARY = torch.library.Library("xplinear", "FRAGMENT")


def _define(schema: str, compute: Callable[..., Any], shape: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema)

    def run(X: torch.Tensor, W: FrozenWeight, *others: Any) -> Any:
        if type(W) is not FrozenWeight:
            raise TypeError(f"xplinear::{name} takes a frozen weight. Export the model again.")
        if W._traced_inner is None:
            return compute(X, W, *others)
        check_recorded_whole(operator)
        features = W.shape[-2:][:: -1 if W.is_in_out else 1]
        return X.new_empty(shape(X, *features, *others), dtype=_result_dtype(X, W))

    # Every call on a tensor subclass has this key, above autograd's and autocast's: the frozen
    # layer serves those itself.
    _LIBRARY.impl(name, torch._disable_dynamo(run), "PythonTLSSnapshot")
    operator = getattr(torch.ops.xplinear, name).default
    return operator


def _result_dtype(X: torch.Tensor, W: FrozenWeight) -> torch.dtype:
    if not X.is_floating_point():
        return W.dtype
    dtype = torch.promote_types(X.dtype, W.dtype)
    is_narrowed = torch.is_autocast_enabled("cpu") and dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if is_narrowed else dtype


def _linear(X: torch.Tensor, W: FrozenWeight, b: torch.Tensor | None, activation: Any) -> Any:
    Y = W.compact.fused_product(X, b, activation) if activation else W.compact.product(X, b)
    if Y is None:
        raise refusal("take this bias, or be traced, in an exported program", W.key)
    return Y


LINEAR = _define(
    "module_linear(Tensor X, Tensor W, Tensor? b, str? activation) -> Tensor",
    _linear,
    lambda X, m, n, b, activation: (*X.shape[:-1], m),
)
ROWS = _define(
    "module_rows(Tensor indices, Tensor W) -> Tensor",
    lambda indices, W: W.compact.rows(indices),
    lambda indices, m, n: (*indices.shape, n),
)
EXPERTS = _define(
    "module_experts(Tensor X, Tensor W, Tensor index, Tensor? b) -> Tensor",
    lambda X, W, index, b: W.compact.indexed_product(X, index, b),
    lambda X, m, n, index, b: (*index.shape, m),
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
) -> Any:
    options: dict[str, Any] = {"causal": is_causal and "upper_left", "softcap": softcap}
    grouped = bool(Q.shape[1] != K.shape[1])
    Y = attention(
        Q, K, V, mask=mask, bias=bias, sinks=sinks, scale=scale, grouped=grouped, **options
    )
    return Y.contiguous()


# Rounding a layer's inputs makes much of the least difference in them, so the attention between
# frozen layers is the kernel's too.
_LIBRARY.define(
    "module_attention(Tensor Q, Tensor K, Tensor V, Tensor? mask, Tensor? bias, Tensor? sinks, "
    "bool is_causal, float? scale, float? softcap) -> Tensor"
)
_LIBRARY.impl("module_attention", _attention, "CompositeImplicitAutograd")
ATTENTION = torch.ops.xplinear.module_attention.default
