"""Test and benchmark the GPU backends within 8 minutes, into one JSON file.

Run it in a checkout. It needs pytest, ml_dtypes, the backends and xplinear's dependencies, but no
network, build or install. `python -m benchmarks.report FILE` makes tables and plots anywhere.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import catalog_gpu, machine
from .libraries import GPU_BACKENDS
from .measure import Effort, Heat, measure
from .summary import Record, save, summarize
from .worker import ROOT

_SECONDS = 450  # the rest of 8 minutes is for stopping and saving
_SHARE_OF_TESTS = 0.45  # at most; the benchmarks get what the tests leave
_SECONDS_TO_STOP = 5
_EFFORT = Effort(turn_seconds=0.01, seconds_a_contender=0.12)
_NO_TEST_FAILED, _UNUSABLE = 0, 4  # pytest's exit codes


def run_tests(backend: str, seconds: float) -> Record:
    arguments = ["-m", "pytest", "--backend", backend, "--minimal", "-q", "--tb=short"]
    start, finished = time.monotonic(), True
    # A file, since a pipe stays open for as long as any child of a test lives.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, stdout=output, stderr=subprocess.STDOUT
        )
        # Interrupted, pytest still reports the failures so far.
        for patience, stop in [(seconds, signal.SIGINT), (_SECONDS_TO_STOP, signal.SIGKILL)]:
            try:
                process.wait(patience)
            except subprocess.TimeoutExpired:
                finished = False
                process.send_signal(stop)
        output.seek(0)
        lines = output.read().strip().splitlines()
    print(f"{backend} tests: {lines[-1] if finished and lines else 'did not finish'}", flush=True)
    return {
        "exit code": process.wait(),
        "finished": finished,
        "seconds": round(time.monotonic() - start),
        "output": lines,
    }


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=_SECONDS_TO_STOP).strip()
    except (OSError, subprocess.SubprocessError) as error:
        return f"unknown: {error}"


def _progress(heats: list[Heat]) -> Iterator[Heat]:
    for number, heat in enumerate(heats, 1):
        print(f"  {number}/{len(heats)} {heat[0].label}", flush=True)
        yield heat


def _benchmark(backend: str, seconds: float) -> Record:
    print(f"{backend} benchmarks, for at most {seconds:.0f} s", flush=True)
    comparisons = catalog_gpu.comparisons(backend)
    run = summarize(backend, comparisons, measure(comparisons, _EFFORT, _progress, seconds))
    for failure in run["failures"]:
        print(f"FAILED: {failure}")
    return run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, choices = parser.add_argument, [*GPU_BACKENDS, "numpy", "torch"]
    add("--backends", nargs="+", choices=choices, default=GPU_BACKENDS, help="a CPU one is a trial")
    add("--seconds", type=float, default=_SECONDS, help=f"the time budget; default: {_SECONDS}")
    add("--out", type=Path, default=Path("results/gpu.json"), help="default: results/gpu.json")
    options = parser.parse_args()
    if options.out.is_dir():
        parser.error(f"--out names the JSON file, and {options.out} is a folder.")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    deadline, backends = time.monotonic() + options.seconds, list(dict.fromkeys(options.backends))
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    record: Record = {"GPU, driver, memory": _driver(), "hardware": machine.hardware(), "runs": []}
    seconds = _SHARE_OF_TESTS * options.seconds
    print(f"Tests of {' and '.join(backends)}, for at most {seconds:.0f} s", flush=True)
    with ThreadPoolExecutor(len(backends)) as pool:
        outcomes = pool.map(run_tests, backends, [seconds] * len(backends))
        tests = record["tests"] = dict(zip(backends, outcomes, strict=True))
    save(record, options.out)

    usable = [backend for backend in backends if tests[backend]["exit code"] != _UNUSABLE]
    for index, backend in enumerate(usable):
        seconds = (deadline - time.monotonic()) / (len(usable) - index)
        record["runs"].append(_benchmark(backend, seconds))
        save(record, options.out)

    passed = all(outcome["exit code"] == _NO_TEST_FAILED for outcome in tests.values())
    passed = passed and not any(run["failures"] for run in record["runs"])
    print(f"{'Passed' if passed else 'FAILED'}. The details are in {options.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
