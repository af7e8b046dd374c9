"""A run as the kernel takes it: buffers, shared scratch memory, and a table of numbers."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import sympy
import torch
from torch import fx

from ..._backends.torch.access import ACCESS
from ..._backends.torch.weights import pack_waiting
from ..._kernel import native
from .nodes import value_of
from .steps import Length, Step, View, dtype_name, function_of, plain

# The number of positions that are computed, where padding is skipped.
POSITIONS = sympy.Symbol("positions", integer=True, positive=True)


def scalars_of(steps: list[Step]) -> list[Any]:
    """The numbers that a call is given beside the symbols: floats, and nodes' values."""
    numbers = (each for step in steps for each in (*step.operands, *step.numbers))
    return list({_key(n): n for n in numbers if isinstance(n, float | fx.Node)}.values())


def _key(number: Any) -> Any:
    return number.hex() if isinstance(number, float) else number  # 1.0 is not 1, nor 0.0 -0.0


class Program:
    """Its inputs are the arrays, the symbols' values and `scalars_of` the steps.

    `packed` has the sizes of the tensors that leave out padding.
    """

    def __init__(
        self,
        steps: list[Step],
        arrays: list[fx.Node],
        outputs: list[fx.Node],
        symbols: list[Any],
        packed: Mapping[fx.Node, Length] | None = None,
    ) -> None:
        self._scalars = {
            _key(n): sympy.Symbol(f"given{i}") for i, n in enumerate(scalars_of(steps))
        }
        self._table: dict[Length, int] = {}
        self._buffers = {node: i for i, node in enumerate([*arrays, *outputs])}
        buffers = [self._place(View.of(node)) for node in self._buffers]
        scratch = list(map(self._position, self._share_scratch(steps, packed or {})))
        program = native.bind_program(buffers, len(arrays), scratch, list(map(self._step, steps)))
        self._run = ACCESS.adapt(program)

        # Each output's shape and strides follow the table, as one run of numbers each.
        numbers, given = list(self._table), [*symbols, *self._scalars.values()]

        @cache
        def appended(*lengths: Length) -> slice:
            numbers.extend(lengths)
            return slice(len(numbers) - len(lengths), len(numbers))

        self._outputs = [
            (appended(*map(plain, y.shape)), appended(*map(plain, y.stride())), y.dtype)
            for y in map(value_of, outputs)
        ]
        self._symbols, self._evaluate = given, function_of([POSITIONS, *given], tuple(numbers))
        self._arrays, self._given = slice(len(arrays)), slice(len(arrays), len(arrays) + len(given))
        self._empty = ACCESS.maker("float32")["empty"]
        del self._buffers, self._scalars  # or Dynamo's examples would live as long as the program

    def run(self, inputs: Sequence[Any], spans: tuple[int, ...] = ()) -> list[torch.Tensor] | None:
        """None if the arrays do not lie as expected. `spans` has starts and lengths, in turn."""
        arrays, empty = inputs[self._arrays], self._empty
        numbers = self._evaluate(sum(spans[1::2]), *inputs[self._given])
        results = [empty(numbers[a], numbers[b], dtype) for a, b, dtype in self._outputs]
        for result in results if spans else ():
            result.zero_()
        pack_waiting(arrays)
        return results if self._run(numbers, spans, *arrays, *results) else None

    def reader_of(self, lengths: tuple[Length, ...]) -> Callable[[Sequence[Any]], Any]:
        """From a call's inputs to the values of these."""
        evaluate = function_of(self._symbols, lengths)
        return lambda inputs: evaluate(*inputs[self._given])

    def _share_scratch(self, steps: list[Step], packed: Mapping[fx.Node, Length]) -> list[Length]:
        """Gives each inner tensor a buffer, if it can one that a dead tensor of its size had."""
        sizes: list[Length] = []
        first, free = len(self._buffers), defaultdict[Length, list[int]](list)
        last_use = {view.base: step for step in steps for view in (*step.results, *step.reads())}
        for step in steps:
            for node in (view.base for view in step.results if view.base not in self._buffers):
                whole = View.of(node)
                size = plain(packed.get(node, whole.size) * whole.dtype.itemsize)
                if not free[size]:
                    free[size].append(first + len(sizes))
                    sizes.append(size)
                self._buffers[node] = free[size].pop()
            for node in dict.fromkeys(view.base for view in (*step.results, *step.reads())):
                if last_use[node] is step and (buffer := self._buffers[node]) >= first:
                    free[sizes[buffer - first]].append(buffer)
        return sizes

    def _position(self, number: Any) -> int:
        return self._table.setdefault(self._scalars.get(_key(number), number), len(self._table))

    def _place(self, view: Any) -> Any:
        """With its buffer's number, and positions in the table. The offset counts bytes."""
        if not isinstance(view, View):
            return None if view is None else self._position(view)
        return view._replace(
            base=self._buffers[view.base],
            dtype=dtype_name(view.dtype),
            shape=tuple(map(self._position, view.shape)),
            strides=tuple(map(self._position, view.strides)),
            offset=self._position(plain(view.offset * view.dtype.itemsize)),
        )

    def _step(self, step: Step) -> Any:
        return replace(
            step,
            operands=list(map(self._place, step.operands)),
            results=list(map(self._place, step.results)),
            operations=[native.Operation(**options) for options in step.operations],
            numbers=list(map(self._position, step.numbers)),
        )
