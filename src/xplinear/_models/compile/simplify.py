"""Before matching: which tensors are views of which, and which nodes have nothing to compute."""

from typing import Any, NamedTuple

import torch
from torch import fx

from .nodes import CASTS, QUESTIONS, VIEWS, arguments_of, is_plain, name_of, value_of
from .steps import Length, View, function_of, is_computable, plain

_MOST_AXES = 12


class Alias(NamedTuple):
    base: fx.Node
    offset: Length


class Simplified:
    """Lengths come from the graph's symbols, so that asking for one is no use of a tensor."""

    def __init__(self, graph: fx.Graph) -> None:
        self.symbols: dict[Any, fx.Node] = {}
        self.aliases: dict[fx.Node, Alias] = {}
        self.numbers: set[fx.Node] = set()  # the nodes that compute lengths from the symbols
        self._lengths: dict[Length, fx.Node] = {}
        self._graph = graph
        nodes = list(graph.nodes)
        self._first = next(node for node in nodes if node.op != "placeholder")
        for node in nodes:
            value = value_of(node)
            if node.op == "placeholder" and isinstance(value, torch.SymInt):
                if getattr(plain(value), "is_Symbol", False):
                    self.symbols.setdefault(plain(value), node)
            elif name_of(node):
                self._note_alias(node)
        for node in nodes:
            if name_of(node) and (simpler := self._simpler(node)) is not node:
                _replace(node, simpler)
        self.remove_unused()

    def remove_unused(self) -> None:
        for node in reversed(self._graph.nodes):
            name, value = name_of(node), value_of(node)
            is_number = isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.Size)
            is_idle = node in self.aliases or node in self.numbers or name in QUESTIONS
            if not node.users and (is_idle or (name and is_number)):
                self._graph.erase_node(node)

    def is_described(self, node: Any) -> bool:
        """Whether it is a tensor, not empty, whose layout a program can compute."""
        if not is_plain(node):
            return False
        view = View.of(node)
        lengths = *view.shape, *view.strides, plain(value_of(node).storage_offset())
        fits = len(view.shape) <= _MOST_AXES and 0 not in view.shape
        return fits and all(is_computable(each, self.symbols) for each in lengths)

    def resolved(self, view: Any) -> Any:
        """The same elements, as a view of the tensor that owns them."""
        if not isinstance(view, View) or view.base not in self.aliases:
            return view
        base, offset = self.aliases[view.base]
        return view._replace(base=base, offset=plain(view.offset + offset))

    def _note_alias(self, node: fx.Node) -> None:
        name, value = name_of(node), value_of(node)
        source: Any = next(iter(arguments_of(node)), None)
        if name == "getitem" and source in self.aliases and not is_plain(source):
            source = source.args[0]  # a piece of a tensor that was split
        if name not in {*VIEWS, "dropout"} or not self.is_described(source):
            return
        base, offset = self.aliases.get(source, Alias(source, 0))
        if name in ("chunk", "split", "unbind"):
            self.aliases[node] = Alias(base, offset)
        elif not self.is_described(node) or value.dtype != value_of(source).dtype:
            return
        elif name == "dropout":  # whose example is a copy, though it returns its input
            if View.of(node)[1:] == View.of(source)[1:]:
                self.aliases[node] = Alias(base, offset)
        elif value.untyped_storage() is value_of(source).untyped_storage():
            moved = plain(value.storage_offset()) - plain(value_of(source).storage_offset())
            self.aliases[node] = Alias(base, plain(offset + moved))

    def _simpler(self, node: fx.Node) -> Any:
        value, is_alias = value_of(node), node in self.aliases
        if is_alias and name_of(node) in {*CASTS, "dropout"} and "memory_format" not in node.kwargs:
            return arguments_of(node)[0]
        if isinstance(value, torch.SymFloat) and value.node.expr.is_number:
            return float(value.node.expr)
        if not isinstance(value, torch.SymInt | torch.Size) or not node.users:
            return node
        lengths = list(map(plain, value if isinstance(value, torch.Size) else [value]))
        if not all(is_computable(each, self.symbols) for each in lengths):
            return node
        numbers = list(map(self._length, lengths))
        if isinstance(value, torch.SymInt):
            return numbers[0]
        with self._graph.inserting_before(node):
            size = self._graph.call_function(_size, tuple(numbers))
        self.numbers.add(size)
        return size

    def _length(self, length: Length) -> Any:
        if isinstance(length, int) or length in self.symbols:
            return self.symbols.get(length, length)
        if length not in self._lengths:
            compute = function_of(list(self.symbols), length)
            with self._graph.inserting_before(self._first):
                node = self._graph.call_function(_call(compute), tuple(self.symbols.values()))
            self._lengths[length] = node
            self.numbers.add(node)
        return self._lengths[length]


def _size(*lengths: int) -> torch.Size:
    return torch.Size(lengths)


def _call(compute: Any) -> Any:
    """fx names a function by its module, which sympy's lack."""

    def length(*symbols: int) -> Any:
        return compute(*symbols)

    return length


def _replace(node: fx.Node, by: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda each: by if each is node else each
        )
