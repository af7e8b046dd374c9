"""Run comparisons: check every contender on every case, and time them in alternating rounds."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import threadpoolctl

from . import machine, results
from .cases import Case, Linear, WrongResultError, check
from .comparison import Comparison, Contender, Reading
from .results import Record
from .worker import Worker, WorkerError

# The methods of `Trial` that read a figure once, in place of timing.
_READ_ONCE = {"MiB": "memory"}
# A pool of spinning threads collapses when it loses a CPU, which would flatter xplinear.
_MOST_OTHER_LOAD = 0.15


@dataclass(frozen=True)
class Effort:
    turn_seconds: float = 0.02
    seconds_a_contender: float = 0.4  # on one case, if that allows the fewest rounds
    fewest_rounds: int = 5


def measure(
    run: Record,
    comparisons: list[Comparison],
    effort: Effort,
    progress: Callable[[list[Any]], Iterable[Any]] = iter,
    seconds: float = 86_400,
) -> None:
    """Add to `run` what is measured within `seconds`. A failing contender loses only that case."""
    heats: dict[tuple[Case, str], list[Comparison]] = {}
    for each in comparisons:
        for case in each.cases:
            heats.setdefault((case, _READ_ONCE.get(each.unit, "result")), []).append(each)
    fields = [[one for each in sharing for one in each.contenders] for sharing in heats.values()]
    race = _Race(run, time.monotonic() + seconds)
    # This process is never stopped, so its BLAS must leave no thread spinning.
    with contextlib.closing(race), threadpoolctl.threadpool_limits(1):
        for index, (case, method) in enumerate(progress(list(heats))):
            try:
                if method != "result":
                    race.close()  # a fresh process holds no buffers from earlier calls
                rounds, busy = race.prepare(case, method, list(dict.fromkeys(fields[index]))), False
                if method == "result":
                    rounds, busy = race.alternate(case, rounds, effort)
            except TimeoutError:
                left = f"{len(heats) - index} of {len(heats)} cases left"
                run["failures"].append(f"the time ran out with {left}")
                return
            for each in heats[case, method]:
                run["rows"] += [row | {"busy": busy} for row in results.rows(each, case, rounds)]
            race.close(keep={contender for later in fields[index + 1 :] for contender in later})


class _Race:
    def __init__(self, run: Record, deadline: float) -> None:
        self._run, self._deadline = run, deadline
        self._workers: dict[Contender, Worker] = {}

    def prepare(self, case: Case, method: str, field: list[Contender]) -> dict[Contender, Any]:
        """The first reading of each contender whose result is right."""
        answers, readings = functools.cache(lambda view: view.answers()), {}
        new = [contender for contender in field if contender not in self._workers]
        self._workers |= {contender: Worker(self._deadline) for contender in new}
        for contender in field:
            self._workers[contender].ask(method, contender, case)
        answers(field[0].view(case))  # while they work
        for contender in field:
            with self._recording_failure(case, contender) as worker:
                (parts, reading), view = worker.answer(), contender.view(case)
                errors = check(parts, answers(view), view.precision)
                if method == "result" and isinstance(view, Linear) and "int" in view.precision:
                    reading |= {"error, %": round(100 * max(errors), 2)}
                if contender in new:
                    self._run["software"] |= worker.ask("software").answer()
                readings[contender] = [reading]
        return readings

    def alternate(
        self, case: Case, first: dict[Contender, Any], effort: Effort
    ) -> tuple[Any, bool]:
        """Each contender's readings, added to its first; and whether other programs disturbed."""
        field = list(first)
        readings: dict[Contender, list[Reading]] = {contender: [] for contender in field}
        groups = {worker.group for worker in self._workers.values()}
        start, taken, rounds = time.monotonic(), machine.seconds_of_other_programs(groups), 0
        end = start + effort.seconds_a_contender * case.patience * len(field)
        while field and (rounds < effort.fewest_rounds or time.monotonic() < end):
            for contender in field:
                with self._recording_failure(case, contender) as worker:
                    timing = worker.ask("time", effort.turn_seconds).answer()
                    readings[contender].append(first[contender][0] | timing)
            # Reversed, so that a drift in the machine's speed favours nobody.
            field = [contender for contender in reversed(field) if contender in self._workers]
            rounds += 1
        taken = machine.seconds_of_other_programs(groups) - taken
        busy = taken > _MOST_OTHER_LOAD * machine.THREADS * (time.monotonic() - start)
        return {contender: readings[contender] for contender in field}, busy

    def close(self, keep: Iterable[Contender] = ()) -> None:
        for contender in self._workers.keys() - keep:
            self._workers.pop(contender).close()

    @contextlib.contextmanager
    def _recording_failure(self, case: Case, contender: Contender) -> Iterator[Worker]:
        try:
            yield self._workers[contender]
        except (WorkerError, WrongResultError) as error:
            self._run["failures"].append(f"{contender.name} on {case.label}: {error}")
            self._workers.pop(contender).close()  # a CUDA error spoils its process
