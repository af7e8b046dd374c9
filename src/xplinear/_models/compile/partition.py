"""Cutting the graph into runs, and putting one call in the place of each."""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._backends.torch import states
from . import padding
from .fusion import fused
from .lowering import readings
from .nodes import is_plain, name_of, value_of
from .program import Program, scalars_of
from .simplify import Simplified
from .steps import NORMS, Step, View

# Calling a program costs more than a few elementwise operations gain.
_WORTH_A_CALL = {"product", "rows", "attention", *NORMS}
# Dynamo's guards have settled whether a gradient is needed.
_SERVED = "profiler", "gradient"


class _Lowered(NamedTuple):
    steps: list[Step]
    nodes: list[fx.Node]


def replace_runs(graph: fx.Graph, skip_padding: bool) -> None:
    simplified = Simplified(graph)
    lowered = _lowered(graph, simplified)
    inner = {node for each in lowered.values() for node in each.nodes}
    steps: list[Step] = []
    run: dict[fx.Node, None] = {}
    for node in list(graph.nodes):
        depends = any(each in run for each in node.all_input_nodes)
        if node in lowered:
            steps += lowered[node].steps
            run.update(dict.fromkeys(lowered[node].nodes))
        elif node in inner:
            continue
        elif depends and node in simplified.aliases:
            run[node] = None
        elif depends or not _is_harmless(node, simplified):
            if any(step.function in _WORTH_A_CALL for step in steps):
                _Run(simplified, run, steps).replace_before(node, skip_padding)
            steps, run = [], {}
            skip_padding = skip_padding and not _may_mix_positions(node)
    simplified.remove_unused()


def _is_harmless(node: fx.Node, graph: Simplified) -> bool:
    return bool(name_of(node)) or node.op in ("placeholder", "get_attr") or node in graph.numbers


def _may_mix_positions(node: fx.Node) -> bool:
    is_known = name_of(node) or node.op == "placeholder" or node.target is operator.iadd
    return not is_known and is_plain(node) and value_of(node).is_floating_point()


def _lowered(graph: fx.Graph, simplified: Simplified) -> dict[fx.Node, _Lowered]:
    """By the last node of each pattern, to which the others are moved."""
    nodes = list(graph.nodes)
    writes = itertools.accumulate(not _is_harmless(node, simplified) for node in nodes)
    writes_before = dict(zip(nodes, writes, strict=True))
    lowered: dict[fx.Node, _Lowered] = {}
    taken: set[fx.Node] = set()
    for last in reversed(nodes):
        for steps, calls in () if last in taken else readings(simplified, last):
            inner = sorted(calls - {last})
            if all(
                n.users.keys() <= calls and writes_before[n] == writes_before[last] for n in inner
            ):
                for node in inner:
                    last.prepend(node)
                for step in steps:
                    step.operands = list(map(simplified.resolved, step.operands))
                lowered[last] = _Lowered(steps, [*inner, last])
                taken |= calls
                break
    return lowered


class _Run:
    def __init__(self, graph: Simplified, nodes: dict[fx.Node, None], steps: list[Step]) -> None:
        self._graph, self._nodes, self._steps = graph, nodes, steps
        # The nodes that are used after the run. Torch takes the views among them again.
        self._kept: dict[fx.Node, None] = {}
        for node in reversed(nodes):
            is_view = self._graph.aliases.__contains__
            if any(
                user not in nodes or (user in self._kept and is_view(user)) for user in node.users
            ):
                self._kept[node] = None
        self._outputs = [node for node in self._kept if node not in graph.aliases]

    def replace_before(self, end: fx.Node, skip_padding: bool) -> None:
        steps, symbols = fused(self._steps, self._outputs), self._graph.symbols
        read = dict.fromkeys(view.base for step in steps for view in step.reads())
        arrays = [node for node in read if node not in self._nodes]
        program = Program(steps, arrays, self._outputs, list(symbols))
        inputs: list[Any] = [*arrays, *symbols.values(), *scalars_of(steps)]
        compute: Callable[..., Any] = program.run
        if skip_padding and (skipping := padding.skipping(steps, self._nodes, self._uses())):
            packed = Program(skipping.steps, arrays, self._outputs, [*symbols], skipping.packing)
            compute = skipping.bound(program, packed, len(inputs))
            inputs += skipping.masks
        original = self._original(inputs)
        with end.graph.inserting_before(end):
            call = end.graph.call_function(_guarded(compute, len(arrays), original), tuple(inputs))
        for node in self._nodes:
            if node in self._outputs:
                node.op, node.target = "call_function", operator.getitem
                node.args, node.kwargs = (call, self._outputs.index(node)), {}
            if node in self._kept:
                end.prepend(node)
        for node in reversed(self._nodes):
            if node not in self._kept:
                end.graph.erase_node(node)

    def _uses(self) -> list[tuple[View, bool]]:
        """The views that are used after the run, and whether they are only returned."""
        uses = []
        for node in filter(is_plain, self._kept):
            if users := [user for user in node.users if user not in self._nodes]:
                is_returned = all(user.op == "output" for user in users)
                uses.append((self._graph.resolved(View.of(node)), is_returned))
        return uses

    def _original(self, inputs: list[Any]) -> fx.Graph:
        """The run as torch would compute it. What else that needs is added to `inputs`."""
        given, waiting = {each for each in inputs if isinstance(each, fx.Node)}, list(self._outputs)
        needed: set[fx.Node] = set()
        while waiting:
            node = waiting.pop()
            if node in needed or node in given:
                continue
            if node in self._nodes or node in self._graph.aliases or node in self._graph.numbers:
                needed.add(node)
                waiting += node.all_input_nodes
            else:
                given.add(node)
                inputs.append(node)
        graph = fx.Graph()
        copies = {each: graph.placeholder(f"input_{i}") for i, each in enumerate(inputs)}
        for node in sorted(needed):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {}
        graph.output([copies[node] for node in self._outputs])
        return graph


def _guarded(compute: Callable[..., Any], arrays: int, original: fx.Graph) -> Callable[..., Any]:
    """Torch computes where a mode must see the calls, or a tensor lies otherwise than expected."""
    in_torch = cache(lambda: fx.GraphModule(torch.nn.Module(), original).forward)

    def run(*inputs: Any) -> Sequence[torch.Tensor]:
        results = compute(inputs) if states.guard(_SERVED, *inputs[:arrays]) is None else None
        return in_torch()(*inputs) if results is None else results  # type: ignore[no-any-return]

    return run
