"""The shape rules of `linear`, and the messages that name a mistake's mend."""

from typing import Any

from ..._core.calls import TURNED, features, result_shape
from ..._core.lengths import common, may_broadcast_later
from ..._core.typing import Shape


def broadcasts_into(small: Shape, large: Shape) -> bool:
    if len(small) > len(large):
        return False
    # Equality comes first so that a symbolic length is not compared with 1, which would fix it.
    return all(
        (small[-axis] is not None and small[-axis] == large[-axis]) or small[-axis] == 1
        for axis in range(1, len(small) + 1)
    )


def broadcast(candidates: list[Shape]) -> Shape | None:
    result: list[Any] = [1] * max(len(shape) for shape in candidates)
    for axis in range(-len(result), 0):
        found = [shape[axis] for shape in candidates if len(shape) >= -axis]
        result[axis] = found[0]
        for length in found[1:]:
            if length == result[axis]:
                result[axis] = common(result[axis], length)
            elif result[axis] == 1:
                result[axis] = length
            elif length != 1:
                return None
    return tuple(result)


def check_linear(x: Shape, w: Shape, b: Shape | None, layout: str) -> tuple[Shape, str]:
    """The result's shape and the form of an array bias; refuses shapes that do not fit."""
    problem = _product_problem(x, w, layout)
    if problem is not None:
        raise ValueError(" ".join([problem, *_mends(x, w, b, layout, product_fits=False)]))
    shape = result_shape(x, w, layout)
    form = _bias_form(b, w, shape)
    if form is None:
        problem = _bias_problem(b or (), x, w, shape)
        raise ValueError(" ".join([problem, *_mends(x, w, b, layout, product_fits=True)]))
    return shape, form


def unknown_length(argument: str, shape: Shape) -> str:
    return (
        f"{argument} has shape {shape}, with an unknown length where a known one is needed. "
        f"For a Dask array, call {argument}.compute_chunk_sizes() first."
    )


def column_bias(b: Shape) -> str:
    return (
        f"b has shape {b}: it is a column, which would add one number to each sample instead of "
        f"one to each output. Pass b[:, 0], of shape {b[:1]}."
    )


def _product_problem(x: Shape, w: Shape, layout: str) -> str | None:
    if len(x) == 0:
        return "X is 0-D, but needs an axis of features: shape (..., n). Pass X[None] for n = 1."
    if len(w) == 0:
        return "W is 0-D, but must have shape (m, n) or (n,). Pass W[None] for n = 1."
    if len(w) > 2:
        return f"W has shape {w}, but must have 1 or 2 axes. For stacked weights use einlinear."
    if x[-1] is None:
        return unknown_length("X", x)
    if any(length is None for length in w):
        return unknown_length("W", w)
    n = features(w, layout)[0]
    if x[-1] == n:
        return None
    read_as = "(outputs, inputs)" if layout == "out_in" else "(inputs, outputs)"
    return (
        f"X has shape {x}, so {x[-1]} features a sample, but W has shape {w}, which as "
        f"{'(inputs,)' if len(w) == 1 else read_as} takes {n}."
    )


def _bias_form(b: Shape | None, w: Shape, shape: Shape) -> str | None:
    if b is None:
        return "none"
    if any(length is None for length in b):
        return None
    if len(b) == 0 or (len(b) == 1 and b[0] == 1):
        return "scalar"
    if len(w) == 1 or b[-1] != shape[-1]:
        return None
    if len(b) == 1:
        return "vector"
    if len(b) == 2 and b[0] == 1:
        # In a trace's example, a residual of one row looks the same. Adding it as one serves both.
        is_unclear = len(shape) > 1 and may_broadcast_later(b[0], shape[-2])
        return "residual" if is_unclear else "vector"
    if any(length is None for length in shape):
        return None
    return "residual" if broadcasts_into(b, shape) else None


def _bias_problem(b: Shape, x: Shape, w: Shape, shape: Shape) -> str:
    if any(length is None for length in b):
        return unknown_length("b", b)
    if len(w) == 1:
        return (
            f"b has shape {b}, but W of shape {w} gives one output a sample, so b must be a "
            "scalar: shape () or (1,)."
        )
    m = shape[-1]
    if b == (m, 1):
        return column_bias(b)
    if len(b) == 1:
        per_sample = len(x) > 1 and b[0] == x[-2]
        return f"b has shape {b}, but needs one value for each output: shape {(m,)}." + (
            " To add one value to each sample, add b[:, None] to the result." if per_sample else ""
        )
    if b[-1] == m and any(length is None for length in shape):
        return f"b of shape {b} is a residual, which must match X. {unknown_length('X', x)}"
    return (
        f"b has shape {b}, but must have shape {(m,)}, or end in {m} and broadcast into the "
        f"result's shape {shape} without enlarging it."
    )


def _mends(x: Shape, w: Shape, b: Shape | None, layout: str, *, product_fits: bool) -> list[str]:
    """Every rearrangement of the call under which these shapes would fit."""
    # The paper's b is a column, and a call that has X and W wrong may well have that wrong too.
    row = b[:1] if b is not None and len(b) == 2 and b[1] == 1 else b
    mends = _mends_that_fit(x, w, row, layout, keep_order=not (product_fits and row != b))
    if mends and b is not None and row != b and b[0] != 1:
        is_named = product_fits and len(w) == 2 and b[0] == features(w, layout)[1]
        mends += [] if is_named else [f"Then also: {column_bias(b)}"]
    if not mends and not product_fits:
        mends = _mends_that_fit(x, w, None, layout, keep_order=True)
        if not mends and x and 0 < len(w) < 3 and None not in (x[-1], *w):
            mends = ["The last axis of X must be as long as the inputs axis of W."]
    return mends


def _mends_that_fit(
    x: Shape, w: Shape, b: Shape | None, layout: str, *, keep_order: bool
) -> list[str]:
    def fits(x: Shape, w: Shape, layout: str) -> bool:
        if _product_problem(x, w, layout) is not None:
            return False
        return _bias_form(b, w, result_shape(x, w, layout)) is not None

    mends, other = [], TURNED[layout]
    if keep_order and len(w) == 2 and fits(x, w, other):
        stored = "(inputs, outputs), as in GPT-2, Flax and Keras"
        stored = stored if other == "in_out" else "(outputs, inputs), as in torch"
        mends.append(f'If W is stored as {stored}, pass layout="{other}".')
    if keep_order and len(x) == 2 and fits(x[::-1], w, layout):
        mends.append("If X holds its samples in columns: samples go in rows, so pass X.T.")
    if keep_order and len(x) > 2:
        mends += [
            f"If X has its features on axis {axis}: they go last, pass moveaxis(X, {axis}, -1)."
            for axis in range(len(x) - 1)
            if fits((*x[:axis], *x[axis + 1 :], x[axis]), w, layout)
        ]
    if keep_order and not mends and len(x) == len(w) == 2 and fits(x[::-1], w, other):
        mends.append(
            "If X holds its samples in columns and W is stored the other way round: samples go "
            f'in rows, so pass X.T, with layout="{other}".'
        )
    if not fits(x, w, layout):
        if fits(w, x, layout):
            mends.append("If the order is the paper's W x + b: X comes first, linear(X, W, b).")
        elif len(w) == 2 and (w[1] == 1 or b is not None) and fits(w[::-1], x, layout):
            mends.append(
                "If the order is the paper's W x + b, with samples in columns: X comes first "
                "and samples go in rows, linear(X.T, W, b)."
            )
    return mends
