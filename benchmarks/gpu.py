"""Test and benchmark the GPU backends within 8 minutes, into one JSON file.

Run it in a checkout. It needs pytest, ml_dtypes, the backends and xplinear's dependencies, but no
network, build or install. `python -m benchmarks.report FILE` prints the tables anywhere.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from . import catalog_gpu
from .harness.libraries import GPU_BACKENDS
from .harness.measure import Effort, measure
from .harness.results import Record, new_run, save
from .harness.worker import ROOT

_SECONDS = 450  # the rest of 8 minutes is for stopping and saving
_SHARE_OF_TESTS = 0.35  # at most; the benchmarks get what the tests leave
_SECONDS_TO_STOP = 5
_EFFORT = Effort(turn_seconds=0.01, seconds_a_contender=0.12)
_NO_TEST_FAILED, _UNUSABLE = 0, 4  # pytest's exit codes


def _run_tests(backend: str, seconds: float) -> Record:
    # Interrupted, pytest still reports the failures so far.
    limit = ["timeout", "--signal=INT", f"--kill-after={_SECONDS_TO_STOP}", str(seconds)]
    pytest = [sys.executable, "-m", "pytest", "--backend", backend, "--minimal", "-q", "--tb=short"]
    # A file, since a pipe stays open for as long as any child of a test lives.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        code = subprocess.call([*limit, *pytest], cwd=ROOT, stdout=output, stderr=output)
        output.seek(0)
        lines = output.read().strip().splitlines()
    print(f"{backend} tests, exit code {code}:", *lines[-1:], flush=True)
    return {"exit code": code, "output": lines}


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=_SECONDS_TO_STOP).strip()
    except (OSError, subprocess.SubprocessError) as error:
        return f"unknown: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add, choices = parser.add_argument, [*GPU_BACKENDS, "numpy", "torch"]
    add("--backends", nargs="+", choices=choices, default=GPU_BACKENDS, help="a CPU one is a trial")
    add("--seconds", type=float, default=_SECONDS, help=f"the time budget; default: {_SECONDS}")
    add("--out", type=Path, default=Path("results/gpu.json"), help="default: results/gpu.json")
    add("--small", action="store_true", help="tiny cases, which only try the benchmarks out")
    add("--no-tests", action="store_true", help="only the benchmarks")
    options = parser.parse_args()
    if options.out.is_dir():
        parser.error(f"--out names the JSON file, and {options.out} is a folder.")
    deadline, backends = time.monotonic() + options.seconds, list(dict.fromkeys(options.backends))
    paths = [str(ROOT / "src"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    record = new_run() | {"GPU, driver, memory": _driver()}
    seconds, tested = _SHARE_OF_TESTS * options.seconds, [] if options.no_tests else backends
    if tested:
        print(f"Tests of {' and '.join(tested)}, for at most {seconds:.0f} s", flush=True)
    with ThreadPoolExecutor(len(backends)) as pool:
        outcomes = pool.map(_run_tests, tested, [seconds] * len(tested))
        tests = record["tests"] = dict(zip(tested, outcomes, strict=True))
    save(record, options.out)

    def saving_each(cases: list[Any]) -> Iterator[Any]:
        for case in cases:
            yield case
            save(record, options.out)

    usable = [each for each in backends if tests.get(each, {}).get("exit code") != _UNUSABLE]
    with_torch = any(backend.startswith("torch") for backend in usable)
    for index, backend in enumerate(usable):
        seconds = (deadline - time.monotonic()) / (len(usable) - index)
        print(f"{backend} benchmarks, for at most {seconds:.0f} s", flush=True)
        chosen = catalog_gpu.comparisons(
            backend, small=options.small, every_shape=False, with_torch=with_torch
        )
        measure(record, chosen, _EFFORT, saving_each, seconds)
        save(record, options.out)

    passed = all(outcome["exit code"] == _NO_TEST_FAILED for outcome in tests.values())
    passed = passed and not record["failures"]
    for failure in record["failures"]:
        print(f"FAILED: {failure}")
    print(f"{'Passed' if passed else 'FAILED'}. The details are in {options.out}.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
