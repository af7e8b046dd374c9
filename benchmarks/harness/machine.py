"""The hardware and the software that a run used."""

import contextlib
import ctypes
import os
import platform
import sys
import time
from pathlib import Path

import threadpoolctl

# Only Linux can run the benchmarks, but every system tests their cases.
CPUS = sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))
THREADS = len(CPUS)
THREAD_SETTINGS = {
    f"{pool}_NUM_THREADS": str(THREADS) for pool in ("OMP", "OPENBLAS", "MKL", "XPLINEAR")
}

_LIBRARIES = ["xplinear", "numpy", "torch", "jax", "dask", "cupy", "array_api_strict"]
_LIBRARIES += ["array_api_compat", "ml_dtypes", "onnxruntime", "triton", "transformers"]
_LIBRARIES += ["openvino", "llama_cpp"]


def _proc_field(path: str, name: str) -> str:
    """A value from one of Linux's `name: value` files; empty if it has none."""
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def reset_peak_memory() -> float:
    """Returns this process's resident MiB, from which its peak starts again."""
    ctypes.CDLL(None).malloc_trim(0)  # or a call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def peak_memory() -> float:
    return int(_proc_field("/proc/self/status", "VmHWM").split()[0]) / 1024


def seconds_of_other_programs(our_groups: set[int]) -> float:
    """The time on our CPUs that went neither to this process nor to these process groups."""
    names = {f"cpu{cpu}" for cpu in CPUS}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(sum(map(int, row[:3])) for name, *row in lines if name in names)
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process may have ended
            _, _, group, *fields = path.read_text().rpartition(")")[2].split()
            ticks -= sum(map(int, fields[8:10])) if int(group) in our_groups else 0  # user, system
    return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def _cache_sizes() -> list[str]:
    """Such as "512K", from the first level on."""
    caches = sorted(Path(f"/sys/devices/system/cpu/cpu{CPUS[0]}/cache").glob("index*/size"))
    return [cache.read_text().strip() for cache in caches]


def uncached_bytes() -> int:
    """Enough to come from main memory when they are read again and again."""
    largest = max((int(size.removesuffix("K")) << 10 for size in _cache_sizes()), default=0)
    return min(max(2 * largest, 128 << 20), 512 << 20)


def has_vnni() -> bool:
    return "_vnni" in _proc_field("/proc/cpuinfo", "flags")


def hardware() -> dict[str, str]:
    cpu = [_proc_field("/proc/cpuinfo", name) for name in ("model name", "cpu family", "model")]
    return {
        "CPU": "{} (family {}, model {})".format(*cpu) if cpu[0] else platform.machine(),
        "caches": ", ".join(_cache_sizes()),
        "threads": str(THREADS),
        "memory": _proc_field("/proc/meminfo", "MemTotal"),
        "system": f"{platform.system()} {platform.machine()}",
        "Python": platform.python_version(),
    }


def loaded_software() -> dict[str, str]:
    """The versions of the libraries in this process, and the kernels that they chose."""
    facts = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    for pool in threadpoolctl.threadpool_info():
        if pool.get("architecture"):
            facts[f"{pool['internal_api']} {pool['version']} kernel"] = pool["architecture"]
    if "torch" in facts:
        facts["torch kernel"] = sys.modules["torch"].backends.cpu.get_cpu_capability()
    if "xplinear" in facts:
        facts["xplinear kernel"] = sys.modules["xplinear._kernel"].ISA or "none"
    return facts
