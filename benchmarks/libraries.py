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


# With more calls the driver's launch queue fills, and waiting for it would count as host time.
_MOST_QUEUED_CALLS = 100
_CACHES_ROTATED = 3


def _torch(device: str = "cpu", **members: Any) -> Library:
    import torch

    def send(array: Array) -> Array:
        # By way of bytes, since torch cannot read NumPy's bfloat16.
        tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
        return tensor.to(device, copy=True)

    return Library(torch, send, lambda tensor: tensor.cpu().float().numpy(), **members)


def _torch_cuda() -> Library:
    import torch

    def mark() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return _torch(
        "cuda",
        mark=mark,
        seconds_between=seconds_between,
        rotated_bytes=_CACHES_ROTATED * gpu.L2_cache_size,
        most_calls=_MOST_QUEUED_CALLS,
        release=torch.cuda.empty_cache,
        facts={"GPU": gpu.name, "torch's CUDA": torch.version.cuda},
    )


def _cupy() -> Library:
    import cupy

    def mark() -> Any:
        event = cupy.cuda.Event()
        event.record()
        return event

    def seconds_between(start: Any, end: Any) -> float:
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

    runtime = cupy.cuda.runtime
    gpu = runtime.getDeviceProperties(runtime.getDevice())
    return Library(
        cupy,
        cupy.asarray,
        cupy.asnumpy,
        mark=mark,
        seconds_between=seconds_between,
        rotated_bytes=_CACHES_ROTATED * gpu["l2CacheSize"],
        most_calls=_MOST_QUEUED_CALLS,
        release=cupy.get_default_memory_pool().free_all_blocks,
        facts={
            "GPU": gpu["name"].decode(),
            "CuPy's CUDA": str(runtime.runtimeGetVersion()),
            "driver's CUDA": str(runtime.driverGetVersion()),
        },
    )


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
