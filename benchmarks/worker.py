"""A contender's own process, which is stopped whenever another has its turn.

BLAS, OpenMP and ONNX Runtime keep their threads spinning after a call. Stopping the process keeps
those off the CPUs without changing how any library waits while it is timed.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from . import libraries, machine
from .cases import Case
from .ceilings import Ceiling
from .contenders import Contender
from .trial import Reading, Trial

ROOT = Path(__file__).resolve().parent.parent


class WorkerError(Exception):
    pass


class Worker:
    """The parent's handle: `ask` wakes the process, and `answer` stops it again."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._connection, theirs = multiprocessing.Pipe()
        # In a group of its own, Linux hangs up on a stopped process whose parent is killed.
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            cwd=ROOT,
            env=os.environ | machine.THREAD_SETTINGS,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> "Worker":
        os.killpg(self._process.pid, signal.SIGCONT)
        self._connection.send((method, arguments))
        return self

    def answer(self) -> Any:
        if not self._connection.poll(max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError
        try:
            failure, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError("the process died") from None
        os.killpg(self._process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if failure:
            raise WorkerError(failure)
        return value

    def cpu_seconds(self) -> float:
        return machine.cpu_seconds(self._process.pid)

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


class _Service:
    """What the parent may ask."""

    def __init__(self) -> None:
        self._trial: Any = None
        self._facts: dict[str, str] = {}

    def prepare(self, contender: Contender | Ceiling, case: Case, method: str = "result") -> Any:
        """Replace the trial, and call one of its methods."""
        self._trial = None  # frees the last case's operands first
        if isinstance(contender, Ceiling):
            self._trial = contender.prepare(case)
            return None
        self._trial = Trial(contender, case)
        self._facts = libraries.load(contender.backend).facts
        return getattr(self._trial, method)()

    def time(self, seconds: float) -> Reading:
        if isinstance(self._trial, Trial):
            return self._trial.time(seconds)
        return dict.fromkeys(["seconds", "host_seconds"], self._trial(seconds))

    def facts(self) -> dict[str, str]:
        return machine.loaded_software() | self._facts


def _serve(connection: Connection) -> None:
    service = _Service()
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((None, getattr(service, method)(*arguments)))
        except Exception:
            connection.send((traceback.format_exc(limit=-3), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
