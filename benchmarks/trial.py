"""One contender on one case, inside the contender's process: its result, time and memory."""

import ctypes
import itertools
import time
from pathlib import Path

from . import libraries, machine
from .cases import Case
from .contenders import Call, Contender
from .formulas import Array

Reading = dict[str, float]

_IDLE_SECONDS = 0.5
_SETTLING_SECONDS = 0.01


class Trial:
    def __init__(self, contender: Contender, case: Case) -> None:
        self._case = contender.variant(case)
        self._library = library = libraries.load(contender.backend)
        library.release()
        operands = self._case.operands()
        copies = 1 + library.rotated_bytes // sum(operand.nbytes for operand in operands)
        options = {} if contender.storage is None else {"storage": contender.storage}
        calls = [
            contender.prepare(self._case, library, *map(library.send, operands), **options)
            for _ in range(copies)
        ]
        self._calls = itertools.cycle(map(self._finished, calls))
        self._seconds = 0.0

    def result(self) -> list[Array]:
        """The checked part of each result, as NumPy arrays."""
        return self._checked(self._results())

    def time(self, seconds: float) -> Reading:
        """The mean time of a call over about that long, after a warm-up."""
        # Other processes have had the caches. Only a long call does not feel that.
        spent, count = 0.0, 1
        while self._seconds < 2 * seconds and spent < seconds / 3:
            spent += count * self._run(count)["seconds"]
            count = self._calls_in(seconds / 4)
        return self._run(self._calls_in(seconds))

    def memory(self) -> tuple[Reading, list[Array]]:
        """The first call's peak resident memory beyond its operands and results, and `result`."""
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = _resident_bytes("VmRSS")
        results = self._results()
        extra = _resident_bytes("VmHWM") - before - sum(result.nbytes for result in results)
        return {"MiB": max(extra, 0) / 2**20}, self._checked(results)

    def idle(self) -> tuple[Reading, list[Array]]:
        """The process's use of one CPU just after a burst of calls, and `result`."""
        result = self.result()
        self.time(_IDLE_SECONDS)
        time.sleep(_SETTLING_SECONDS)  # Linux books a running thread's time late
        start = time.process_time()
        time.sleep(_IDLE_SECONDS)
        return {"% CPU": 100 * (time.process_time() - start) / _IDLE_SECONDS}, result

    def _finished(self, call: Call) -> Call:
        finish = self._library.finish
        return call if finish is None else lambda: finish(call())

    def _results(self) -> list[Array]:
        results = next(self._calls)()
        return list(results) if isinstance(results, list | tuple) else [results]

    def _checked(self, results: list[Array]) -> list[Array]:
        parts = (self._library.fetch(self._case.checked_part(result)) for result in results)
        return [part.astype("float64") for part in parts]

    def _calls_in(self, seconds: float) -> int:
        return min(max(round(seconds / self._seconds), 1), self._library.most_calls)

    def _run(self, count: int) -> Reading:
        library, calls = self._library, list(itertools.islice(self._calls, count))
        start, host_start = library.mark(), time.perf_counter()
        for call in calls:
            call()
        host_seconds, end = time.perf_counter() - host_start, library.mark()
        self._seconds = library.seconds_between(start, end) / count
        return {"seconds": self._seconds, "host_seconds": host_seconds / count}


def _resident_bytes(name: str) -> int:
    return int(machine.proc_field("/proc/self/status", name).split()[0]) * 1024
