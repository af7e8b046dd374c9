"""Times the same calls on several builds of xplinear in turn, such as a wheel and a local build.

python -m benchmarks.builds .venv/bin/python "wine python.exe" [--only 'quickstart*']
"""

import argparse
import fnmatch
import functools
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_TURN_SECONDS = 0.03
Call = Callable[[], Any]


def _random(*shape: int, dtype: Any = np.float32) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def _linear(rows: int, n: int, m: int, dtype: Any = np.float32, **options: Any) -> Call:
    from xplinear import linear

    W = _random(*((n, m) if options.get("layout") else (m, n)), dtype=dtype)
    X, b = _random(rows, n, dtype=dtype), _random(m, dtype=dtype)
    return lambda: linear(X, W, b, **options)


def _frozen(rows: int, storage: Any, quantize_inputs: bool = False) -> Call:
    from xplinear import Linear

    layer = Linear(_random(3072, 768)).freeze(storage, quantize_inputs=quantize_inputs)
    return functools.partial(layer, _random(rows, 768))


def _attention(queries: int, backward: bool = False) -> Call:
    from xplinear import attention, attention_vjp

    Q, K = _random(8, queries, 64), _random(8, 512, 64)
    if backward:
        return functools.partial(attention_vjp(Q, K, K)[1], Q)
    return functools.partial(attention, Q, K, K)


_MAKERS: dict[str, tuple[Any, ...]] = {
    **{f"quickstart, {rows} rows": (_linear, rows, 768, 3072) for rows in (1, 4, 16, 128)},
    "tiny": (_linear, 4, 16, 8),
    "narrow": (_linear, 4096, 256, 2),
    "float64": (_linear, 8, 768, 768, np.float64),
    "float16": (_linear, 8, 768, 3072, np.float16),
    "gelu": (functools.partial(_linear, activation="gelu"), 1024, 64, 256),
    "in_out": (functools.partial(_linear, layout="in_out"), 4, 768, 3072),
    **{
        f"frozen {storage or 'float32'}{', integers' * integers}, {rows} rows": (
            (_frozen, rows, storage, integers)
        )
        for storage, integers in [
            *((storage, False) for storage in (None, "int8", "int4")),
            *((storage, True) for storage in ("int8", "int8_rotated", "int4")),
        ]
        for rows in (1, 4, 128)
    },
    **{f"attention, {queries} queries": (_attention, queries) for queries in (1, 512)},
    "attention, backward": (_attention, 512, True),
}


def serve() -> None:
    """Answer each line, which names a call, with the median seconds of a turn of it."""
    from xplinear import _kernel

    print(f"kernel {_kernel.ISA}", flush=True)
    for line in sys.stdin:
        # New operands for each turn, since where they happen to lie in memory changes the time.
        make, *arguments = _MAKERS[line.strip()]
        call, times = make(*arguments), []
        end = time.perf_counter() + _TURN_SECONDS
        while (start := time.perf_counter()) < end or len(times) < 5:
            for _ in range(repeats := 50 if times and times[-1] < 2e-5 else 1):
                call()
            times.append((time.perf_counter() - start) / repeats)
        print(statistics.median(times), flush=True)


def main() -> None:
    from tabulate import tabulate

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", help="commands; the others are compared to the first")
    parser.add_argument("--only", default="*", help="a pattern for the calls' names")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    if not (names := fnmatch.filter(_MAKERS, options.only)):
        parser.error(f"no call matches {options.only!r}. They are: {'; '.join(_MAKERS)}.")
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    program = ["-c", "from benchmarks.builds import serve; serve()"]
    workers = [
        subprocess.Popen([*shlex.split(python), *program], cwd=Path(__file__).parents[1], **pipes)
        for python in options.pythons
    ]

    def ask(worker: Any, name: str = "") -> str:
        if name:
            print(name, file=worker.stdin, flush=True)
        return worker.stdout.readline().strip() or sys.exit(f"{worker.args[:-2]} has failed.")

    for number, (python, worker) in enumerate(zip(options.pythons, workers, strict=True), 1):
        print(f"{number}: {python}, {ask(worker)}")
    rows = []
    for name in names:
        times = np.array([[float(ask(w, name)) for w in workers] for _ in range(options.rounds)])
        rows.append(
            [name, np.median(times[:, 0]) * 1e6, *np.median(times[:, 1:] / times[:, :1], 0)]
        )
    for worker in workers:
        worker.communicate()
    means = np.exp(np.mean(np.log([row[2:] for row in rows]), axis=0))
    headers = ["call", "1, µs", *(f"time of {n + 1} / 1" for n in range(1, len(workers)))]
    print(tabulate([*rows, ["geometric mean", None, *means]], headers, floatfmt=".2f"))


if __name__ == "__main__":
    main()
