"""Merging the steps of a run. Nothing in a run changes a tensor, so a step may be done later."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from .steps import NORMS, Step, View

_MOST_JOINED = 4


def fused(steps: list[Step], outputs: Collection[fx.Node]) -> list[Step]:
    fusion = _Fusion(steps, outputs)
    for step in steps:
        fusion.add(step)
    return _joined(_with_residuals(_in_rows(list(fusion.steps), outputs), fusion.readers))


class _Fusion:
    """Each rule gives one step in the place of this one and of some `sources`, or None."""

    def __init__(self, steps: list[Step], outputs: Collection[fx.Node]) -> None:
        self.readers = Counter([*outputs, *(view.base for step in steps for view in step.reads())])
        self._writers = Counter(step.results[0].base for step in steps)
        self._writer: dict[fx.Node, Step] = {}
        self.steps: dict[Step, None] = {}

    def add(self, step: Step) -> None:
        rules = self._activation, self._copy, self._affine, self._gate, self._cast
        for rule in (*rules, self._heads, self._in_place):
            if merged := rule(step):
                step, *sources = merged
                for source in sources:
                    del self.steps[source]
                break
        self.steps[step] = None
        self._writer[step.results[0].base] = step

    def _source(self, view: object, *functions: str) -> Step | None:
        """The step that computes all of a tensor for this one use."""
        if not isinstance(view, View) or view.base not in self._writer:
            return None
        step, is_private = self._writer[view.base], self.readers[view.base] == 1
        is_whole = self._writers[view.base] == 1 and view.size == step.results[0].size
        fits = step.function in functions and not step.is_gated
        return step if is_private and is_whole and fits else None

    def _exact_source(self, view: object, *functions: str) -> Step | None:
        step = self._source(view, *functions)
        return step if step and step.results[0] == view else None

    def _activation(self, step: Step) -> tuple[Step, ...] | None:
        z, y = step.operands[0], step.results[0]
        source = self._source(z, "product") if step.function == "activation" else None
        if not source or _is_activated(source) or not (z.is_contiguous and y.is_contiguous):
            return None
        operation, result = source.operations[0] | step.operations[0], source.results[0]
        return replace(source, operations=[operation], results=[y.laid_out(result.shape)]), source

    def _copy(self, step: Step) -> tuple[Step, ...] | None:
        """The source writes where the copy would have, as attention does between the heads."""
        x, y = step.operands[0], step.results[0]
        source = self._source(x, "attention", "rotary", "multiply", "add", *NORMS)
        if step.function != "copy" or not source or x.dtype not in (torch.float32, y.dtype):
            return None
        own = source.results[0]
        strides = dict(zip(zip(x.shape, x.strides, strict=True), y.strides, strict=True))
        axes = list(zip(own.shape, own.strides, strict=True))
        if any(axis not in strides for axis in axes if axis[0] != 1):
            return None
        moved = y.laid_out(own.shape, [strides.get(axis, 0) for axis in axes])
        if source.function == "attention" and moved.strides[-1] not in (0, 1):
            return None
        return replace(source, results=[moved]), source

    def _affine(self, step: Step) -> tuple[Step, ...] | None:
        """A norm takes its weight and its bias, and a product its bias."""
        y, is_sum = step.results[0], step.function == "add"
        if not is_sum and step.function != "multiply":
            return None
        for x, vector in (step.operands, step.operands[::-1]):
            source = self._exact_source(x, *NORMS, "product")
            if not source or not isinstance(vector, View) or vector.shape != x.shape[-1:]:
                continue
            place = len(source.operands) - (1 if is_sum else 2)
            fits = source.function in NORMS or (y.is_contiguous and not _is_activated(source))
            if fits and x.shape == y.shape and not any(source.operands[place:]):
                operands = [*source.operands[:place], vector, *source.operands[place + 1 :]]
                return replace(source, operands=operands, results=[y]), source
        return None

    def _gate(self, step: Step) -> tuple[Step, ...] | None:
        y = step.results[0]
        if step.function != "multiply" or not y.is_contiguous:
            return None
        gate, up = (self._exact_source(each, "product") for each in step.operands)
        if not gate or not up or gate.operands[0] != up.operands[0]:
            return None
        gate, up = (up, gate) if _is_activated(up) else (gate, up)
        if _is_activated(up) or not gate.results[0][1:] == up.results[0][1:] == y[1:]:
            return None
        return replace(_beside(gate, up), results=[y, *up.results], is_gated=True), gate, up

    def _cast(self, step: Step) -> tuple[Step, ...] | None:
        """A norm widens its input by itself."""
        x, *others = step.operands
        source = self._exact_source(x, "copy") if step.function in NORMS else None
        if not source or x.dtype != torch.float32:
            return None
        return replace(step, operands=[source.operands[0], *others]), source

    def _heads(self, step: Step) -> tuple[Step, ...] | None:
        """Keys and values that were repeated for each query head are read where they lay."""
        if step.function != "attention" or step.operations[0]["group"] != 1:
            return None
        q, operands, copies, groups = step.operands[0], list(step.operands), [], set()
        for place, view in enumerate(step.operands[1:3], 1):
            copy = self._source(view, "copy")
            if not copy or not (view.is_contiguous and copy.results[0].is_contiguous):
                return None
            source = copy.operands[0]
            if len(source.shape) != 5 or source.strides[2] != 0 or source.dtype != view.dtype:
                return None
            batch, heads, group, *matrix = source.shape
            if view.shape != (batch, heads * group, *matrix) or view.shape[:2] != q.shape[:-2]:
                return None
            strides = source.strides[:2] + source.strides[3:]
            operands[place] = source.laid_out((batch, heads, *matrix), strides)
            copies.append(copy)
            groups.add(group)
        if len(groups) > 1 or not isinstance(group, int):
            return None
        return replace(
            step, operands=operands, operations=[step.operations[0] | {"group": group}]
        ), *copies

    def _in_place(self, step: Step) -> tuple[Step, ...] | None:
        """Attention needs no contiguous copies of its heads."""
        operands, copies = list(step.operands), []
        for place, view in enumerate(step.operands[:3] if step.function == "attention" else ()):
            copy = self._exact_source(view, "copy")
            if (
                copy
                and (source := copy.operands[0]).dtype == view.dtype
                and source.strides[-1] == 1
            ):
                operands[place] = source
                copies.append(copy)
        return (replace(step, operands=operands), *copies) if copies else None


def _is_activated(product: Step) -> bool:
    return product.operations[0]["activation"] is not None


def _beside(first: Step, second: Step) -> Step:
    operands, results = first.operands + second.operands[1:], first.results + second.results
    return Step("product", operands, results, first.operations + second.operations)


def _in_rows(steps: list[Step], outputs: Collection[fx.Node]) -> list[Step]:
    """torch hands a transposed layout on from sum to sum. Inner tensors need not keep it."""
    views: dict[fx.Node, set[View]] = {}
    for view in (view for step in steps for view in (*step.results, *step.reads())):
        views.setdefault(view.base, set()).add(view)
    turned = {
        view: view.laid_out(view.shape)
        for view in (step.results[0] for step in steps)
        if views[view.base] == {view} and view.base not in outputs and view.strides[-1:] != (1,)
    }

    def moved(operands: list[Any]) -> list[Any]:
        return [turned.get(each, each) if isinstance(each, View) else each for each in operands]

    return [replace(s, operands=moved(s.operands), results=moved(s.results)) for s in steps]


def _with_residuals(steps: list[Step], readers: Counter[fx.Node]) -> list[Step]:
    """A norm that is the first to read a sum adds it up, and stores it only for other readers."""
    kept: dict[Step, None] = {}
    unread: dict[fx.Node, Step] = {}
    for step in steps:
        x, merged = step.operands[0], step
        addition = unread.get(x.base) if step.function in NORMS else None
        if (
            addition
            and addition.results[0] == x
            and all(view.base is not x.base for view in step.operands[1:] if view)
        ):
            del kept[addition]
            operands, sums = addition.operands + step.operands[2:], [x] * (readers[x.base] > 1)
            merged = replace(step, operands=operands, results=step.results + sums)
        for view in step.reads():
            unread.pop(view.base, None)
        y = step.results[0]
        if step.function == "add" and y.size == View.of(y.base).size:
            unread[y.base] = step
        kept[merged] = None
    return list(kept)


def _joined(steps: list[Step]) -> list[Step]:
    """Products of one input become one step, at the place of the first, which rounds it once."""
    written = {view.base for step in steps for view in step.results}
    kept: list[Step] = []
    first: dict[View, int] = {}
    for step in steps:
        x, *weights = step.operands
        rounds = step.function == "product" and step.operations[0].get("quantize_inputs")
        if not rounds or step.is_gated or any(each and each.base in written for each in weights):
            kept.append(step)
        elif x in first and len(kept[first[x]].results) < _MOST_JOINED:
            kept[first[x]] = _beside(kept[first[x]], step)
        else:
            first[x] = len(kept)
            kept.append(step)
    return kept
