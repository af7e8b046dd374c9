"""The rules of `indexed_linear`, and the messages that name a mistake's mend."""

from collections.abc import Hashable, Sequence
from typing import Any

from ..._core.calls import TURNED, features
from ..._core.indexed import FrozenExpert, IndexedCall
from ..._core.typing import Shape
from ..._dispatch import route, signature
from .. import cache
from ..frozen.plan import FrozenState
from ..inputs import labels, shapes
from ..inputs.indices import check_on_host, gather_with_index
from ..inputs.operands import Operands, is_python_number, result_dtype
from ..inputs.options import check_activation, check_layout
from ..linear.plan import assemble

INDEXED = cache.FastPath(4)
IndexedPlan = cache.Plan[IndexedCall]


def plan_indexed(
    X: Any, W: Any, index: Any, b: Any, activation: Any, layout: Any
) -> tuple[IndexedPlan, Sequence[Any]]:
    """The plan for a call, and (X, W, index, b) in the form that its route takes."""
    key = _cache_key(X, index, activation, layout)
    plan: IndexedPlan | None = None if key is None else cache.find(key, X, W, b)
    if plan is not None:
        return plan, (X, W, index, b)
    check_activation(activation)
    check_layout(layout)
    operands = _gather({"X": X, "W": W, "b": b}, index)
    library, (inputs, weights, bias, chosen) = operands.backend.library, operands.arrays
    w_shape = library.shape(weights)
    b_shape = None if bias is None else () if is_python_number(bias) else library.shape(bias)
    _check_weights(library.shape(inputs), w_shape, b_shape, layout)
    call = _describe(operands, w_shape, b_shape and b_shape[1:], activation, layout)
    check_on_host("index", index, call.experts)
    labels.check(*terms(call, X, W, index, b))
    plan = cache.Plan(operands.backend, call, route(operands.backend, call))
    if key is not None and cache.keep(plan, key, (X, W, b), (X, W, b, index), operands):
        INDEXED.keep(plan.route, X, W, index, b, activation, layout)
    return plan, (inputs, weights, chosen, bias)


def plan_frozen_experts(
    X: Any, layers: Sequence[FrozenState], index: Any, b: Any, activation: Any, layout: Any
) -> tuple[IndexedPlan, Sequence[Any]]:
    """As `plan_indexed`. W and b become tuples of each layer's weights and bias."""
    if b is not None:
        raise TypeError(
            "b is given, but W holds frozen layers, which bring their own biases. Leave b out, "
            "and freeze each layer with its bias."
        )
    first = layers[0]
    weights = tuple([layer.weights for layer in layers])
    biases = tuple([layer.bias for layer in layers])
    plan = kept_plan(X, layers, index, activation, layout)
    if plan is not None:
        return plan, (X, weights, index, biases)
    _check_layers(layers, activation, layout)
    operands = _gather({"X": X, "W": first.like, "b": None}, index)
    library, (inputs, _, _, chosen) = operands.backend.library, operands.arrays
    w_shape = (len(layers), *first.weights.arrangement.shape)
    _check_weights(library.shape(inputs), w_shape, None, None)
    call = _describe(operands, w_shape, None, first.activation, layout)
    held = [array for layer in layers for array in (layer.like, layer.bias) if array is not None]
    is_floating = first.activation is not None
    dtype = result_dtype(library, operands.device, [inputs, *held], floating=is_floating)
    frozen = tuple(
        FrozenExpert(own.arrangement, None if bias is None else library.dtype_name(bias))
        for own, bias in zip(weights, biases, strict=True)
    )
    call = IndexedCall(call.product._replace(dtype=dtype), call.experts, frozen)
    check_on_host("index", index, call.experts)
    labels.check(*terms(call, X, None, index, None))
    for layer in layers:
        labels.check_inputs(X, layer.labels)
    plan = cache.Plan(operands.backend, call, route(operands.backend, call))
    if (key := _frozen_key(X, layers, index, activation, layout)) is not None:
        cache.keep(plan, key, (X, first.like, None), (X, first.like, None, index), operands)
    return plan, (inputs, weights, chosen, biases)


def kept_plan(
    X: Any, layers: Sequence[FrozenState], index: Any, activation: Any, layout: Any
) -> IndexedPlan | None:
    key = _frozen_key(X, layers, index, activation, layout)
    return None if key is None else cache.find(key, X, layers[0].like, None)


def terms(call: IndexedCall, X: Any, W: Any, index: Any, b: Any) -> list[labels.Term]:
    """The last one is for the result, and has no value."""
    rows, expert = labels.leading(len(call.leading)), "row of W"
    matrix = [labels.OUTPUT, labels.FEATURE]
    return [
        labels.Term("X", X, [*rows, labels.FEATURE]),
        labels.Term("W", W, [expert, *matrix[:: 1 if call.product.layout == "out_in" else -1]]),
        labels.Term("index", index, rows),
        labels.Term("b", b, [expert, labels.OUTPUT]),
        labels.Term("dY", None, [*rows, labels.OUTPUT]),
    ]


def _cache_key(X: Any, index: Any, *options: Any) -> Hashable | None:
    signed = signature(X, index, None)
    return None if signed is None else ("indexed", signed, options)


def _frozen_key(
    X: Any, layers: Sequence[FrozenState], index: Any, *options: Any
) -> Hashable | None:
    return _cache_key(X, index, *options, *[layer.key for layer in layers])


def _gather(named: dict[str, Any], index: Any) -> Operands:
    """With the index as the last array."""
    operands = gather_with_index(named, "index", index)
    library, (X, W, *_) = operands.backend.library, operands.arrays
    if library.title == "scipy.sparse" or not (library.is_dense(X) and library.is_dense(W)):
        raise TypeError(
            "indexed_linear needs dense X and W, but one of them is sparse, nested or "
            "distributed. Convert it, as with toarray() or to_dense()."
        )
    return operands


def _describe(
    operands: Operands, w_shape: Shape, b_shape: Shape | None, activation: Any, layout: str
) -> IndexedCall:
    library, (X, _, _, index) = operands.backend.library, operands.arrays
    x_shape, m = library.shape(X), features(w_shape, layout)[1]
    shape = (*_leading_axes(x_shape, library.shape(index)), m)
    plain = operands._replace(arrays=operands.arrays[:3])
    bias = "none" if b_shape is None else "vector"
    product = assemble(plain, (x_shape, w_shape[1:], b_shape), shape, bias, activation, layout)
    return IndexedCall(product, w_shape[0])


def _check_weights(x: Shape, w: Shape, b: Shape | None, layout: str | None) -> None:
    """A `layout` of None stands for frozen layers."""
    if len(w) != 3:
        mend = " For one matrix use linear." if len(w) < 3 else " Join its leading axes."
        raise ValueError(
            f"W has shape {w}, but must have a matrix for each expert: (E, m, n), or (E, n, m) "
            f'with layout="in_out".{mend}'
        )
    if len(x) == 0:
        raise ValueError("X is 0-D, but needs an axis of features: shape (..., n).")
    for argument, shape, needed in (("X", x, x[-1:]), ("W", w, w), ("b", b, b or ())):
        if any(length is None for length in needed):
            raise ValueError(shapes.unknown_length(argument, shape or ()))
    if w[0] == 0:
        raise ValueError(f"W has shape {w}, so there is no expert to choose. Pass at least one.")
    n, m = features(w, layout or "out_in")
    if x[-1] != n:
        mend = ""
        if layout and x[-1] == m:
            mend = f' If each matrix is stored transposed, pass layout="{TURNED[layout]}".'
        elif layout and x[-1] == w[0]:
            mend = " The experts go on W's first axis."
        raise ValueError(
            f"X has shape {x}, so {x[-1]} features a row, but W has shape {w}, so {w[0]} experts "
            f"that take {n}.{mend or ' The last axis of X must be as long as their inputs.'}"
        )
    if b is not None and b != (w[0], m):
        mend = " Pass b.T." if b == (m, w[0]) else ""
        if b in ((m,), (1, m), ()):
            mend = f" For one bias for all, pass broadcast_to(b, {(w[0], m)})."
        raise ValueError(
            f"b has shape {b}, but needs a row for each expert: shape {(w[0], m)}.{mend}"
        )


def _leading_axes(x: Shape, index: Shape) -> Shape:
    leading = shapes.broadcast([x[:-1], index])
    if leading is not None:
        return leading
    for argument, shape in (("X", x), ("index", index)):
        if any(length is None for length in shape):
            raise ValueError(shapes.unknown_length(argument, shape))
    mend = "Give each row of X one expert."
    if index[:-1] == x[:-1]:
        mend = "For several experts a row, as in top-k routing, pass X[..., None, :]."
    elif index == x[: len(index)]:
        axes = ", ".join(["None"] * (len(x) - 1 - len(index)))
        mend = f"For one expert for each whole sequence, pass index[..., {axes}]."
    raise ValueError(
        f"index has shape {index}, which does not broadcast against the leading axes {x[:-1]} of "
        f"X, of shape {x}. {mend}"
    )


def _check_layers(layers: Sequence[FrozenState], activation: Any, layout: Any) -> None:
    check_activation(activation)
    check_layout(layout)
    first = layers[0]
    if layout != "out_in":
        raise ValueError(
            'layout is "in_out", but W holds frozen layers, which know their own. Leave it out.'
        )
    if activation not in (None, first.activation):
        raise ValueError(
            f"activation is {activation!r}, but W holds frozen layers, which bring their own: "
            f"{first.activation!r}. Leave it out, and freeze the layers with the one you want."
        )
    # Layers with equal keys have equal labels.
    kinds = {layer.key: number for number, layer in enumerate(layers) if layer.labels}.values()
    roles = labels.OUTPUT, labels.FEATURE
    labelled = [labels.Term(f"W[{number}]", layers[number].labels, roles) for number in kinds]
    for term in labelled[1:]:
        labels.check(labelled[0], term)
    for number, layer in enumerate(layers):
        held, usual = layer.weights.arrangement, first.weights.arrangement
        if held.backend is not usual.backend:
            titles = usual.backend.library.title, held.backend.library.title
            raise TypeError(
                f"W[0] holds {titles[0]} arrays and W[{number}] holds {titles[1]} arrays. Freeze "
                "all the experts from one library."
            )
        for name, one, other in (
            ("shape", usual.shape, held.shape),
            ("activation", first.activation, layer.activation),
            ("device", usual.device, held.device),
        ):
            if one != other:
                raise ValueError(
                    f"W[0] has the {name} {one!r} and W[{number}] has {other!r}, but the experts "
                    f"must have one {name}. Call each kind apart."
                )
