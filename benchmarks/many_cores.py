"""Models the kernel on more cores than this machine has.

The kernel plans each call for so many threads, and one core then runs and times each
task. The modelled time is the call's serial part, plus each job's longest share and a hand-over.
Efficiency is the time of one thread, over the modelled time and the threads. The model leaves out
that cores share the memory's bandwidth, and that data must travel between their caches.
"""

import argparse
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from xplinear import Linear, attention
from xplinear._kernel import native

# What starting and ending a job costs on two cores of an AMD EPYC.
_HAND_OVER_SECONDS = 1.5e-6
_STORAGES = {
    "float32": (None, False),
    "bfloat16": ("bfloat16", False),
    "int8_rotated": ("int8_rotated", True),
    "int8": ("int8", True),
    "int4": ("int4", True),
}


class Block(NamedTuple):
    """One of a transformer's blocks. A product is (how many, inputs, outputs[, activation])."""

    tokens: int
    keys: int
    heads: int
    key_heads: int
    depth: int
    products: tuple[tuple[Any, ...], ...]
    storages: tuple[str, ...]


_BLOCKS = {
    "bert": Block(
        *(128, 128, 12, 12, 64),
        ((4, 768, 768), (1, 768, 3072, "gelu"), (1, 3072, 768)),
        ("float32", "int8_rotated"),
    ),
    "8b": Block(
        *(1, 4096, 32, 8, 128),
        ((2, 4096, 4096), (2, 4096, 1024), (2, 4096, 14336), (1, 14336, 4096)),
        ("bfloat16", "int4"),
    ),
}


class Task(NamedTuple):
    job: int
    stretch: int  # the thread that it is dealt to
    seconds: float
    stolen_seconds: float  # for a thread that has staged nothing for it


class Model(NamedTuple):
    serial: float
    jobs: list[list[Task]]

    @property
    def seconds(self) -> float:
        return self.serial + sum(max(_shares(job)) + _HAND_OVER_SECONDS for job in self.jobs)

    @property
    def work(self) -> float:
        return self.serial + sum(task.seconds for job in self.jobs for task in job)

    def __str__(self) -> str:
        jobs = (
            f"{len(job)} tasks on {len(s)} threads, {min(s) * 1e6:.1f} to {max(s) * 1e6:.1f} each"
            for job, s in zip(self.jobs, map(_shares, self.jobs), strict=True)
        )
        return "; ".join([f"serial {self.serial * 1e6:.1f}", *jobs]) + " (µs)"


def _shares(job: list[Task]) -> list[float]:
    """Each thread's seconds, if it takes its own tasks and then those that the next have left."""
    left = [deque(tasks) for _, tasks in itertools.groupby(job, lambda task: task.stretch)]
    clocks = [0.0] * len(left)
    for _ in job:
        thread = clocks.index(min(clocks))
        task = next(filter(None, left[thread:] + left[:thread])).popleft()
        clocks[thread] += task.seconds if task.stretch == thread else task.stolen_seconds
    return clocks


def modelled(calls: list[Callable[[], Any]], threads: list[int], rounds: int) -> list[list[Model]]:
    """For each call and each count. Calls take turns, so they find the caches as in a model."""
    runs, kernel = defaultdict(list), ThreadpoolController().select(internal_api="xplinear")
    for _, count, afresh in itertools.product(range(rounds), threads, (False, True)):
        with kernel.limit(limits=count):
            for call in calls:
                runs[call, count, afresh].append(native.rehearse(call, afresh))
    return [[_best(runs[call, t, False], runs[call, t, True]) for t in threads] for call in calls]


def _best(usual: list[Any], afresh: list[Any]) -> Model:
    """Each part's best round, so that a busy moment spoils little."""
    serial = min(whole - sum(seconds for *_, seconds in tasks) for whole, tasks in usual)
    own, stolen = (map(min, zip(*(t for _, t in runs), strict=True)) for runs in (usual, afresh))
    tasks = (Task(*task, seconds) for task, (*_, seconds) in zip(own, stolen, strict=True))
    return Model(serial, [list(job) for _, job in itertools.groupby(tasks, lambda task: task.job)])


def _normal(*shape: int) -> Any:
    """Repeats of a few numbers, since drawing a large layer takes longer than timing it."""
    drawn = np.random.default_rng(0).standard_normal(10007, np.float32)
    return np.resize(drawn, math.prod(shape)).reshape(shape)


def _steps(block: Block, storage: str) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """A label, how often the block makes the call, and the call."""
    K, V = (_normal(1, block.key_heads, block.keys, block.depth) for _ in range(2))
    Q = _normal(1, block.heads, block.tokens, block.depth)
    yield "attention", 1, partial(attention, Q, K, V, grouped=True)
    name, quantize_inputs = _STORAGES[storage]
    for count, n, m, *activation in block.products:
        layer = Linear(_normal(m, n), _normal(m), activation=next(iter(activation), None))
        frozen = layer.freeze(name, quantize_inputs=quantize_inputs)
        yield f"{n} -> {m}", count, partial(frozen, _normal(block.tokens, n) / math.sqrt(n))


def _print_row(label: str, threads: list[int], seconds: Any) -> None:
    efficiencies = (seconds[0] / (t * s) for t, s in zip(threads, seconds[1:], strict=True))
    print(f"{label:32}{seconds[0] * 1e6:12.0f}", *(f"{e:6.0%}" for e in efficiencies), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=_BLOCKS, default=list(_BLOCKS))
    parser.add_argument("--storages", nargs="+", choices=_STORAGES)
    parser.add_argument("--threads", nargs="+", type=int, default=[8, 16, 64])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--jobs", action="store_true", help="also list each job's tasks")
    options = parser.parse_args()
    print(f"{'Modelled efficiency':32}1 thread, µs", *(f"{t:6}" for t in options.threads))
    for name in options.models:
        for storage in options.storages or _BLOCKS[name].storages:
            labels, counts, calls = zip(*_steps(_BLOCKS[name], storage), strict=True)
            models = modelled(list(calls), [1, *options.threads], options.rounds)
            seconds = np.array([[model.seconds for model in row] for row in models])
            # A whole call meets more of the machine's noise than its tasks' best rounds do.
            seconds[:, 0] = [min(model.work for model in row) for row in models]
            _print_row(f"{name}, {storage}", options.threads, counts @ seconds)
            for label, row, own in zip(labels, models, seconds, strict=True):
                _print_row(f"  {label}", options.threads, own)
                for model in row[1:] if options.jobs else ():
                    print(f"      {model}")


if __name__ == "__main__":
    main()
