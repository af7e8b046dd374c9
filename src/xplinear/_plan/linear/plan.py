"""The plan of `linear`: every rule is applied here once."""

from typing import Any

from ..._core import dtypes
from ..._core.calls import LinearCall, features
from ..._core.typing import Shape
from ..._dispatch import route
from .. import cache
from ..inputs import labels, shapes
from ..inputs.operands import Operands, gather, is_python_number, result_dtype
from ..inputs.options import check_activation, check_layout

LINEAR = cache.FastPath(3, "rows")
Plan = cache.Plan[LinearCall]


def plan_linear(X: Any, W: Any, b: Any, activation: Any, layout: Any) -> tuple[Plan, list[Any]]:
    """The plan for a call, and the operands in the form that its route takes."""
    plan: Plan | None = cache.find((activation, layout), X, W, b)
    if plan is not None:
        return plan, [X, W, b]
    check_activation(activation)
    check_layout(layout)
    operands = gather({"X": X, "W": W, "b": b})
    options, arrays = (activation, layout), operands.arrays
    plan = cache.find(options, *arrays)  # a table or a list shares the plan of its array
    if plan is None:
        call = describe(operands, activation, layout)
        plan = cache.Plan(operands.backend, call, route(operands.backend, call))
        if cache.keep(plan, options, (arrays[0], arrays[1], arrays[2]), arrays, operands):
            LINEAR.keep(plan.route, *arrays, *options, rows=call.rows)
    if arrays[0] is not X or arrays[1] is not W:
        labels.check(*labels.linear_terms(plan.call, X, W, b))
    return plan, arrays


def describe(
    operands: Operands, activation: str | None, layout: str, w_shape: Shape | None = None
) -> LinearCall:
    """Apply the rules of `linear`. With `w_shape`, W stands only for a library and a dtype."""
    library, (X, W, b) = operands.backend.library, operands.arrays
    w_shape = library.shape(W) if w_shape is None else w_shape
    b_shape = None if b is None or is_python_number(b) else library.shape(b)
    x_shape = library.shape(X)
    shape, bias = shapes.check_linear(x_shape, w_shape, b_shape, layout)
    return assemble(operands, (x_shape, w_shape, b_shape), shape, bias, activation, layout)


def assemble(
    operands: Operands,
    operand_shapes: tuple[Shape, Shape, Shape | None],
    shape: Shape,
    bias: str,
    activation: str | None,
    layout: str,
) -> LinearCall:
    """Apply the dtype rules to operands that will have these shapes, which fit."""
    library, device, (X, W, b) = operands.backend.library, operands.device, operands.arrays
    dtype = result_dtype(library, device, [X, W], b, floating=activation is not None)
    if activation is not None and dtype in dtypes.COMPLEXES:
        raise TypeError(
            f'activation="{activation}" is not defined for complex operands (the result is '
            f"{dtype}). Leave it out, or pass real operands."
        )
    if isinstance(b, int):
        dtypes.check_integer_bias(b, dtype)
    library.check_product(dtype, device)
    x_shape, w_shape, b_shape = operand_shapes
    n, m = features(w_shape, layout)
    return LinearCall(
        x_shape=x_shape,
        w_shape=w_shape,
        b_shape=b_shape,
        x_dtype=library.dtype_name(X),
        w_dtype=library.dtype_name(W),
        b_dtype=None if b_shape is None else library.dtype_name(b),
        bias="number" if is_python_number(b) else bias,
        activation=activation,
        layout=layout if len(w_shape) > 1 else "out_in",
        n=n,
        m=m,
        shape=shape,
        dtype=dtype,
        device=device,
    )
