"""The frozen layers that stand for one parameter of a model."""

from typing import Any, Self

import torch

from .. import FrozenLinear, Linear, indexed_linear
from .._api.external_bias import call_with
from .read_only import refusal


class Compact:
    """One layer for a matrix, or one for each expert of a stack.

    They hold no bias: it stays a parameter of the module, which may train it or share it.
    """

    def __init__(self, layers: tuple[FrozenLinear, ...], dtype: torch.dtype) -> None:
        self.layers = layers
        self.dtype = self.frozen_dtype = dtype  # they differ once the model is cast

    @classmethod
    def of(cls, W: torch.Tensor, storage: Any, quantize_inputs: bool) -> Self:
        """From (m, n) or (experts, m, n) values."""
        matrices = W.detach().unbind() if W.ndim == 3 else [W.detach()]
        layers = (Linear(M).freeze(storage, quantize_inputs=quantize_inputs) for M in matrices)
        return cls(tuple(layers), W.dtype)

    @property
    def options(self) -> tuple[Any, bool]:
        return self.layers[0].storage, self.layers[0].quantize_inputs

    @property
    def description(self) -> str:
        storage, quantize_inputs = self.options
        return "frozen" + f" as {storage}" * bool(storage) + " with 8-bit inputs" * quantize_inputs

    @property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers)

    def product(self, X: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        if X.is_nested:  # as nn.TransformerEncoder makes of a padded batch
            return self._nested_product(X, b)
        Y = self.fused_product(X, b, None)
        if Y is not None:
            return Y
        _refuse_tracing()
        return self._finished(self.layers[0](X), b)

    def fused_product(self, X: torch.Tensor, b: torch.Tensor | None, activation: Any) -> Any:
        """With the bias and the activation in the kernel's pass; None if the bias is not for it."""
        if b is not None and b.dtype is not self.dtype:  # which would change the result's
            return None
        Y = call_with(self.layers[0], X, b, activation)
        return Y if self.dtype is self.frozen_dtype or Y is None else self._finished(Y, None)

    def indexed_product(
        self, X: torch.Tensor, index: torch.Tensor, b: torch.Tensor | None
    ) -> torch.Tensor:
        _refuse_tracing()
        Y = indexed_linear(X, self.layers, index)
        return self._finished(Y, None if b is None else b[index])

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        _refuse_tracing()
        return self.layers[0].rows(indices).to(self.dtype)

    def dense(self) -> torch.Tensor:
        """New (layers, m, n) values."""
        first = self.layers[0]
        if len(self.layers) == 1:
            return first.thaw().weight.to(self.dtype)[None]
        shape = len(self.layers), first.out_features, first.in_features
        stack = torch.empty(shape, dtype=self.dtype, device="cpu")
        for matrix, layer in zip(stack, self.layers, strict=True):
            matrix.copy_(layer.thaw().weight)
        return stack

    def _finished(self, Y: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        if self.dtype != self.frozen_dtype and not torch.is_autocast_enabled("cpu"):
            Y = Y.to(self.dtype)
        if b is None:
            return Y
        return Y + b.to(Y.dtype)

    def _nested_product(self, X: torch.Tensor, b: torch.Tensor | None) -> torch.Tensor:
        if X.layout == torch.jagged:
            Y = self.product(X.values(), b)
            # torch 2.5 has no such properties, and finds these lengths again when it needs them.
            known = [getattr(X, f"_maybe_{end}_seqlen", None) for end in ("min", "max")]
            return torch.nested.nested_tensor_from_jagged(
                Y, X.offsets(), X.lengths(), X._ragged_idx, *known
            )
        pieces = X.unbind()
        rows = [piece.reshape(-1, piece.shape[-1]) for piece in pieces]
        Y = self.product(torch.cat(rows), b)
        results = zip(Y.split([len(each) for each in rows]), pieces, strict=True)
        return torch.nested.as_nested_tensor(
            [result.reshape(*piece.shape[:-1], Y.shape[-1]) for result, piece in results]
        )


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise refusal("be traced by torch.jit")
