"""Score a Zarr matrix that is larger than the memory that the workers are allowed.

With no arguments, this writes a random 2 GB matrix to a temporary folder and scores it with a
random logistic model, on two local workers of 400 MB each.
"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster, progress

from xplinear import Linear

FEATURES = 512
ROWS_A_BLOCK = 8192  # 16 MiB of float32
OUTPUTS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--input", type=Path, help="a Zarr array with samples in rows (default: a random one)")
    add("--size", type=parse_bytes, default="2GB", help="of the random matrix (default: 2GB)")
    add("--weights", type=Path, help='an .npz file with "weight" and "bias" (default: random)')
    add("--output", type=Path, help="a new Zarr array for the scores (default: a temporary one)")
    add("--memory", type=parse_bytes, default="400MB", help="a local worker's (default: 400MB)")
    add("--scheduler", help="the address of a running Dask scheduler (default: a local cluster)")
    arguments = parser.parse_args()
    if arguments.output is not None and arguments.output.exists():
        parser.error(f"{arguments.output} exists already. Give --output a new path.")
    for path in (arguments.input, arguments.weights):
        if path is not None and not path.exists():
            parser.error(f"{path} does not exist.")
    if arguments.scheduler is not None and arguments.output is None:
        parser.error("--scheduler needs an --output path that its workers can write to.")
    return arguments


def connect(stack: contextlib.ExitStack, scheduler: str | None, memory: int) -> Client:
    address = scheduler or stack.enter_context(
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            memory_limit=memory,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        )
    )
    return stack.enter_context(Client(address))


def write(title: str, array: da.Array, path: Path) -> da.Array:
    """Compute `array` into a new Zarr array, a block at a time, and open that."""
    print(f"{title}: {array.shape}, {format_bytes(array.nbytes)}")
    target = zarr.create_array(
        path, shape=array.shape, chunks=array.chunksize, dtype=array.dtype, compressors=None
    )
    job = array.store(target, lock=False, compute=False).persist()
    progress(job)
    job.compute()  # raises what a task raised
    return da.from_zarr(path)


def random_matrix(size: int) -> da.Array:
    shape = (max(size // (4 * FEATURES), 1), FEATURES)
    return da.random.default_rng(0).random(shape, dtype=np.float32, chunks=(ROWS_A_BLOCK, -1))


def load_model(path: Path | None, features: int) -> Linear:
    if path is None:
        return Linear.init(features, OUTPUTS, activation="sigmoid", rng=0)
    with np.load(path) as tensors:
        return Linear.from_state_dict(tensors, activation="sigmoid")


def main() -> None:
    arguments = parse_arguments()
    with contextlib.ExitStack() as stack:
        # Beside the output, which is where every worker can write.
        parent = None if arguments.output is None else arguments.output.resolve().parent
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        client = connect(stack, arguments.scheduler, arguments.memory)
        limits = client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit or 0)
        print(f"Workers: {len(limits)}, with {format_bytes(sum(limits.values()))} in all")

        if arguments.input is None:
            X = write("Writing X", random_matrix(arguments.size), folder / "X.zarr")
        else:
            X = da.from_zarr(arguments.input.resolve())
        model = load_model(arguments.weights, X.shape[-1])
        output = (arguments.output or folder / "scores.zarr").resolve()
        scores = write("Scoring", model.freeze()(X), output)

        ends = [0, -1]
        Z = X[ends].compute().astype(np.float64) @ model.weight.T
        expected = 1 / (1 + np.exp(-Z if model.bias is None else -Z - model.bias))
        difference = np.abs(scores[ends].compute() - expected).max()
        print(f"Largest difference from float64 in the first and last rows: {difference:.1e}")


if __name__ == "__main__":
    main()
