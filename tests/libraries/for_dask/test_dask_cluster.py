"""On a real cluster of two worker processes, on loopback."""

import os
import time
import uuid
from unittest import mock

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import reference
from distributed import Client, LocalCluster
from reference import random

from xplinear import Linear, attention, linear

WORKER_MEMORY = 400 * 2**20


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    # Without spilling or pausing, a graph that needs too much memory gets its worker killed.
    memory = {f"distributed.worker.memory.{name}": False for name in ("target", "spill", "pause")}
    with (
        mock.patch.dict(os.environ),  # a cluster sets OMP_NUM_THREADS in this process too
        dask.config.set(memory),
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("workers"),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def worker_ids(client):
    client.wait_for_workers(2, timeout=60)
    return set(client.run(os.getpid).values())


def scaled_copies(tile, repeats, scales):
    """A tall matrix whose block i is `scales[i]` times `repeats` copies of `tile`."""
    chunks = ((repeats * len(tile),) * len(scales), tile.shape[1:])
    return da.from_array(scales[:, None], chunks=1).map_blocks(
        lambda scale: np.tile(scale * tile, (repeats, 1)), chunks=chunks, meta=tile[:0, :0]
    )


def test_a_design_matrix_several_times_the_memory_of_the_workers(client):
    tile, W, b = random((16, 1024)), random((4, 1024)) / 32, random(4)
    scales = np.linspace(-2, 2, 110, dtype="float32")
    X = scaled_copies(tile, 512, scales)
    assert X.nbytes > 4 * 2 * WORKER_MEMORY
    workers = worker_ids(client)
    Y = client.compute(linear(X, W, b, activation="gelu")).result()
    expected = reference.linear(scales[:, None, None, None] * tile, W, b, activation="gelu")
    assert np.abs(Y.reshape(110, 512, 16, 4) - expected).max() < 1e-5
    assert worker_ids(client) == workers


def test_weights_larger_than_the_memory_of_the_workers(client):
    tile, X = random((16, 1024)), random((6, 1024)) / 32
    scales = np.linspace(-2, 2, 56, dtype="float32")
    W = scaled_copies(tile, 256, scales)
    assert W.nbytes > 2 * WORKER_MEMORY
    workers = worker_ids(client)
    Y = client.compute(linear(da.from_array(X, (3, -1)), W, 1.0, activation="relu")).result()
    expected = np.maximum(reference.linear(X, tile)[:, None, None] * scales[:, None, None] + 1, 0)
    assert np.abs(Y.reshape(6, 56, 256, 16) - expected).max() < 1e-5
    assert worker_ids(client) == workers


def test_frozen_layers_and_attention_reach_the_workers(client):
    X, layer = random((8, 10, 40)), Linear.init(40, 70, activation="silu", rng=0).freeze("int8")
    lazy, eager = layer(da.from_array(X, (2, 5, -1))), layer(X)
    Y = client.compute(attention(lazy, lazy, lazy, causal=True)).result()
    np.testing.assert_allclose(Y, attention(eager, eager, eager, causal=True), atol=1e-5)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def held_up_midway(block, folder):
    """Log this load. After 30 of them, wait for the file "resume"."""
    (folder / f"load-{uuid.uuid4().hex}").touch()
    if len(list(folder.glob("load-*"))) > 30:
        (folder / f"waiting-{os.getpid()}").touch()
        wait_until((folder / "resume").exists)
    return block


def test_a_worker_killed_midway_does_not_change_the_result(client, tmp_path):
    X, W, b = random((240, 60)), random((7, 60)), random(7)
    lazy = da.from_array(X, (20, 10)).map_blocks(held_up_midway, tmp_path, meta=X[:0, :0])
    workers = worker_ids(client)
    future = client.compute(linear(lazy, W, b, activation="tanh"))
    wait_until(lambda: any(tmp_path.glob("waiting-*")))
    victim = int(next(tmp_path.glob("waiting-*")).name.partition("-")[2])
    assert victim in workers
    assert not future.done()
    psutil.Process(victim).kill()
    (tmp_path / "resume").touch()

    Y = future.result(timeout=60)
    np.testing.assert_allclose(Y, reference.linear(X, W, b, activation="tanh"), atol=1e-5)
    assert len(list(tmp_path.glob("load-*"))) > lazy.npartitions  # lost work was done again
    assert victim not in worker_ids(client)
