"""Dask's routes: each builds a graph, and computes nothing."""

from functools import partial
from typing import Any

import array_api_compat.dask.array as xp

from .._core import calls, dtypes, runs
from .._core.indexed import ExpertGradientCall, IndexedCall
from .._core.library import Library
from .._core.routes import Backend, Route
from .._core.typing import OwnArray as Array
from .._core.weights import Arrangement
from .._dispatch import NUMPY
from . import indexed, linear, tasks, weights
from .attention import AttentionGraph
from .library import DaskLibrary, elementwise
from .windows import WindowedGraph

_REASON = "each block takes its own library's route when it is computed"

# Another might depend on the positions, which blocks of queries shift.
_ATTENTION_KEYWORDS = "mask", "bias", "sinks", "causal", "scale", "grouped", "window", "softcap"


def _linear(library: Library, call: calls.LinearCall) -> runs.LinearRoute:
    def details(X: Array, W: Any, b: Any) -> str:
        linear.result_block(call, X, W, b)  # for its refusals
        grid = linear.choose_grid(call, X, W, b)
        terms, finish = len(grid.chunks["n"]), "bias and activation fused"
        if terms > 1:
            wide = dtypes.accumulator(call.dtype)
            finish = f"sums of {terms} in {wide} before bias and activation"
        return f"products: {grid.cells:,}, with {finish}"

    return Route("blockwise", partial(linear.product, call), _REASON, details=details)


def _is_elementwise(held: Arrangement) -> bool:
    """Whether the weights are a Dask array with an entry for each, which any chunks suit."""
    return held.backend is not NUMPY and held.format.kernel_name in (None, *dtypes.REALS)


def _frozen(library: Library, call: calls.FrozenCall) -> runs.FrozenRoute | str:
    return "" if _is_elementwise(call.weights) else _linear(library, call.product)


def _encode(library: Library, call: calls.EncodeCall) -> runs.EncodeRoute | str:
    if _is_elementwise(call.weights) and call.convert is None:
        return ""
    return Route("blockwise", partial(weights.encoded, call))


def _decode(library: Library, call: calls.DecodeCall) -> runs.DecodeRoute | str:
    return (
        "" if _is_elementwise(call.weights) else Route("blockwise", partial(weights.decoded, call))
    )


def _rows(library: Library, call: calls.RowsCall) -> runs.RowsRoute:
    return Route("blockwise", partial(weights.rows, call))


def _indexed(library: Library, call: IndexedCall) -> runs.IndexedRoute | str:
    if call.frozen is not None and call.frozen[0].weights.backend is not NUMPY:
        return "each expert's weights have chunks of their own"
    return Route("blockwise", partial(indexed.product, call), _REASON)


def _expert_gradients(library: Library, call: ExpertGradientCall) -> runs.ExpertGradientRoute:
    return Route("blockwise", partial(indexed.gradients, call), _REASON)


def _activation(library: Library, call: calls.ActivationCall) -> runs.ActivationRoute:
    task = partial(tasks.activation, call._replace(device=None))
    return Route("blockwise", lambda *both: elementwise("activation", task, both, call.dtype))


def _graph(
    library: Library, call: calls.AttentionCall, operands: calls.AttentionOperands, dY: Array = None
) -> AttentionGraph | WindowedGraph:
    has_window = call.lower_diagonal is not None and 0 not in (*call.shape, call.keys)
    return (WindowedGraph if has_window else AttentionGraph)(library, call, operands, dY)


def _attention(library: Library, call: calls.AttentionCall) -> runs.AttentionRoute | str:
    return call.beyond(_ATTENTION_KEYWORDS) or Route(
        "blockwise", lambda operands: _graph(library, call, operands).attention()
    )


def _attention_gradients(
    library: Library, call: calls.AttentionGradientCall
) -> runs.AttentionGradientRoute | str:
    def run(operands: calls.AttentionOperands, dY: Array, saved: None = None) -> dict[str, Array]:
        return _graph(library, call.forward, operands, dY).gradients(call.wanted)

    return call.forward.beyond(_ATTENTION_KEYWORDS) or Route("blockwise", run)


BACKEND = Backend(
    DaskLibrary("dask", xp),
    {
        calls.LinearCall: (_linear,),
        calls.FrozenCall: (_frozen,),
        calls.EncodeCall: (_encode,),
        calls.DecodeCall: (_decode,),
        calls.RowsCall: (_rows,),
        IndexedCall: (_indexed,),
        ExpertGradientCall: (_expert_gradients,),
        calls.ActivationCall: (_activation,),
        calls.AttentionCall: (_attention,),
        calls.AttentionGradientCall: (_attention_gradients,),
    },
)
