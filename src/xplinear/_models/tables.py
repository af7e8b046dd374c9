"""Which tables `embeddings=True` leaves dense."""

import dis
import functools
import inspect

from torch import nn

from .survey import Site

_DESCRIBING = {"shape", "size", "dtype", "device", "ndim"}


def why_dense(model: nn.Module, site: Site) -> str:
    """Why a table that is tied to no frozen layer must stay as it is, or nothing."""
    outer, _, attribute = site.name.rpartition(".")
    if "bias" in attribute:
        return "it holds attention biases, not tokens"
    own_classes = [kind for kind in type(site.module).__mro__ if not _is_torchs_or_ours(kind)]
    parent_classes = type(model.get_submodule(outer)).__mro__ if site.name else ()
    is_read = any("self" in _weights_read(kind) for kind in own_classes) or any(
        attribute in _weights_read(kind) for kind in parent_classes if not _is_torchs_or_ours(kind)
    )
    return "the model reads its weight, which would expand it at every call" * is_read


def _is_torchs_or_ours(kind: type) -> bool:
    return kind.__module__.startswith(("torch.", "xplinear.")) or "_original_class" in vars(kind)


@functools.cache
def _weights_read(kind: type) -> frozenset[str]:
    """Each name in ``name.weight`` in the class's `forward`, unless that only describes it."""
    forward = inspect.unwrap(vars(kind).get("forward", None))
    if not inspect.isfunction(forward):
        return frozenset()
    # One instruction may load two variables, of which the second is then on top.
    words = [
        step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        for step in dis.get_instructions(forward)
        if step.opname != "EXTENDED_ARG"
    ]
    return frozenset(
        str(name)
        for name, word, after in zip(words, words[1:], words[2:], strict=False)
        if word == "weight" and str(after) not in _DESCRIBING
    )
