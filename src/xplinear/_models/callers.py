"""Who is asking for a frozen weight's dense values. Libraries give no other sign of it."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType


def is_within(*packages: str) -> bool:
    """Whether a function of one of these packages or modules is running."""
    inside = tuple(f"{package}." for package in packages)
    names = (frame.f_globals.get("__name__") for frame in _outwards(sys._getframe(1)))
    return any(f"{name}.".startswith(inside) for name in names)


def is_running(function: str) -> bool:
    return any(frame.f_code.co_name == function for frame in _outwards(sys._getframe(1)))


def has_exported(is_wanted: Callable[[object], bool]) -> bool:
    """Whether `torch.export.save` has written such a tensor before this one. False if unknown."""
    for frame in _outwards(sys._getframe(1)):
        if frame.f_code.co_name == "_save_pickled_tensors":
            local = frame.f_locals
            names = [name for name, each in local.get("pickled_items", ()) if is_wanted(each)]
            return local.get("item_fqn") in names[1:]
    return False


def level_of_forward() -> int:
    """The caller's `stacklevel` for the nearest `forward` of a module, or 0 if none is running."""
    names = (frame.f_code.co_name for frame in _outwards(sys._getframe(1)))
    return next((at for at, name in enumerate(names, 1) if name in ("forward", "_call_impl")), 0)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
