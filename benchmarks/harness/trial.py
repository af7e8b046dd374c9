"""One contender on one case, inside the contender's process: its result, time and memory."""

import itertools
import statistics
import time

from . import libraries, machine
from .cases import Case
from .ceilings import Work
from .comparison import Contender, Reading, Reporting
from .formulas import Array

# The checked part of each result, as NumPy arrays, and what was read while it was computed.
Outcome = tuple[list[Array], Reading]


class Trial:
    def __init__(self, contender: Contender, case: Case) -> None:
        self._case = case = contender.view(case)
        self._library = library = libraries.load(contender.backend)
        library.release()
        operands, finish = case.operands(), library.finish
        copies = 1 + library.rotated_bytes // (1 + sum(operand.nbytes for operand in operands))
        calls = [
            contender.prepare(case, library, *map(library.send, operands)) for _ in range(copies)
        ]
        self._reported = calls[0].readings if isinstance(calls[0], Reporting) else []
        self._calls = itertools.cycle([lambda c=c: finish(c()) for c in calls] if finish else calls)
        self._seconds = 0.0

    def result(self) -> Outcome:
        # Other processes still run at this point, and would mislead a ceiling's probe.
        return ([] if isinstance(self._case, Work) else self._checked(self._results())), {}

    def memory(self) -> Outcome:
        """The first call's peak resident memory beyond its operands and results."""
        before, results = machine.reset_peak_memory(), self._results()
        extra = machine.peak_memory() - before - sum(result.nbytes for result in results) / 2**20
        return self._checked(results), {"MiB": max(extra, 0)}

    def time(self, seconds: float) -> Reading:
        """The mean time of a call over about that long, after a warm-up."""
        # Other processes have had the caches. Only a long call does not feel that.
        spent, count = 0.0, 1
        while self._seconds < 2 * seconds and spent < seconds / 3:
            reading = self._run(count)
            if self._seconds > 10 * seconds:
                return reading
            spent, count = spent + count * self._seconds, self._calls_in(seconds / 4)
        return self._run(self._calls_in(seconds))

    def software(self) -> dict[str, str]:
        return machine.loaded_software() | self._library.facts

    def _results(self) -> list[Array]:
        results = next(self._calls)()
        return list(results) if isinstance(results, list | tuple) else [results]

    def _checked(self, results: list[Array]) -> list[Array]:
        parts = map(self._case.checked_part, results)
        return [self._library.fetch(part).astype("float64") for part in parts]

    def _calls_in(self, seconds: float) -> int:
        return min(max(round(seconds / self._seconds), 1), self._library.most_calls)

    def _run(self, count: int) -> Reading:
        library, calls = self._library, list(itertools.islice(self._calls, count))
        (reported := self._reported).clear()
        start, host_start = library.mark(), time.perf_counter()
        for call in calls:
            call()
        host_seconds, end = time.perf_counter() - host_start, library.mark()
        self._seconds = library.seconds_between(start, end) / count
        reading = {"seconds": self._seconds}
        if library.mark is not time.perf_counter:
            reading["host µs"] = 1e6 * host_seconds / count
        for name in reported[0] if reported else ():
            reading[name] = statistics.fmean(each[name] for each in reported)
        return reading
