"""The CPU time that Linux control groups allow this process, as containers set it."""

import functools
import os
from collections.abc import Iterator

# For each type of file system: the controller's name, and the files that hold quota and period.
_VERSIONS = {
    "cgroup": ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
    "cgroup2": ("", ("cpu.max",)),
}


@functools.cache
def cpu_quota(process: str = "/proc/self") -> int | None:
    """The least quota of the process's groups and their parents, in CPUs, rounded up."""
    quotas = []
    for folder, names in _folders(process):
        numbers = " ".join(_read(folder, name) for name in names).split()
        # No quota is "max" or -1.
        if len(numbers) == 2 and all(number.isdecimal() and int(number) for number in numbers):
            quotas.append(-(-int(numbers[0]) // int(numbers[1])))
    return min(quotas, default=None)


def _folders(process: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The folder of each group that the process is in, with the names of its quota's files."""
    rows = [line.split(":", 2) for line in _read(process, "cgroup").splitlines()]
    groups = {name: row[2] for row in rows if len(row) == 3 for name in row[1].split(",")}
    for line in _read(process, "mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(system) < 3 or system[0] not in _VERSIONS:
            continue
        controller, names = _VERSIONS[system[0]]
        if controller not in groups or controller not in ["", *system[2].split(",")]:
            continue
        root, folder = (path.replace("\\040", " ") for path in mount[3:5])
        yield folder, names
        # A container often sees only its own part of the tree, mounted as the top.
        steps = os.path.relpath(groups[controller], root).split(os.sep)
        if steps[0] not in (".", ".."):
            for step in steps:
                folder = os.path.join(folder, step)
                yield folder, names


def _read(folder: str, name: str) -> str:
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
