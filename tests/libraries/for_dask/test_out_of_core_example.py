"""examples/out_of_core.py, run as a user runs it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import reference
import zarr
from distributed import LocalCluster
from reference import random

EXAMPLE = Path(__file__).parents[3] / "examples" / "out_of_core.py"


def run(folder, *arguments):
    return subprocess.run(
        [sys.executable, EXAMPLE, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"TMPDIR": str(folder)},
        check=False,
        timeout=300,
    )


def test_a_matrix_larger_than_the_memory_of_a_local_cluster(tmp_path):
    done = run(tmp_path, "--size", "700MB", "--memory", "330MB")
    assert done.returncode == 0, done.stderr
    assert "Workers: 2, with 629.43 MiB" in done.stdout
    assert "Writing X: (341796, 512), 667.57 MiB" in done.stdout
    assert "100% Completed" in done.stdout.partition("Scoring")[2]
    assert float(re.search(r"last rows: (\S+)", done.stdout)[1]) < 1e-6
    assert not list(tmp_path.rglob("*.zarr"))


def test_the_users_matrix_weights_and_scheduler(tmp_path):
    X, W, b = random((50, 12)), random((3, 12)), random(3)
    source, weights, output = (tmp_path / name for name in ("X.zarr", "model.npz", "Y.zarr"))
    zarr.create_array(source, data=X, chunks=(16, 5))
    np.savez(weights, weight=W, bias=b)
    with LocalCluster(
        n_workers=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path,
    ) as cluster:
        arguments = ["--input", source, "--weights", weights, "--output", output]
        done = run(tmp_path, *arguments, "--scheduler", cluster.scheduler_address)
    assert done.returncode == 0, done.stderr
    assert "Workers: 1," in done.stdout

    again = run(tmp_path, "--size", "1kB", "--output", output)
    assert again.returncode != 0
    assert "exists already" in again.stderr
    expected = reference.linear(X, W, b, activation="sigmoid")
    np.testing.assert_allclose(zarr.open_array(output)[...], expected, atol=1e-6)
