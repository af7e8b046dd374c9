"""What the harness needs from each array library. Only worker processes import them."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .formulas import Array


@dataclass(frozen=True)
class Library:
    xp: Any
    send: Callable[[Array], Array] = np.asarray
    fetch: Callable[[Array], Array] = np.asarray
    finish: Callable[[Array], Array] | None = None  # makes a lazy or pending result real
    mark: Callable[[], Any] = time.perf_counter  # this point in the library's queue of work
    seconds_between: Callable[[Any, Any], float] = lambda start, end: end - start
    rotated_bytes: int = 0  # calls take turns over copies of the operands that fill this much
    most_calls: int = 1 << 20  # in one timing
    release: Callable[[], None] = lambda: None  # returns cached memory to the device
    facts: dict[str, str] = field(default_factory=dict)


def _torch(device: str = "cpu", **members: Any) -> Library:
    import torch

    def send(array: Array) -> Array:
        # By way of bytes, since torch cannot read NumPy's bfloat16.
        tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
        return tensor.to(device, copy=True)

    return Library(torch, send, lambda tensor: tensor.cpu().float().numpy(), **members)


def _on_gpu(event: Callable[[], Any], milliseconds: Any, cache_bytes: int) -> dict[str, Any]:
    def mark() -> Any:
        (marker := event()).record()
        return marker

    def between(start: Any, end: Any) -> float:
        end.synchronize()
        return float(milliseconds(start, end)) / 1e3

    # With more calls the driver's launch queue fills, and waiting for it would count as host time.
    limits = {"rotated_bytes": 3 * cache_bytes, "most_calls": 100}
    return {"mark": mark, "seconds_between": between, **limits}


def _torch_cuda() -> Library:
    from torch import cuda, version

    gpu = cuda.get_device_properties(cuda.current_device())
    event = functools.partial(cuda.Event, enable_timing=True)
    timing = _on_gpu(event, cuda.Event.elapsed_time, gpu.L2_cache_size)
    facts = {"GPU": gpu.name, "torch's CUDA": version.cuda}
    return _torch("cuda", release=cuda.empty_cache, facts=facts, **timing)


def _cupy() -> Library:
    import cupy

    runtime, release = cupy.cuda.runtime, cupy.get_default_memory_pool().free_all_blocks
    gpu = runtime.getDeviceProperties(runtime.getDevice())
    timing = _on_gpu(cupy.cuda.Event, cupy.cuda.get_elapsed_time, gpu["l2CacheSize"])
    versions = f"{runtime.runtimeGetVersion()}, driver {runtime.driverGetVersion()}"
    facts = {"GPU": gpu["name"].decode(), "CuPy's CUDA": versions}
    return Library(cupy, cupy.asarray, cupy.asnumpy, release=release, facts=facts, **timing)


def _jax() -> Library:
    import jax

    return Library(jax.numpy, jax.numpy.asarray, finish=lambda array: array.block_until_ready())


def _dask() -> Library:
    import array_api_compat.dask.array as xp
    import dask.array

    send = functools.partial(dask.array.from_array, name=False)
    return Library(xp, send, finish=lambda array: array.compute())


def _strict() -> Library:
    import array_api_strict

    return Library(array_api_strict, array_api_strict.asarray, np.from_dlpack)


BACKENDS: dict[str, Callable[[], Library]] = {
    "numpy": lambda: Library(np),
    "torch": _torch,
    "jax": _jax,
    "dask": _dask,
    "strict": _strict,
    "cupy": _cupy,
    "torch-cuda": _torch_cuda,
}
GPU_BACKENDS = ("cupy", "torch-cuda")


@functools.cache
def load(backend: str) -> Library:
    return BACKENDS[backend]()
