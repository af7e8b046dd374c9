"""Dask's routes: each builds a graph, and computes nothing."""

from functools import partial
from typing import Any

import array_api_compat.dask.array as xp

from .._core import calls, dtypes
from .._core.library import Library
from .._core.routes import Backend, Route
from .._core.typing import Array
from .._dispatch import NUMPY
from . import linear, tasks
from .attention import AttentionGraph
from .library import DaskLibrary, elementwise

_REASON = "each block takes its own library's route when it is computed"


def _linear(library: Library, call: calls.LinearCall) -> Route:
    def details(X: Array, W: Any, b: Any) -> str:
        linear.result_block(call, X, W, b)  # for its refusals
        grid = linear.choose_grid(call, X, W, b)
        terms, finish = len(grid.chunks["n"]), "bias and activation fused"
        if terms > 1:
            wide = dtypes.accumulator(call.dtype)
            finish = f"sums of {terms} in {wide} before bias and activation"
        return f"products: {grid.cells:,}, with {finish}"

    return Route("blockwise", partial(linear.product, call), _REASON, details=details)


def _frozen(library: Library, call: calls.FrozenCall) -> Route | str:
    return _linear(library, call.product) if call.weights.backend is NUMPY else ""


def _activation(library: Library, call: calls.ActivationCall) -> Route:
    task = partial(tasks.routed, call._replace(device=None))
    return Route("blockwise", lambda Z: elementwise("activation", task, [Z], call.dtype))


def _activation_gradient(library: Library, call: calls.ActivationGradientCall) -> Route:
    task = partial(tasks.routed, call._replace(device=None))
    return Route("blockwise", lambda *Z_and_dY: elementwise("slope", task, Z_and_dY, call.dtype))


def _attention(library: Library, call: calls.AttentionCall) -> Route | str:
    return call.beyond(AttentionGraph.KEYWORDS) or Route(
        "blockwise", lambda operands: AttentionGraph(library, call, operands).attention()
    )


def _attention_gradients(library: Library, call: calls.AttentionGradientCall) -> Route | str:
    def run(operands: calls.AttentionOperands, dY: Array) -> dict[str, Array]:
        return AttentionGraph(library, call.forward, operands, dY).gradients(call.wanted)

    return call.forward.beyond(AttentionGraph.KEYWORDS) or Route("blockwise", run)


BACKEND = Backend(
    DaskLibrary("dask", xp),
    {
        calls.LinearCall: (_linear,),
        calls.FrozenCall: (_frozen,),
        calls.ActivationCall: (_activation,),
        calls.ActivationGradientCall: (_activation_gradient,),
        calls.AttentionCall: (_attention,),
        calls.AttentionGradientCall: (_attention_gradients,),
    },
)
