"""`linear` beside Dask's `X @ W.T + b` plus activation, on a local cluster of two workers.

A task makes its block of X by copying, which stands for a fast read, and the largest value of each
block of the result is kept, which stands for a write. Both contenders pay for both.
"""

import argparse
import datetime
import json
import math
import os
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster
from tabulate import tabulate

from xplinear import linear

from . import machine
from .formulas import activate

Array = Any
Record = dict[str, Any]

WORKER_MEMORY = "2GiB"
LEAST_SPEED_UP = 1.5
# "Linear in the rows": ten times the rows may take this many times as long.
MOST_GROWTH = 11
_TILE_ROWS = 64


class Case(NamedTuple):
    block: tuple[int, ...]  # the leading axes of a block of X
    n: int
    m: int
    activation: str
    blocks: int
    feature_blocks: int = 1
    output_blocks: int = 1

    def __str__(self) -> str:
        cuts = {"features": self.feature_blocks, "outputs": self.output_blocks}
        notes = "".join(f", {axis} in {count}" for axis, count in cuts.items() if count > 1)
        rows = " x ".join(map(str, (self.blocks * self.block[0], *self.block[1:])))
        return f"{rows}, {self.n} → {self.m}, {self.activation}{notes}"


CASES = (
    Case((32768,), 64, 256, "relu", 24),
    Case((262144,), 32, 8, "relu", 24),
    Case((8192,), 256, 512, "gelu_tanh", 12),
    Case((256, 16), 384, 1536, "gelu_tanh", 12),
    Case((8192,), 768, 768, "relu", 12),
    Case((8192,), 2048, 128, "relu", 12, feature_blocks=4),
    Case((8192,), 256, 1024, "relu", 8, feature_blocks=4),
    Case((4096,), 512, 4096, "gelu_tanh", 4, output_blocks=4),
)


def plain(X: Array, W: Array, b: Array, activation: str) -> Array:
    # NumPy's functions hand a Dask array to Dask's.
    return activate(np, X @ W.T + b, activation)


def fused(X: Array, W: Array, b: Array, activation: str) -> Array:
    return linear(X, W, b, activation=activation)


CONTENDERS: dict[str, Callable[..., Array]] = {"dask": plain, "xplinear": fused}


def load_block(tile: Array, block_info: Any = None) -> Array:
    shape, columns = block_info[None]["chunk-shape"], block_info[None]["array-location"][-1]
    return np.tile(tile[:, slice(*columns)], (math.prod(shape[:-1]) // len(tile), 1)).reshape(shape)


def peak_of_block(block: Array) -> Array:
    return block.max(keepdims=True)


class Problem:
    """One case's operands. Every block of X repeats the rows of one small tile."""

    def __init__(self, case: Case) -> None:
        rng = np.random.default_rng(0)
        self.case = case
        self.tile = rng.standard_normal((_TILE_ROWS, case.n), np.float32)
        self.W = rng.standard_normal((case.m, case.n), np.float32) / math.sqrt(case.n)
        self.b = rng.standard_normal(case.m, np.float32)
        Z = self.tile.astype(np.float64) @ self.W.T + self.b
        self.expected = activate(np, Z, case.activation)

    def result(self, contender: str) -> Array:
        case = self.case
        rows, *inner = case.block
        features = (case.n // case.feature_blocks,) * case.feature_blocks
        X = da.map_blocks(
            load_block,
            dask.delayed(self.tile),
            chunks=((rows,) * case.blocks, *((length,) for length in inner), features),
            meta=self.tile[:0, :0],
        )
        W = self.W
        if case.output_blocks > 1:
            W = da.from_array(W, chunks=(case.m // case.output_blocks, -1))
        return CONTENDERS[contender](X, W, self.b, case.activation)

    def peaks(self, contender: str) -> Array:
        Y = self.result(contender)
        return Y.map_blocks(peak_of_block, chunks=(1,) * Y.ndim, meta=Y._meta)

    def check(self, contender: str) -> None:
        """The last block of rows, value by value."""
        Y = self.result(contender).blocks[-1].compute()
        error = np.abs(Y.reshape(-1, *self.expected.shape) - self.expected).max()
        if Y.dtype != np.float32 or not error < 1e-4:
            raise SystemExit(f"{contender} is wrong on {self.case}: {Y.dtype}, off by {error:.2g}")

    def seconds(self, contender: str) -> float:
        """From building the graph to the result, of which every block is checked."""
        start = time.perf_counter()
        peaks = self.peaks(contender).compute()
        elapsed = time.perf_counter() - start
        wanted = self.expected.reshape(_TILE_ROWS, self.case.output_blocks, -1).max(axis=(0, 2))
        if not np.abs(peaks - wanted).max() < 1e-4:
            raise SystemExit(f"{contender} is wrong on {self.case}: a block's largest value is off")
        return elapsed

    def tasks(self, contender: str) -> int:
        return len(dask.optimize(self.peaks(contender))[0].__dask_graph__())


def settle(client: Client) -> None:
    """Wait until the workers have dropped the last run, so that the next cannot reuse it."""
    while any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()):
        time.sleep(0.01)


def peak_memory(client: Client, run: Callable[[], object]) -> int:
    """How far the resident memory of a worker rises during `run`, at most."""
    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    before = [worker.memory_info().rss for worker in workers]
    rises, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.0005):
            rises.extend(w.memory_info().rss - rss for w, rss in zip(workers, before, strict=True))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run()
    finally:
        done.set()
        sampler.join()
    return max(rises)


def alternate(client: Client, runs: list[tuple[Problem, str]], rounds: int) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in runs]
    for turn in range(rounds):
        for index in range(len(runs))[:: -1 if turn % 2 else 1]:
            problem, contender = runs[index]
            settle(client)
            times[index].append(problem.seconds(contender))
    return times


def compare(client: Client, case: Case, rounds: int) -> Record:
    problem = Problem(case)
    record: Record = {"case": str(case)}
    for name in CONTENDERS:
        problem.check(name)
        settle(client)
        # Sampling takes CPU time, so this run is not among the timed ones.
        memory = peak_memory(client, lambda name=name: problem.seconds(name))
        record[name] = {"tasks": problem.tasks(name), "peak bytes": memory}
    times = alternate(client, [(problem, name) for name in CONTENDERS], rounds)
    for name, seconds in zip(CONTENDERS, times, strict=True):
        record[name]["seconds"] = seconds
    record["speed-up"] = statistics.median(a / b for a, b in zip(*times, strict=True))
    return record


def growth(client: Client, case: Case, rounds: int) -> Record:
    larger = case._replace(blocks=10 * case.blocks)
    times = alternate(client, [(Problem(size), "xplinear") for size in (case, larger)], rounds)
    ratio = statistics.median(b / a for a, b in zip(*times, strict=True))
    return {"cases": [str(case), str(larger)], "seconds": times, "ratio": ratio}


def targets(cases: list[Record], ratio: float) -> list[Record]:
    def excess(figure: str) -> int:
        return int(max(case["xplinear"][figure] - case["dask"][figure] for case in cases))

    speed_ups = [case["speed-up"] for case in cases]
    mean, lowest = statistics.geometric_mean(speed_ups), min(speed_ups)
    memory = excess("peak bytes")
    rows = [
        ("speed-up, geometric mean", mean, f"≥ {LEAST_SPEED_UP}", mean >= LEAST_SPEED_UP),
        ("speed-up, lowest", lowest, f"≥ {LEAST_SPEED_UP}", lowest >= LEAST_SPEED_UP),
        ("tasks over Dask's, most", excess("tasks"), "≤ 0", excess("tasks") <= 0),
        ("peak MiB over Dask's, most", memory / 2**20, "≤ 0", memory <= 0),
        ("time at ten times the rows", ratio, f"≤ {MOST_GROWTH}", ratio <= MOST_GROWTH),
    ]
    return [
        {"figure": name, "measured": value, "target": target, "verdict": "met" if met else "MISSED"}
        for name, value, target, met in rows
    ]


def table_row(case: Record) -> Record:
    row = {"case": case["case"], "speed-up": case["speed-up"]}
    for name, prefix in (("xplinear", ""), ("dask", "Dask's ")):
        row[f"{prefix}s"] = statistics.median(case[name]["seconds"])
        row[f"{prefix}tasks"] = case[name]["tasks"]
        row[f"{prefix}peak MiB"] = round(case[name]["peak bytes"] / 2**20)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each contender")
    parser.add_argument("--output", type=Path, default=Path("results/cluster.json"))
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds is {arguments.rounds}, but must be 1 or more.")
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        cases = [compare(client, case, arguments.rounds) for case in CASES]
        scaling = growth(client, CASES[0], min(arguments.rounds, 3))
    run = {
        "date": datetime.date.today().isoformat(),
        "hardware": machine.hardware(),
        "software": machine.loaded_software(),
        "cluster": f"2 worker processes, each with 1 thread and {WORKER_MEMORY}",
        "cases": cases,
        "growth": scaling,
        "targets": targets(cases, scaling["ratio"]),
    }
    for rows in (list(map(table_row, cases)), run["targets"]):
        print(tabulate(rows, headers="keys", tablefmt="github", floatfmt=".2f"), end="\n\n")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(run, indent=1), encoding="utf-8")
    print(f"Saved {arguments.output}")


if __name__ == "__main__":
    main()
