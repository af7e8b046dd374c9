"""Lower an `einlinear` call to one `linear` or one batched product."""

from typing import Any, NamedTuple

from . import _array_likes, _shapes, _spec
from ._backends import Backend
from ._operands import Operands, is_python_number
from ._plan import Plan, assemble
from ._typing import Array, Shape


class Rearrangement(NamedTuple):
    """Reorder an array's axes, then merge them. Either step is usually free."""

    source: Shape
    order: tuple[int, ...]
    target: Shape

    def apply(self, backend: Backend, array: Array) -> Array:
        return backend.reshape(backend.permute(array, self.order), self.target)

    def undo(self, backend: Backend, array: Array) -> Array:
        split = backend.reshape(array, tuple(self.source[axis] for axis in self.order))
        return backend.permute(split, tuple(self.order.index(a) for a in range(len(self.order))))


class Lowering(NamedTuple):
    """`plan` is the product. Each rearrangement leads from the user's array to the product's."""

    plan: Plan
    x: Rearrangement
    w: Rearrangement
    b: Rearrangement | None  # None where b is absent or a scalar
    y: Rearrangement
    summed_axes: list[tuple[int, int]]  # the axis in X and in W of each summed index

    def check_labels(self, X: Any, W: Any) -> None:
        for x_axis, w_axis in self.summed_axes:
            _array_likes.check_labels(
                _array_likes.feature_labels(X, x_axis), _array_likes.feature_labels(W, w_axis)
            )

    def operands(self, X: Array, W: Array, b: Any) -> tuple[Array, Array, Any]:
        backend = self.plan.backend
        b = b if self.b is None else self.b.apply(backend, b)
        return self.x.apply(backend, X), self.w.apply(backend, W), b

    def __call__(self, X: Array, W: Array, b: Any) -> Array:
        return self.y.undo(self.plan.backend, self.plan.route.run(*self.operands(X, W, b)))


def lower(spec: str, operands: Operands, activation: str | None) -> Lowering:
    backend, _, (X, W, b) = operands
    x_shape, w_shape = backend.shape(X), backend.shape(W)
    x, w, output = _spec.parse(spec, x_shape, w_shape)
    if any(length is None for length in w_shape):
        raise ValueError(_shapes.unknown_length("W", w_shape))
    x_lengths, w_lengths = dict(zip(x, x_shape, strict=True)), dict(zip(w, w_shape, strict=True))

    # An output axis of length 1 in one operand broadcasts: it belongs to the other one alone.
    x_ones, w_ones = [], []
    for label in w:
        if label not in x or x_lengths[label] == w_lengths[label]:
            continue
        if x_lengths[label] is None:
            raise ValueError(_shapes.unknown_length("X", x_shape))
        if label in output and w_lengths[label] == 1:
            w_ones.append(label)
        elif label in output and x_lengths[label] == 1:
            x_ones.append(label)
        else:
            index = f"Index '{label}'" if label.isalpha() else "An axis under '...'"
            _spec.refuse(
                spec,
                spec.index(label if label.isalpha() else "."),
                f"{index} has length {x_lengths[label]} in X, of shape {x_shape}, but "
                f"{w_lengths[label]} in W, of shape {w_shape}. They must be equal.",
            )
    in_x = [label for label in x if label not in x_ones]
    in_w = [label for label in w if label not in w_ones]
    # Merged groups keep W's order, so that the weights are viewed and not copied.
    summed = [label for label in in_w if label not in output]
    columns = [label for label in in_w if label not in in_x]
    batch = [label for label in output if label in in_x and label in in_w]
    rows = [label for label in output if label not in in_w]
    lengths = {label: (w_lengths if label in in_w else x_lengths)[label] for label in x + w}

    def merged(labels: list[str]) -> Any:
        if len(labels) == 1:
            return lengths[labels[0]]
        product = 1
        for label in labels:
            if lengths[label] is None:
                raise ValueError(_shapes.unknown_length("X", x_shape))
            product *= lengths[label]
        return product

    def rearrangement(
        labels: list[str], shape: Shape, order: list[str], to: Shape
    ) -> Rearrangement:
        return Rearrangement(shape, tuple(labels.index(label) for label in order), to)

    batch_shape = tuple(lengths[label] for label in batch)
    leading = (*batch_shape, merged(rows)) if batch else tuple(lengths[label] for label in rows)
    n, m = merged(summed), merged(columns)
    x_step = rearrangement(x, x_shape, x_ones + batch + rows + summed, (*leading, n))
    w_step = rearrangement(w, w_shape, w_ones + batch + columns + summed, (*batch_shape, m, n))
    y_shape = tuple(lengths[label] for label in output)
    y_step = rearrangement(output, y_shape, batch + rows + columns, (*leading, m))

    b_step, bias = None, "none"
    b_shape = None if b is None or is_python_number(b) else backend.shape(b)
    if b_shape is not None:
        b_labels = [label for label in output if label in w]
        wanted = tuple(w_lengths[label] for label in b_labels)
        if b_shape in ((), (1,)):
            bias = "scalar"
        elif b_shape == wanted:
            bias, b_shape = ("residual", (*batch_shape, 1, m)) if batch else ("vector", (m,))
            b_step = rearrangement(b_labels, wanted, w_ones + batch + columns, b_shape)
        else:
            names = ", ".join(label if label.isalpha() else "..." for label in b_labels)
            raise ValueError(
                f'b has shape {b_shape}, but for "{spec}" it must be a scalar or have shape '
                f"{wanted}: the output indices that W has, in the output's order ({names})."
            )

    shapes = (x_step.target, w_step.target, b_shape)
    call = assemble(operands, shapes, y_step.target, bias, activation, "out_in")
    summed_axes = [(x.index(label), w.index(label)) for label in summed]
    plan = Plan(backend, call, backend.route(call))
    return Lowering(plan, x_step, w_step, b_step, y_step, summed_axes)
