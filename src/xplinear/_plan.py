"""From operands to a plan: every rule is applied here once, and the outcome is cached."""

from collections.abc import Hashable
from typing import Any, NamedTuple, get_args

from . import _array_likes, _dtypes, _shapes
from ._backends import Backend, backend_of, signature
from ._calls import LinearCall, Route
from ._operands import Operands, gather, is_python_number, result_dtype
from ._typing import Activation, Array, Shape

ACTIVATIONS: tuple[str, ...] = get_args(Activation)

# A decoder meets a new shape at every step, so the caches must not grow without end.
_MOST_PLANS = 4096


class Plan(NamedTuple):
    backend: Backend
    call: LinearCall
    route: Route


# Keyed by (signature of the operands, activation, layout).
PLANS: dict[Hashable, Plan] = {}


def plan_linear(X: Any, W: Any, b: Any, activation: Any, layout: Any) -> tuple[Plan, list[Any]]:
    """The plan for a call, and the operands in the form that its route takes."""
    check_activation(activation)
    _shapes.check_layout(layout)
    key = signature(X, W, b)
    try:
        plan = None if key is None else PLANS.get((key, activation, layout))
    except TypeError:  # symbolic lengths have no hash
        key = plan = None
    if plan is not None:
        return plan, [X, W, b]

    operands = gather({"X": X, "W": W, "b": b})
    call = describe(operands, activation, layout)
    if operands.arrays[0] is not X and operands.arrays[1] is not W:
        _array_likes.check_labels(_array_likes.feature_labels(X, -1), weight_labels(W, layout))
    plan = Plan(operands.backend, call, operands.backend.route(call))
    if key is not None and is_reusable(operands, [X, W, b]):
        remember(PLANS, (key, activation, layout), plan)
    return plan, operands.arrays


def describe(
    operands: Operands, activation: str | None, layout: str, w_shape: Shape | None = None
) -> LinearCall:
    """Apply the rules of `linear`. With `w_shape`, W stands only for a library and a dtype."""
    backend, _, (X, W, b) = operands
    w_shape = backend.shape(W) if w_shape is None else w_shape
    b_shape = None if b is None or is_python_number(b) else backend.shape(b)
    x_shape = backend.shape(X)
    shape, bias = _shapes.check_linear(x_shape, w_shape, b_shape, layout)
    return assemble(operands, (x_shape, w_shape, b_shape), shape, bias, activation, layout)


def assemble(
    operands: Operands,
    shapes: tuple[Shape, Shape, Shape | None],
    shape: Shape,
    bias: str,
    activation: str | None,
    layout: str,
) -> LinearCall:
    """Apply the dtype rules to operands that will have `shapes`, which are known to fit."""
    backend, device, (X, W, b) = operands
    dtype = result_dtype(backend, device, [X, W], b, floating=activation is not None)
    if activation is not None and dtype in _dtypes.COMPLEXES:
        raise TypeError(
            f'activation="{activation}" is not defined for complex operands (the result is '
            f"{dtype}). Leave it out, or pass real operands."
        )
    if isinstance(b, int):
        _dtypes.check_integer_bias(b, dtype)
    backend.check_product(dtype, device)
    n, m = _shapes.features(shapes[1], layout)
    return LinearCall(
        x_shape=shapes[0],
        w_shape=shapes[1],
        b_shape=shapes[2],
        x_dtype=backend.dtype_name(X),
        w_dtype=backend.dtype_name(W),
        b_dtype=None if shapes[2] is None else backend.dtype_name(b),
        bias="number" if is_python_number(b) else bias,
        activation=activation,
        layout=layout if len(shapes[1]) > 1 else "out_in",
        n=n,
        m=m,
        shape=shape,
        dtype=dtype,
        device=device,
    )


def check_activation(activation: object) -> None:
    if activation is not None and not (isinstance(activation, str) and activation in ACTIVATIONS):
        valid = ", ".join(f'"{name}"' for name in ACTIVATIONS)
        raise ValueError(f"activation is {activation!r}. Valid values: None, {valid}.")


def weight_labels(W: Any, layout: str) -> list[Any] | None:
    return _array_likes.feature_labels(W, -1 if layout == "out_in" else 0)


def is_reusable(operands: Operands, given: list[Array]) -> bool:
    """Whether the next call with this signature may skip conversion and take the same plan."""
    if any(used is not passed for used, passed in zip(operands.arrays, given, strict=True)):
        return False
    backend = operands.backend
    # A signature describes one library's arrays: of a Dask b beside NumPy it holds only the type.
    if any(backend_of(operand) not in (None, backend) for operand in given):
        return False
    # With two integer operands the dtype may be a default, which the user can change.
    return backend.may_cache() and (
        backend.has_fixed_defaults
        or any(backend.dtype_name(array) not in _dtypes.INTEGERS for array in given[:2])
    )


def remember(cache: dict[Hashable, Any], key: Hashable, plan: object) -> None:
    if len(cache) >= _MOST_PLANS:
        cache.clear()
    cache[key] = plan
