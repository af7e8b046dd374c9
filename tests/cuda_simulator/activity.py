"""What was asked of the devices, for tests that count. The default stream is 0."""

import contextlib
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Launch:
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    device: int
    stream: int
    source: str = field(repr=False)  # the CUDA C++ that CuPy was given


@dataclass(frozen=True)
class Product:
    """One call of cuBLAS."""

    dtype: str  # of the operands
    batch: int
    operands: tuple[int, int]  # the addresses that it read; in a batch, the first matrices'
    device: int
    stream: int


@dataclass(frozen=True)
class Copy:
    """A copy by the runtime. CuPy makes strided and converting copies with a kernel instead."""

    direction: str  # "to device", "to host" or "on device"
    nbytes: int
    stream: int


@dataclass
class Activity:
    launches: list[Launch] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    allocations: list[int] = field(default_factory=list)  # the bytes of each, on a device
    waits: list[str] = field(default_factory=list)  # the functions in which the host would block


_recordings = {}


@contextlib.contextmanager
def record():
    """Gives an `Activity` that collects what any thread does inside the block."""
    activity = Activity()
    _recordings[id(activity)] = activity
    try:
        yield activity
    finally:
        del _recordings[id(activity)]


def note(kind, event):
    for activity in list(_recordings.values()):
        getattr(activity, kind).append(event)
