"""The hardware and the software that a run used."""

import os
import platform
import sys
from pathlib import Path

import threadpoolctl

CPUS = sorted(os.sched_getaffinity(0))
THREADS = len(CPUS)
THREAD_SETTINGS = {
    f"{pool}_NUM_THREADS": str(THREADS) for pool in ("OMP", "OPENBLAS", "MKL", "XPLINEAR")
}

_LIBRARIES = ["xplinear", "numpy", "torch", "jax", "dask", "cupy", "array_api_strict"]
_LIBRARIES += ["array_api_compat", "ml_dtypes", "onnxruntime", "triton"]


def proc_field(path: str, name: str) -> str:
    """A value from one of Linux's `name: value` files; empty if it has none."""
    lines = (line.partition(":") for line in Path(path).read_text().splitlines())
    return next((value.strip() for key, _, value in lines if key.strip() == name), "")


def busy_seconds() -> float:
    """The CPU time that all programs have had on this process's CPUs."""
    names = {f"cpu{cpu}" for cpu in CPUS}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    return _in_seconds([ticks for name, *row in lines if name in names for ticks in row[:3]])


def cpu_seconds(pid: int) -> float:
    after_the_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return _in_seconds(after_the_name[11:13])  # user and system time


def _in_seconds(ticks: list[str]) -> float:
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def hardware() -> dict[str, str]:
    cpu = [proc_field("/proc/cpuinfo", name) for name in ("model name", "cpu family", "model")]
    caches = sorted(Path(f"/sys/devices/system/cpu/cpu{CPUS[0]}/cache").glob("index*/size"))
    return {
        "CPU": "{}, family {}, model {}".format(*cpu) if cpu[0] else platform.machine(),
        "caches": ", ".join(cache.read_text().strip() for cache in caches),
        "threads": str(THREADS),
        "memory": proc_field("/proc/meminfo", "MemTotal"),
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
        kernel = sys.modules["xplinear._kernel"]
        facts["xplinear kernel"] = kernel.ISA or kernel.ABSENCE
    return facts
