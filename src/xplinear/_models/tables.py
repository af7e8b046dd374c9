"""Which tables `embeddings=True` leaves dense."""

import dis
import inspect
from collections.abc import Iterator
from types import FunctionType

from torch import nn

from .survey import Site

_DESCRIBING = {"shape", "size", "dtype", "device", "ndim"}


def why_dense(model: nn.Module, site: Site) -> str:
    """Why a table that is tied to no frozen layer must stay as it is, or nothing."""
    outer, _, attribute = site.name.rpartition(".")
    if "bias" in attribute:
        return "it holds attention biases, not tokens"
    is_read = "self" in _weights_read(type(site.module)) or (
        bool(site.name) and attribute in _weights_read(type(model.get_submodule(outer)))
    )
    return "the model reads its weight, which would expand it at every call" * is_read


def _weights_read(kind: type) -> frozenset[str]:
    """Each name in ``name.weight`` in the class's `forward`, and in the methods that it names."""
    own_classes = [base for base in kind.__mro__ if not _is_torchs_or_ours(base)]
    read: set[str] = set()
    waiting, seen = {"forward"}, set()
    while waiting:
        seen.add(name := waiting.pop())
        for base in own_classes:
            method = vars(base).get(name)
            if inspect.isfunction(method) and inspect.isfunction(method := inspect.unwrap(method)):
                read.update(_weights_read_in(method))
                waiting |= set(method.__code__.co_names) - seen
    return frozenset(read)


def _is_torchs_or_ours(kind: type) -> bool:
    return kind.__module__.startswith(("torch.", "xplinear.")) or "_original_class" in vars(kind)


def _weights_read_in(method: FunctionType) -> Iterator[str]:
    """Those that are only described do not count."""
    # One instruction may load two variables, of which the second is then on top.
    words = [
        step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        for step in dis.get_instructions(method)
        if step.opname != "EXTENDED_ARG"
    ]
    for name, word, after in zip(words, words[1:], words[2:], strict=False):
        if word == "weight" and str(after) not in _DESCRIBING:
            yield str(name)
