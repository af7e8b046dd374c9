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

from . import machine
from .trial import Trial

ROOT = Path(__file__).resolve().parents[2]
# OpenVINO, nncf and ONNX Runtime would report their use to their makers.
_NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1"}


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
            env=os.environ | machine.THREAD_SETTINGS | _NO_TELEMETRY,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
        self.group = self._process.pid
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> "Worker":
        """Call a method of the last `Trial`; or, given a contender and a case, of a new one."""
        os.killpg(self.group, signal.SIGCONT)
        self._connection.send((method, arguments))
        return self

    def answer(self) -> Any:
        if not self._connection.poll(max(self._deadline - time.monotonic(), 0)):
            raise TimeoutError
        try:
            failure, value = self._connection.recv()
        except (EOFError, ConnectionError):
            raise WorkerError("the process died") from None
        os.killpg(self.group, signal.SIGSTOP)
        os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        if failure:
            raise WorkerError(failure)
        return value

    def close(self) -> None:
        os.killpg(self.group, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


def _serve(connection: Connection) -> None:
    trial = None
    while True:
        method, arguments = connection.recv()
        try:
            if method in ("result", "memory"):
                trial = None  # frees the last case's operands first
                trial, arguments = Trial(*arguments), ()
            connection.send((None, getattr(trial, method)(*arguments)))
        except Exception:
            connection.send((traceback.format_exc(limit=-3), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
