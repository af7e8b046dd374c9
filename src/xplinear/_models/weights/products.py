"""What a module computes with a frozen weight: eagerly, in a compiled graph, or in a program."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ... import indexed_linear
from ..._api.external_bias import call_with
from ..._backends.torch.operators.frozen import FROZEN, ROWS
from ..._backends.torch.states import traced_guard
from ..._backends.torch.tracing import is_exporting
from ..._plan.frozen.plan import FROZEN as FAST_PATH
from .. import private
from .wrapper import refusal

_repeat = FAST_PATH.repeat
_PROGRAM = torch.ops.xplinear  # see `operators.py`


def linear(X: Tensor, W: Any, b: Tensor | None) -> Tensor:
    if is_dynamo_compiling():
        is_usual = W.packing and X.dtype is W.dtype and (b is None or b.dtype is W.dtype)
        if is_usual and not traced_guard(X, b):
            return FROZEN(X, W.inner0, b, W.packing, None, W.dtype)
    elif W.layers and not W.is_cast and (b is None or b.dtype is W.dtype):
        # In a model this Python runs cold, so a repeated call takes the fewest steps.
        layer = W.layers[0]
        if (Y := _repeat(X, layer._weights, b, layer._key)) is not None:
            return Y
    if _is_for_program(W):
        return _PROGRAM.module_linear.default(X, W, b, None, W.is_in_out)
    if X.is_nested:  # as nn.TransformerEncoder makes of a padded batch
        return _nested_linear(X, W, b)
    # A bias of another dtype would change the result's.
    Y = call_with(W.layers[0], X, b) if b is None or b.dtype is W.dtype else None
    return _finished(W.layers[0](X), W, b) if Y is None else _finished(Y, W, None)


def experts(X: Tensor, W: Any, index: Tensor, b: Tensor | None) -> Tensor:
    if _is_for_program(W):
        return _PROGRAM.module_experts.default(X, W, index, b, W.is_in_out)
    return _finished(indexed_linear(X, W.layers, index), W, None if b is None else b[index])


def rows(indices: Tensor, W: Any) -> Tensor:
    is_usual = is_dynamo_compiling() and indices.dtype in (torch.int64, torch.int32)
    if is_usual and W.packing and not traced_guard(indices):
        return ROWS(indices, W.inner0, W.packing, W.dtype)
    if _is_for_program(W):
        return _PROGRAM.module_rows.default(indices, W)
    return W.layers[0].rows(indices).to(W.dtype)


def traced_dense(W: Any) -> Tensor:
    """A matrix's values from its inner tensor, which is all that a tracer's stand-in has."""
    values = ROWS(torch.arange(W.shape[W.is_in_out], device="cpu"), W.inner0, W.packing, W.dtype)
    return values.mT if W.is_in_out else values


def _is_for_program(W: Any) -> bool:
    if not is_dynamo_compiling() and torch.jit.is_tracing():
        raise refusal("be traced by torch.jit", W.key)
    return is_exporting() or (not is_dynamo_compiling() and not W.layers)


def _finished(Y: Tensor, W: Any, b: Tensor | None) -> Tensor:
    if W.is_cast and not torch.is_autocast_enabled("cpu"):
        Y = Y.to(W.dtype)
    return Y if b is None else Y + b.to(Y.dtype)


def _nested_linear(X: Tensor, W: Any, b: Tensor | None) -> Tensor:
    if X.layout == torch.jagged:
        return private.jagged_like(X, linear(X.values(), W, b))
    pieces = X.unbind()
    flat = [piece.reshape(-1, piece.shape[-1]) for piece in pieces]
    Y = linear(torch.cat(flat), W, b)
    results = zip(Y.split([len(each) for each in flat]), pieces, strict=True)
    return torch.nested.as_nested_tensor(
        [result.reshape(*piece.shape[:-1], Y.shape[-1]) for result, piece in results]
    )
