"""The CPU's limits, as contenders: the time that a case would take at the FMA or integer peak,
or if it only had to read its bytes.

Each thread is pinned to a CPU and keeps its own clock, and their rates are added, so neither
starting threads nor waiting for the slowest counts against the limit.
"""

import ctypes
import functools
import itertools
import os
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import machine
from .cases import Case
from .comparison import Call, Contender, Reading, Reporting
from .libraries import Library

_STREAMS = (1, 2, 4, 8, 16)
_PREFETCH_BYTES = (0, 1024, 4096)
_TRIAL_SECONDS, _PROBE_SECONDS = 0.003, 0.015
_CACHE_LINE = 64


@dataclass(frozen=True)
class Work(Case):
    """A case's size alone: it has no operands to make, and no result to check."""

    of: Case


@functools.cache
def _probes() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "ceilings.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", binary], check=True)
        probes = ctypes.CDLL(str(binary))
    for probe in probes.flops_a_second, probes.integer_operations_a_second:
        probe.argtypes, probe.restype = [ctypes.c_double], ctypes.c_double
    probes.bytes_a_second.argtypes = [ctypes.c_double, ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    probes.bytes_a_second.restype = ctypes.c_double
    return probes


def _total_rate(rate_of_thread: Callable[[int], float]) -> float:
    together = threading.Barrier(machine.THREADS)

    def pinned(thread: int) -> float:
        os.sched_setaffinity(0, [machine.CPUS[thread]])
        together.wait()
        return rate_of_thread(thread)

    with ThreadPoolExecutor(machine.THREADS) as pool:
        return sum(pool.map(pinned, range(machine.THREADS)))


def _at_the_rate_of(probe: Callable[[float], float], work: Work) -> Call:
    return Reporting(
        lambda: ([], {"seconds": work.of.flops / _total_rate(lambda _: probe(_PROBE_SECONDS))})
    )


def _multiply(work: Work, library: Library) -> Call:
    return _at_the_rate_of(_probes().flops_a_second, work)


def _multiply_bytes(work: Work, library: Library) -> Call:
    return _at_the_rate_of(_probes().integer_operations_a_second, work)


def _read(work: Work, library: Library) -> Call:
    """As many bytes as the case has, so from the same level of cache, in the fastest pattern."""
    probe, nbytes = _probes().bytes_a_second, work.of.nbytes
    memory = np.ones(nbytes + _CACHE_LINE, np.uint8)
    share = nbytes // machine.THREADS // _CACHE_LINE * _CACHE_LINE
    patterns = list(itertools.product(_STREAMS, _PREFETCH_BYTES))

    def rate(pattern: tuple[int, int], seconds: float = _TRIAL_SECONDS) -> float:
        start = memory.ctypes.data + -memory.ctypes.data % _CACHE_LINE
        return _total_rate(lambda thread: probe(seconds, start + thread * share, share, *pattern))

    def run() -> tuple[list[None], Reading]:
        # Patterns are tried here, where the other processes are stopped; the slower half drops out.
        if len(patterns) > 1:
            patterns[:] = sorted(patterns, key=rate, reverse=True)[: len(patterns) // 2]
        rate(patterns[0])  # fills the caches
        return [], {"seconds": nbytes / rate(patterns[0], _PROBE_SECONDS)}

    return Reporting(run)


FMA_PEAK = Contender("the FMA peak", _multiply, variant=Work)
INTEGER_PEAK = Contender("the integer peak", _multiply_bytes, variant=Work)
READ_BANDWIDTH = Contender("the read bandwidth", _read, variant=Work)
