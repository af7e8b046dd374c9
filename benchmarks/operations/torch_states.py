"""Tensors under autograd, autocast, a default device and torch.compile."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ..harness import contenders as ways
from ..harness.cases import Attention, Case, Linear
from ..harness.comparison import Call, Comparison, Contender
from ..harness.formulas import Array
from ..harness.libraries import Library

# A turn of a state is this many calls, since entering one takes as long as a small call.
_CALLS = 8
_STATES = ("inference_mode", "autocast", "default device", "gradient", "compile")


@dataclass(frozen=True)
class InState(Linear):
    state: str = "inference_mode"

    @property
    def label(self) -> str:
        return f"{super().label}, {self.state}"

    @property
    def flops(self) -> int:
        return _CALLS * super().flops

    @property
    def nbytes(self) -> int:
        return _CALLS * super().nbytes


@dataclass(frozen=True)
class WithGradients(Linear):
    """Y, and the gradients of X, W and b for a cotangent equal to Y."""

    @property
    def flops(self) -> int:
        return 3 * super().flops

    def checked_part(self, result: Array) -> Array:
        return result[:16]

    def answers(self) -> list[Array]:
        X, W, b = self._operands_in_float64()
        Z = X @ W.T + b
        Y = np.maximum(Z, 0) if self.activation else Z  # which ReLU's slope leaves as it is
        return [Y[:16], Y[:16] @ W, Y[:, :16].T @ X, Y.sum(axis=0)[:16]]


def _compiled(library: Library, function: Callable[..., Array]) -> Any:
    library.xp.compiler.reset()  # or torch gives up after a few shapes
    return library.xp.compile(function, fullgraph=True, dynamic=False)


def _repeated(function: Callable[[Array], Array], X: Array, state: Callable[[], Any]) -> Call:
    def call() -> Array:
        with state():
            for _ in range(_CALLS):
                Y = function(X)
        return Y.detach()

    return call


def frozen_in_state(case: InState, library: Library, X: Array, W: Array, b: Array) -> Call:
    import xplinear

    torch, layer = library.xp, xplinear.Linear(W, b).freeze(case.storage)
    state = {
        "inference_mode": torch.inference_mode,
        "autocast": partial(torch.autocast, "cpu"),
        "default device": partial(torch.device, "cpu"),
    }.get(case.state, contextlib.nullcontext)
    function = _compiled(library, layer) if case.state == "compile" else layer
    return _repeated(function, X.requires_grad_(case.state == "gradient"), state)


def plain_linear(case: InState, library: Library, X: Array, W: Array, b: Array) -> Call:
    """In no state at all, which is its fastest."""
    linear = library.xp.nn.functional.linear
    return _repeated(lambda X: linear(X, W, b), X, contextlib.nullcontext)


def _layer(is_ours: bool, case: Linear, library: Library) -> Callable[..., Array]:
    import xplinear

    if is_ours:
        return partial(xplinear.linear, activation=case.activation)
    linear = library.xp.nn.functional.linear
    return (lambda X, W, b: linear(X, W, b).relu_()) if case.activation else linear


def training_step(is_ours: bool, case: WithGradients, library: Library, *operands: Array) -> Call:
    layer, learned = _layer(is_ours, case, library), [each.requires_grad_() for each in operands]

    def call() -> list[Array]:
        Y = layer(*learned)
        return [Y.detach(), *library.xp.autograd.grad(Y, learned, Y.detach())]

    return call


def compiled_linear(is_ours: bool, case: Linear, library: Library, *operands: Array) -> Call:
    layer = _layer(is_ours, case, library)
    return partial(_compiled(library, lambda X, W, b: layer(X, W, b)), *operands)  # noqa: PLW0108


def compiled(way: Callable[..., Call], case: Case, library: Library, *operands: Array) -> Call:
    return _compiled(library, way(case, library, *operands))  # type: ignore[no-any-return]


def _on_torch(name: str, way: Callable[..., Call], *options: Any) -> Contender:
    return Contender(name, partial(way, *options), "torch")


def _shapes(kind: Any, text: str, **fields: Any) -> list[Any]:
    lengths = ([int(length) for length in word.split(",")] for word in text.split())
    return [kind((rows,), n, m, **fields) for rows, n, m in lengths]


_FEW_ROWS = _shapes(InState, "1,960,2560 4,960,2560", storage="int8")
_TRAINED = _shapes(WithGradients, "1,768,3072 4,768,3072 16,768,3072 128,768,3072 1024,384,1536")
_TRAINED += _shapes(WithGradients, "64,784,512 512,768,768 2048,768,16", activation="relu")
_COMPILED = _shapes(Linear, "1,768,3072 16,768,3072 128,768,3072 512,768,768")
_LENGTHS = [Attention(1, keys) for keys in (128, 1024, 4096)]
_LENGTHS += [Attention(length, length) for length in (32, 128, 512, 1024)]
_LENGTHS += [Attention(4096, 4096, 4)]

COMPARISONS = [
    Comparison(
        "torch-frozen-states",
        "a frozen int8 layer in each state, 1 to 4 rows",
        _on_torch("frozen", frozen_in_state),
        [_on_torch("float32 `F.linear`", plain_linear)],
        [replace(case, state=state) for state in _STATES for case in _FEW_ROWS],
    ),
    Comparison(
        "torch-training",
        "`linear` and its three gradients by autograd",
        _on_torch("`linear`", training_step, True),
        [_on_torch("`F.linear`", training_step, False)],
        _TRAINED,
    ),
    Comparison(
        "torch-compiled",
        "compiled `linear`",
        _on_torch("compiled `linear`", compiled_linear, True),
        [_on_torch("compiled `F.linear`", compiled_linear, False)],
        _COMPILED,
    ),
    Comparison(
        "torch-attention-lengths",
        "`attention`, one query to L = 4096",
        Contender("`attention`", ways.attention, "torch"),
        [Contender("torch's fused attention", ways.torch_attention, "torch")],
        _LENGTHS,
    ),
    Comparison(
        "torch-attention-compiled",
        "compiled `attention`, one query to L = 4096",
        _on_torch("compiled `attention`", compiled, ways.attention),
        [_on_torch("torch's fused attention, compiled", compiled, ways.torch_attention)],
        _LENGTHS,
    ),
]
