"""Skipping the positions that attention's masks hide from every query.

A tensor lies *by token* if each position of each sequence owns one run of its memory. Such tensors
are packed: their sequences lie end to end. Steps between them need no change but in their lengths,
and the others run a sequence at a time.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from .program import POSITIONS, Program
from .steps import Length, Step, View, plain

# With less padding than this share, running a sequence at a time loses what skipping gains.
_LEAST_PADDING = 0.05


class Skipping(NamedTuple):
    steps: list[Step]
    packing: dict[fx.Node, Length]
    masks: list[fx.Node]
    shape: tuple[Length, Length]  # the batch, and the padded length
    keeps_first: bool  # whether something reads position 0, as a pooler does

    def bound(self, whole: Program, packed: Program, first_mask: int) -> Callable[..., Any]:
        places, keeps_first = slice(first_mask, first_mask + len(self.masks)), self.keeps_first
        shape_of = whole.reader_of(self.shape)

        def run(inputs: Sequence[Any]) -> Any:
            # A mask's lengths may be symbols of their own, so only now are they known to fit.
            masks, (batch, length) = inputs[places], shape_of(inputs)
            fit = all(m.shape[::3] == (batch, length) and m.shape[2] in (1, length) for m in masks)
            spans = _spans(masks, keeps_first) if fit else ()
            return packed.run(inputs, spans) if spans else whole.run(inputs)

        return run


def _spans(masks: Sequence[torch.Tensor], keeps_first: bool) -> tuple[int, ...]:
    """Each sequence's first seen position, and how many lead to its last; or nothing."""
    seen = torch.stack([_seen_keys(mask) for mask in masks]).any(0)
    seen[:, 0] |= keeps_first
    first = seen.byte().argmax(1)
    counts = (seen.shape[1] - seen.flip(1).byte().argmax(1) - first) * seen.any(1)
    if not 0 < counts.sum() <= (1 - _LEAST_PADDING) * seen.numel():
        return ()
    return tuple(torch.stack([first, counts], 1).flatten().tolist())


def _seen_keys(mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:  # a query whose keys all have the lowest bias sees them all
        mask = ~(mask < mask.amax(-1, keepdim=True) + torch.finfo(mask.dtype).min / 2)
    return mask.view(torch.uint8).amax((1, 2)).bool()


class _Axes(NamedTuple):
    """Counted from the end, as broadcasting does. None where a view lacks the axis."""

    batch: int | None
    position: int | None


class _Tokens:
    def __init__(self, batch: Length, length: Length) -> None:
        self.batch, self.length = batch, length

    def width(self, node: fx.Node) -> Length:
        return plain(View.of(node).size / sympy.sympify(self.batch * self.length))

    def axes(self, view: View) -> _Axes | None:
        """None unless the view reads each token's own memory, or only that of position 0."""
        width, end = self.width(view.base), view.offset
        if not isinstance(width, int):
            return None
        batch = position = None
        for axis, pair in enumerate(zip(view.shape, view.strides, strict=True), -len(view.shape)):
            if pair == (self.batch, plain(self.length * width)):
                batch = axis
            elif pair == (self.length, width):
                position = axis
            else:
                end += (pair[0] - 1) * pair[1]
        is_inside = isinstance(end := plain(end), int) and end < width
        return _Axes(batch, position) if is_inside and (batch or self.batch == 1) else None

    def by_token(self, view: View) -> _Axes | None:
        axes = self.axes(view)
        return axes if axes and axes.position not in (None, -1) else None

    def is_first(self, view: View) -> bool:
        axes = self.axes(view)
        return axes is not None and axes.position is None


def _rowwise(step: Step) -> list[int]:
    """The places of the operands whose rows belong to the result's."""
    count = {"product": 1, "attention": 3}.get(step.function, len(step.operands))
    return [place for place in range(count) if isinstance(step.operands[place], View)]


def skipping(
    steps: list[Step], run: Collection[fx.Node], uses: list[tuple[View, bool]]
) -> Skipping | None:
    """None if the result at a position that is seen might depend on one that is skipped."""
    attentions = [step for step in steps if step.function == "attention"]
    writers = {view.base: step for step in steps for view in step.results}
    if not attentions or len(shape := attentions[0].operands[0].shape) != 4:
        return None
    tokens = _Tokens(shape[0], shape[2])
    if not all(_attends_to_itself(step, tokens, writers, run) for step in attentions):
        return None

    def aligned(step: Step) -> list[View]:
        axes = tokens.by_token(step.results[0])
        views = (step.operands[place] for place in _rowwise(step))
        return [view for view in views if axes and tokens.by_token(view) == axes]

    # Tensors that are skipped together: a step's results, and the operands that it reads by token.
    groups = [
        [view.base for view in step.results + aligned(step) if view.base in run] for step in steps
    ]
    skipped, count = {step.results[0].base for step in attentions}, 0
    while count < len(skipped):
        count = len(skipped)
        for step, group in zip(steps + steps[::-1], groups + groups[::-1], strict=True):
            if tokens.by_token(step.results[0]) and skipped.intersection(group):
                skipped.update(group)
    # These keep their padding, since they leave the run, or are read at position 0.
    padded, keeps_first = {view.base for view, _ in uses}, False
    others = [view for view, is_returned in uses if not (is_returned and tokens.by_token(view))]
    for step in steps:
        is_skipped = step.results[0].base in skipped
        layouts = set(map(tokens.by_token, step.results))
        if is_skipped and (None in layouts or len(layouts) > 1):
            return None
        read = list(step.reads())
        for view in aligned(step) if is_skipped else ():
            read.remove(view)
        others += read
    for view in (view for view in others if view.base in skipped):
        if not tokens.is_first(view):
            return None
        padded.add(view.base)
        keeps_first = True
    packing = {node: POSITIONS * tokens.width(node) for node in skipped - padded}
    narrowed = [_narrowed(s, tokens, packing) if s.results[0].base in skipped else s for s in steps]
    masks = [*dict.fromkeys(step.mask for step in attentions)]
    return Skipping(narrowed, packing, masks, (tokens.batch, tokens.length), keeps_first)


def _attends_to_itself(
    step: Step, tokens: _Tokens, writers: dict[fx.Node, Step], run: Collection[fx.Node]
) -> bool:
    """Only then are the keys that a mask hides also the queries that nobody wants."""

    def projected(view: Any) -> Any:
        source = writers.get(view.base) if isinstance(view, View) else None
        if source is None:
            return None
        return source.operands[0] if source.function == "product" else projected(source.operands[0])

    (q, k, v, boolean, *_), (_, lowest, highest) = step.operands, step.numbers
    if step.mask is None or step.mask in run or len(View.of(step.mask).shape) != 4:
        return False
    # Beside a diagonal, a query may be left with keys that have the lowest bias.
    is_exact = isinstance(lowest, int) and isinstance(highest, int)
    is_exact = is_exact and (boolean is not None or min(-lowest, highest) > 1 << 32)
    sizes = [(each.shape[0], each.shape[-2]) for each in (q, k, v) if len(each.shape) == 4]
    fits = sizes == 3 * [(tokens.batch, tokens.length)]
    axes = tokens.by_token(step.results[0])
    sources = set(map(projected, (q, k, v)))
    return bool(
        is_exact
        and fits
        and axes
        and axes.position == -2
        and len(sources - {None}) == 1 == len(sources)
    )


def _narrowed(step: Step, tokens: _Tokens, packing: Collection[fx.Node]) -> Step:
    axes = tokens.by_token(step.results[0])
    assert axes is not None
    is_attention = step.function == "attention"

    def narrowed(view: Any, *position_axes: Any) -> Any:
        if not isinstance(view, View):
            return view
        shape, rank = list(view.shape), len(view.shape)

        def varying(*found: Any) -> tuple[int, ...]:
            return tuple(rank + a for a in found if a and -a <= rank and shape[a] != 1)

        batch, positions = varying(axes.batch), varying(*position_axes)
        if view.base not in packing:
            return view._replace(batch_axes=batch, position_axes=positions)
        for axis in (*batch, *positions):
            shape[axis] = 1 if axis in batch else POSITIONS
        return view.laid_out(shape, view.strides)._replace(position_axes=positions, is_packed=True)

    operands = [
        narrowed(view, axes.position, -1 if is_attention and place > 2 else None)
        if step.function != "product" or place % 2 == 0  # but for the weights
        else view
        for place, view in enumerate(step.operands)
    ]
    results = [narrowed(view, axes.position) for view in step.results]
    views = [view for view in operands + results if isinstance(view, View) and not view.is_packed]
    by_sequence = is_attention or any(view.batch_axes or view.position_axes for view in views)
    return replace(step, operands=operands, results=results, by_sequence=by_sequence)
