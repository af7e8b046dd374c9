"""The plan of `einlinear`: a call is lowered to one `linear` or one batched product."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from ..._core import thresholds
from ..._core.calls import LinearCall
from ..._core.lengths import common
from ..._core.library import Library
from ..._core.settings import PORTABLE
from ..._core.typing import Array, Shape
from ..._dispatch import route
from ..._standard.contraction import can_contract, contraction, has_tiny_matrices
from .. import cache
from ..inputs import shapes
from ..inputs.labels import FEATURE, OUTPUT, Term
from ..inputs.labels import check as check_labels
from ..inputs.operands import Operands, gather, is_python_number
from ..inputs.options import check_activation
from ..linear.plan import Plan, assemble
from .spec import Indices, parse, refuse


class Rearrangement(NamedTuple):
    """Reorder an array's axes, then merge them. Either step is usually free, and often absent."""

    order: tuple[int, ...] | None
    inverse: tuple[int, ...] | None
    split: Shape | None  # the shape between the steps; None where nothing is merged
    target: Shape

    def apply(self, library: Library, array: Array) -> Array:
        if self.order is not None:
            array = library.permute(array, self.order)
        return array if self.split is None else library.reshape(array, self.target)

    def undo(self, library: Library, array: Array) -> Array:
        if self.split is not None:
            array = library.reshape(array, self.split)
        return array if self.inverse is None else library.permute(array, self.inverse)


class Lowering(NamedTuple):
    """`plan` is the product. Each rearrangement leads from the user's array to the product's."""

    plan: Plan
    x: Rearrangement
    w: Rearrangement
    b: Rearrangement | None  # None where b is absent or a scalar
    y: Rearrangement
    shape: Shape  # the result's
    indices: Indices
    direct: Callable[[Array, Array, Any], Array] | None  # serves a call without the product

    def terms(self, X: Any, W: Any, b: Any) -> list[Term]:
        """The operands as they were given and then the result, for comparing their labels."""
        x, w, output = self.indices

        def roles(indices: list[str]) -> list[str]:
            return [
                f"{FEATURE if i not in output else 'row' if i in x else OUTPUT} {i}"
                for i in indices
            ]

        return [
            Term("X", X, roles(x)),
            Term("W", W, roles(w)),
            Term("b", b, roles([index for index in output if index in w])),
            Term("dY", None, roles(output)),
        ]

    def operands(self, X: Array, W: Array, b: Any) -> tuple[Array, Array, Any]:
        library = self.plan.backend.library
        b = b if self.b is None else self.b.apply(library, b)
        return self.x.apply(library, X), self.w.apply(library, W), b

    def __call__(self, X: Array, W: Array, b: Any) -> Array:
        library = self.plan.backend.library
        if self.direct is not None and library.is_dense(X) and library.is_dense(W):
            return self.direct(X, W, b)
        return self.y.undo(library, self.plan.route.run(*self.operands(X, W, b)))


class _Roles(NamedTuple):
    """The indices by the part that they play in ``(batch, rows, summed) (batch, columns, summed)``.

    Merged groups keep W's order, so that the weights are viewed and not copied.
    """

    batch: list[str]
    rows: list[str]
    columns: list[str]
    summed: list[str]
    lengths: dict[str, Any]


def plan_einlinear(
    spec: str, X: Any, W: Any, b: Any, activation: Any
) -> tuple[Lowering, list[Any]]:
    """The plan for a call, and the operands in the form that it takes."""
    options = "einlinear", spec, activation
    lowering: Lowering | None = cache.find(options, X, W, b)
    if lowering is not None:
        return lowering, [X, W, b]
    check_activation(activation)
    if not isinstance(spec, str):
        raise TypeError(
            f'spec must be a string such as "bn,mn->bm", not {type(spec).__name__}. The order is '
            "einlinear(spec, X, W, b)."
        )
    operands = gather({"X": X, "W": W, "b": b})
    lowering = _lower(spec, operands, activation)
    if operands.arrays[0] is not X or operands.arrays[1] is not W:
        check_labels(*lowering.terms(X, W, b))
    cache.keep(lowering, options, (X, W, b), (X, W, b), operands)
    return lowering, operands.arrays


def _lower(spec: str, operands: Operands, activation: str | None) -> Lowering:
    library, (X, W, b) = operands.backend.library, operands.arrays
    x_shape, w_shape = library.shape(X), library.shape(W)
    x, w, output = indices = parse(spec, x_shape, w_shape)
    batch, rows, columns, summed, lengths = _roles(spec, indices, x_shape, w_shape)
    stacks = [[label] for label in batch]
    # `linear` takes any leading axes as they are; a batched product takes one axis of rows.
    leading = [*stacks, rows] if batch else [[label] for label in rows]
    merged = [label for group in (*leading, summed) if len(group) > 1 for label in group]
    if any(lengths[label] is None for label in merged):
        raise ValueError(shapes.unknown_length("X", x_shape))

    # Where W must be copied after all, keeping its last axis last copies whole runs.
    layout = "in_out" if not batch and w and w[-1] in columns else "out_in"
    matrix = [summed, columns] if layout == "in_out" else [columns, summed]
    in_x, in_w = dict(zip(x, x_shape, strict=True)), dict(zip(w, w_shape, strict=True))
    x_step = _rearrangement(x, [*leading, summed], in_x)
    w_step = _rearrangement(w, [*stacks, *matrix], in_w)
    y_step = _rearrangement(output, [*leading, columns], lengths)

    b_shape = None if b is None or is_python_number(b) else library.shape(b)
    b_step, bias = None, "none" if b_shape is None else "scalar"
    if b_shape is not None and b_shape not in ((), (1,)):
        b_labels = [label for label in output if label in w]
        _check_bias(spec, b_shape, b_labels, tuple(w_shape[w.index(label)] for label in b_labels))
        b_step = _rearrangement(b_labels, [*stacks, [], columns] if batch else [columns], in_w)
        bias, b_shape = "residual" if batch else "vector", b_step.target

    lowered = (x_step.target, w_step.target, b_shape)
    call = assemble(operands, lowered, y_step.target, bias, activation, layout)
    plan = cache.Plan(operands.backend, call, route(operands.backend, call))
    shape = tuple(lengths[label] for label in output)
    direct = None
    can = not PORTABLE and can_contract(library, (*x_shape, *w_shape))
    if can and _is_hardly_a_product(call, indices, batch):
        aligned = () if b_step is None else tuple(in_w.get(label, 1) for label in output)
        direct = contraction(library, call, partial(route, operands.backend), indices, aligned)
    return Lowering(plan, x_step, w_step, b_step, y_step, shape, indices, direct)


def _is_hardly_a_product(call: LinearCall, indices: Indices, batch: list[str]) -> bool:
    """Or one that would read an operand across its last axis, a few elements at a time."""
    x, w, output = indices
    if has_tiny_matrices(call):
        return True
    if batch:
        rows = call.x_shape[-2]
        return 1 in (rows, call.m) and (x if call.m == 1 else w)[-1] in batch
    is_turned = bool(x) and x[-1] in output and any(label not in output for label in x)
    return is_turned and call.n * call.m <= thresholds.MOST_WEIGHTS_TO_BROADCAST


def _roles(spec: str, indices: Indices, x_shape: Shape, w_shape: Shape) -> _Roles:
    if any(length is None for length in w_shape):
        raise ValueError(shapes.unknown_length("W", w_shape))
    x, w, output = indices
    in_x, in_w = dict(zip(x, x_shape, strict=True)), dict(zip(w, w_shape, strict=True))
    for label in w:
        if label not in x or in_x[label] == in_w[label]:
            continue
        # An output axis of length 1 in one operand broadcasts: it belongs to the other one alone.
        if label in output and in_w[label] == 1:
            del in_w[label]
        elif in_x[label] is None:
            raise ValueError(shapes.unknown_length("X", x_shape))
        elif label in output and in_x[label] == 1:
            del in_x[label]
        else:
            index = f"Index '{label}'" if label.isalpha() else "An axis under '...'"
            refuse(
                spec,
                spec.index(label if label.isalpha() else "."),
                f"{index} has length {in_x[label]} in X, of shape {x_shape}, but "
                f"{in_w[label]} in W, of shape {w_shape}. They must be equal.",
            )
    batch = [label for label in output if label in in_x and label in in_w]
    return _Roles(
        batch=batch,
        rows=[label for label in output if label not in in_w],
        columns=[label for label in in_w if label not in in_x],
        summed=[label for label in in_w if label not in output],
        lengths={**in_x, **in_w, **{label: common(in_w[label], in_x[label]) for label in batch}},
    )


def _rearrangement(
    labels: list[str], groups: list[list[str]], lengths: dict[str, Any]
) -> Rearrangement:
    """From one axis for each label to one for each group. A label in no group has length 1."""
    grouped = [label for group in groups for label in group]
    dropped = [label for label in labels if label not in grouped]
    ordered = dropped + grouped
    # Decided on labels, not on lengths: comparing a symbolic length would constrain it.
    moves = ordered != labels
    merges = bool(dropped) or any(len(group) != 1 for group in groups)
    return Rearrangement(
        order=tuple(labels.index(label) for label in ordered) if moves else None,
        inverse=tuple(ordered.index(label) for label in labels) if moves else None,
        split=tuple([1] * len(dropped) + [lengths[label] for label in grouped]) if merges else None,
        target=tuple(_merged([lengths[label] for label in group]) for group in groups),
    )


def _merged(lengths: list[Any]) -> Any:
    return lengths[0] if len(lengths) == 1 else math.prod(lengths)


def _check_bias(spec: str, shape: Shape, labels: list[str], wanted: Shape) -> None:
    if shape != wanted:
        names = ", ".join(label if label.isalpha() else "..." for label in labels)
        raise ValueError(
            f'b has shape {shape}, but for "{spec}" it must be a scalar or have shape {wanted}: '
            f"the output indices that W has, in the output's order ({names})."
        )
