"""`linear` beside Dask's `X @ W.T + b` plus activation, each on a local cluster of two workers.

A task makes its block of X by copying, which stands for a fast read, and the largest value of each
block of the result is kept, which stands for a write. Both contenders pay for both.
"""

import functools
import math
import os
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..harness import formulas, machine
from ..harness.cases import Linear
from ..harness.comparison import Call, Comparison, Contender, Reading, Reporting
from ..harness.formulas import Array
from ..harness.libraries import Library

_TILE_ROWS = 64


@dataclass(frozen=True, kw_only=True)
class Chunked(Linear):
    """Every block of X repeats the rows of one small tile."""

    block_rows: int
    feature_blocks: int = 1
    output_blocks: int = 1

    @property
    def label(self) -> str:
        cuts = {"features": self.feature_blocks, "outputs": self.output_blocks}
        return super().label + "".join(f", {axis} in {k}" for axis, k in cuts.items() if k > 1)

    @property
    def _tile(self) -> Linear:
        return Linear((_TILE_ROWS,), self.n, self.m, self.activation)

    def operands(self) -> list[Array]:
        return self._tile.operands()

    def checked_part(self, result: Array) -> Array:
        return result

    def answers(self) -> list[Array]:
        """The last tile's result, and the largest value of every block."""
        (Y,) = self._tile.answers()
        peaks = Y.reshape(_TILE_ROWS, self.output_blocks, -1).max(axis=(0, 2))
        return [Y, np.tile(peaks, self.leading[0] // self.block_rows)]


@functools.cache
def _client() -> Any:
    from distributed import Client

    for name in machine.THREAD_SETTINGS:
        del os.environ[name]  # Dask then gives each worker's libraries one thread
    local = {"host": "127.0.0.1", "dashboard_address": None}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=2, threads_per_worker=1, memory_limit="2GiB", silence_logs=40, **local)


def _load_block(tile: Array, block_info: Any = None) -> Array:
    shape, columns = block_info[None]["chunk-shape"], block_info[None]["array-location"][-1]
    return np.tile(tile[:, slice(*columns)], (math.prod(shape[:-1]) // len(tile), 1)).reshape(shape)


def _on_cluster(layer: Any, case: Chunked, tile: Array, W: Array, b: Array) -> Call:
    import dask
    import dask.array as da

    client, (rows, *inner) = _client(), case.leading
    block = (case.block_rows, *inner, case.n // case.feature_blocks)
    chunks = da.core.normalize_chunks(block, (rows, *inner, case.n))

    def result() -> Array:
        X = da.map_blocks(_load_block, dask.delayed(tile), chunks=chunks, meta=tile[:0, :0])
        cut = da.from_array(W, (case.m // case.output_blocks, -1)) if case.output_blocks > 1 else W
        return layer(X, cut, b, activation=case.activation)

    def peaks() -> Array:
        Y = result()
        return Y.map_blocks(lambda Z: Z.max(keepdims=True), chunks=(1,) * Y.ndim, meta=Y._meta)

    last_tile = result().blocks[-1].compute().reshape(-1, case.m)[-_TILE_ROWS:]
    tasks = len(dask.optimize(peaks())[0].__dask_graph__())

    def run() -> tuple[list[Array], Reading]:
        while any(client.run(lambda dask_worker: len(dask_worker.state.tasks)).values()):
            time.sleep(0.01)  # or this run could reuse blocks of the last
        before, start = client.run(machine.reset_peak_memory), time.perf_counter()
        largest, seconds = peaks().compute(), time.perf_counter() - start
        rise = max(
            peak - before[worker] for worker, peak in client.run(machine.peak_memory).items()
        )
        return [last_tile, largest.ravel()], {"seconds": seconds, "tasks": tasks, "peak MiB": rise}

    return Reporting(run)


def _fused(case: Chunked, library: Library, *operands: Array) -> Call:
    from xplinear import linear

    return _on_cluster(linear, case, *operands)


def _typed(case: Chunked, library: Library, *operands: Array) -> Call:
    return _on_cluster(formulas.layer, case, *operands)  # NumPy's functions defer to Dask's


_CASES = [
    Chunked((262144,), 64, 256, "relu", block_rows=32768),
    Chunked((2097152,), 32, 8, "relu", block_rows=262144),
    Chunked((32768,), 256, 512, "gelu_tanh", block_rows=8192),
    Chunked((1024, 16), 384, 1536, "gelu_tanh", block_rows=256),
    Chunked((32768,), 768, 768, "relu", block_rows=8192),
    Chunked((32768,), 2048, 128, "relu", block_rows=8192, feature_blocks=4),
    Chunked((32768,), 256, 1024, "relu", block_rows=8192, feature_blocks=4),
    Chunked((8192,), 512, 4096, "gelu_tanh", block_rows=4096, output_blocks=4),
]
_OURS, _THEIRS = Contender("`linear`", _fused), Contender("Dask's `X @ W.T + b`", _typed)
COMPARISONS = [
    Comparison("cluster", "Dask: `linear` with an activation", _OURS, [_THEIRS], _CASES),
]
