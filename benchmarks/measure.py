"""Run comparisons: check every contender on every case, and time them in alternating rounds."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import threadpoolctl

from . import machine
from .cases import Case, WrongResultError, check
from .ceilings import Ceiling
from .comparison import Comparison
from .contenders import Contender
from .trial import Reading
from .worker import Worker, WorkerError

Entrant = Contender | Ceiling
# A case, and the method of `Trial` that measures it.
Heat = tuple[Case, str]

_A_DAY = 86_400.0


@dataclass(frozen=True)
class Effort:
    turn_seconds: float = 0.02
    seconds_a_contender: float = 0.45  # on one case, if that allows the fewest rounds
    fewest_rounds: int = 5


QUICK = Effort(0.01, 0.06, 3)


@dataclass
class Measurements:
    rounds: dict[tuple[Heat, Entrant], list[Reading]] = field(default_factory=dict)
    errors: dict[tuple[Heat, Entrant], float] = field(default_factory=dict)  # against float64
    other_load: dict[Heat, float] = field(default_factory=dict)  # other programs' share of the CPUs
    software: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)


def measure(
    comparisons: list[Comparison],
    effort: Effort,
    progress: Callable[[list[Heat]], Iterable[Heat]] = iter,
    seconds: float = _A_DAY,
) -> Measurements:
    """Whatever was measured within `seconds`. A contender that fails loses only that case."""
    heats: dict[Heat, dict[Entrant, None]] = {}
    for comparison in comparisons:
        for case in comparison.cases:
            entrants = heats.setdefault((case, comparison.method), {})
            entrants |= dict.fromkeys([comparison.subject, *comparison.peers])
    race = _Race(effort, time.monotonic() + seconds)
    # This process is never stopped, so its BLAS must leave no thread spinning.
    with contextlib.closing(race), threadpoolctl.threadpool_limits(1):
        for index, heat in enumerate(progress(list(heats))):
            try:
                race.run(heat, list(heats[heat]))
            except TimeoutError:
                unfinished = f"{len(heats) - index} of {len(heats)} cases"
                race.measurements.failures.append(f"the time ran out with {unfinished} left")
                break
    return race.measurements


class _Race:
    def __init__(self, effort: Effort, deadline: float) -> None:
        self.measurements = Measurements()
        self._effort, self._deadline = effort, deadline
        self._workers: dict[Entrant, Worker] = {}
        self._described: set[Entrant] = set()

    def run(self, heat: Heat, entrants: list[Entrant]) -> None:
        _answers.cache_clear()
        if heat[1] == "time":
            entrants = self._prepare(heat, entrants)
            start, taken = time.monotonic(), self._seconds_of_other_programs()
            self._alternate(heat, entrants)
            taken = max(self._seconds_of_other_programs() - taken, 0)
            available = machine.THREADS * (time.monotonic() - start)
            self.measurements.other_load[heat] = taken / available
        else:
            for entrant in entrants:
                self._read_once(heat, entrant)

    def close(self) -> None:
        for entrant in list(self._workers):
            self._retire(entrant)

    def _prepare(self, heat: Heat, entrants: list[Entrant]) -> list[Entrant]:
        """The entrants whose result is right."""
        for entrant in entrants:
            self._worker(entrant).ask("prepare", entrant, heat[0])
        _answers(heat[0])  # while they work
        for entrant in entrants:
            with self._recording_failure(heat, entrant):
                self._check(heat, entrant, self._workers[entrant].answer())
        return [entrant for entrant in entrants if entrant in self._workers]

    def _alternate(self, heat: Heat, entrants: list[Entrant]) -> None:
        effort, rounds = self._effort, 0
        readings: dict[Entrant, list[Reading]] = {entrant: [] for entrant in entrants}
        end = time.monotonic() + effort.seconds_a_contender * len(entrants)
        while entrants and (rounds < effort.fewest_rounds or time.monotonic() < end):
            for entrant in entrants:
                with self._recording_failure(heat, entrant):
                    worker = self._workers[entrant].ask("time", effort.turn_seconds)
                    readings[entrant].append(worker.answer())
            # Reversed, so that a drift in the machine's speed favours nobody.
            entrants = [entrant for entrant in reversed(entrants) if entrant in self._workers]
            rounds += 1
        self.measurements.rounds |= {(heat, entrant): readings[entrant] for entrant in entrants}

    def _read_once(self, heat: Heat, entrant: Entrant) -> None:
        self._retire(entrant)  # a fresh process holds no buffers from earlier calls
        with self._recording_failure(heat, entrant):
            reading, results = self._worker(entrant).ask("prepare", entrant, *heat).answer()
            self._check(heat, entrant, results)
            self.measurements.rounds[heat, entrant] = [reading]

    def _check(self, heat: Heat, entrant: Entrant, results: list[Any]) -> None:
        if isinstance(entrant, Contender):
            case = entrant.variant(heat[0])
            answers = _answers(case) * entrant.repeats
            precision = entrant.storage or case.dtype
            self.measurements.errors[heat, entrant] = check(results, answers, precision)
        if entrant not in self._described:
            self._described.add(entrant)
            self.measurements.software |= self._workers[entrant].ask("facts").answer()

    def _seconds_of_other_programs(self) -> float:
        ours = time.process_time() + sum(map(Worker.cpu_seconds, self._workers.values()))
        return machine.busy_seconds() - ours

    def _worker(self, entrant: Entrant) -> Worker:
        if entrant not in self._workers:
            self._workers[entrant] = Worker(self._deadline)
        return self._workers[entrant]

    def _retire(self, entrant: Entrant) -> None:
        if entrant in self._workers:
            self._workers.pop(entrant).close()

    @contextlib.contextmanager
    def _recording_failure(self, heat: Heat, entrant: Entrant) -> Iterator[None]:
        try:
            yield
        except (WorkerError, WrongResultError) as error:
            self.measurements.failures.append(f"{entrant.name} on {heat[0].label}: {error}")
            self._retire(entrant)  # a CUDA error spoils its process


@functools.cache
def _answers(case: Case) -> list[Any]:
    return case.answers()
