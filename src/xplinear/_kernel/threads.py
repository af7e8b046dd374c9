"""How many threads the kernel uses: the environment, threadpoolctl, and other schedulers."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import threadpoolctl

from .quota import cpu_quota

_OTHERS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a Linux process

_native: Any = None
_threads = 1


class _Default(int):
    """A number of threads that is no limit. threadpoolctl hands it back when its own limit ends."""


class KernelController(threadpoolctl.LibController):  # type: ignore[misc]
    """Makes `threadpoolctl.threadpool_limits` reach the kernel."""

    user_api = "blas"  # a limit meant for matrix products is meant for these too
    internal_api = "xplinear"
    filename_prefixes = ("_xplinear_kernel",)

    def get_num_threads(self) -> int:
        threads = int(_native.get_threads())
        return _threads if _threads == threads else threads

    def set_num_threads(self, num_threads: int) -> None:
        _use(num_threads)

    def get_version(self) -> None:
        return None


def configure(native: Any) -> None:
    global _native  # noqa: PLW0603 (threadpoolctl makes the controller, so it takes no arguments)
    _native = native
    _use(_initial_threads())
    native.set_main_thread(threading.main_thread().ident)
    threadpoolctl.register(KernelController)


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """Limit the kernel calls of this Python thread alone."""
    previous = 0 if _native is None else _native.limit_this_thread(threads)
    try:
        yield
    finally:
        if _native is not None:
            _native.limit_this_thread(previous)


def borrow_team(library_path: str) -> bool:
    """Run the calls that name their threads on this library's OpenMP team, where that is safe."""
    if _native is None or sys.platform != "linux" or _was_forked():
        return False
    return bool(_native.borrow_team(os.fsencode(library_path)))


def usable_cpus() -> int:
    """The CPUs that the process may run on, or its quota of them if that is less."""
    # The kernel sees past an OpenMP runtime's binding of this thread.
    cpus: int = 0 if _native is None else _native.count_cpus()
    if not cpus:
        cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cpus, cpu_quota() or cpus)


def _was_forked() -> bool:
    """In a forked child, an OpenMP runtime may wait forever for its parent's threads."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return True
    return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)


def _use(threads: int) -> None:
    global _threads  # noqa: PLW0603
    # A default gives way to a call that names its threads, as torch's do. A limit does not.
    cpus = usable_cpus()
    most = max(threads, cpus) if isinstance(threads, _Default) else threads
    _native.set_threads(threads, most, cpus)
    _threads = threads


def _initial_threads() -> int:
    own = os.environ.get("XPLINEAR_NUM_THREADS", "").strip()
    if own:
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(
                f"XPLINEAR_NUM_THREADS is {own!r}, but must be a whole number from 1 up. Unset it "
                "to use every CPU."
            )
        return int(own)
    # These are not ours to refuse, and OpenMP's may list one count for each level of nesting.
    values = (os.environ.get(name, "").partition(",")[0].strip() for name in _OTHERS_VARIABLES)
    counts = [int(value) for value in values if value.isdecimal() and int(value) > 0]
    return _Default(min(counts) if counts else usable_cpus())
