"""Times calls of microseconds beside each other, on one thread, for the sweeps."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any


def use_one_thread() -> None:
    """Before any array library is imported."""
    for pool in ("OMP", "OPENBLAS", "MKL", "XPLINEAR"):
        os.environ[f"{pool}_NUM_THREADS"] = "1"
    if hasattr(os, "sched_setaffinity"):  # XLA has no such variable
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def least_seconds(calls: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Each call's best round. They take turns, so that a busy moment falls on all alike."""
    for call in calls:
        call()
    repeats = [max(1, int(3e-4 / _seconds(call, 1))) for call in calls]
    turns = [list(map(_seconds, calls, repeats)) for _ in range(rounds)]
    return [min(own) for own in zip(*turns, strict=True)]


def _seconds(call: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats
