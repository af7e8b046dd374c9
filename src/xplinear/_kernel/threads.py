"""How many threads the kernel uses: the environment, threadpoolctl, and other schedulers."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import threadpoolctl

_native: Any = None


class KernelController(threadpoolctl.LibController):  # type: ignore[misc]
    """Makes `threadpoolctl.threadpool_limits` reach the kernel."""

    user_api = "blas"  # a limit meant for matrix products is meant for these too
    internal_api = "xplinear"
    filename_prefixes = ("_xplinear_kernel",)

    def get_num_threads(self) -> int:
        return int(_native.get_threads())

    def set_num_threads(self, num_threads: int) -> None:
        _native.set_threads(num_threads)

    def get_version(self) -> None:
        return None


def configure(native: Any) -> None:
    global _native  # noqa: PLW0603 (threadpoolctl makes the controller, so it takes no arguments)
    _native = native
    native.set_threads(_default_threads())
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


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_threads() -> int:
    own = os.environ.get("XPLINEAR_NUM_THREADS", "").strip()
    if own:
        if not own.isdecimal() or int(own) < 1:
            raise ValueError(
                f"XPLINEAR_NUM_THREADS is {own!r}, but must be a whole number from 1 up. Unset it "
                "to use every CPU."
            )
        return int(own)
    # OpenMP's variable may list one count for each level of nesting, and is not ours to refuse.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() and int(outermost) > 0 else usable_cpus()
