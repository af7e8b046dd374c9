"""The compiled CPU kernel, which knows no array library. This module loads it."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from . import threads
from .machine import Machine

_FAILED = "the kernel failed to load"


def _how_to_get_it() -> str:
    compiler = {
        "win32": "install Clang 12 or later (not MSVC or GCC) and set CXX to clang++",
        "darwin": "run `xcode-select --install`",
    }.get(sys.platform, "install GCC 11 or Clang 12 or later, and the Python headers")
    cpus = "x86-64" if sys.platform == "win32" else "x86-64 or 64-bit Arm"
    return (
        f"installing found no C++ compiler for it. On {cpus}, install a wheel that has the kernel, "
        f"or {compiler}; then uninstall xplinear, and install it with pip's --no-cache-dir"
    )


def _load() -> tuple[Any, str | None, str]:
    """(module, instruction set, reason for there being none)."""
    wanted = os.environ.get("XPLINEAR_KERNEL", "").strip().lower()
    if wanted == "off":
        return None, None, "XPLINEAR_KERNEL=off switches the kernel off"
    try:
        module = importlib.import_module("._xplinear_kernel", __name__)
        usable = module.instruction_sets()
        absence = "the kernel needs AVX2 with FMA and F16C, AVX-512 or NEON, and this CPU has none"
    except ImportError as error:
        module, usable = None, ()
        absence = f"{_FAILED} ({error})"
        # One that was built for another Python or system is not found either.
        is_there = any(Path(__file__).parent.glob("_xplinear_kernel.*"))
        if isinstance(error, ModuleNotFoundError) and not is_there:
            absence = f"the kernel was not built: {_how_to_get_it()}"
    if wanted and module is not None and wanted not in module.INSTRUCTION_SETS:
        raise ValueError(
            f"XPLINEAR_KERNEL is {wanted!r}. Valid values: off, "
            f"{', '.join(sorted(module.INSTRUCTION_SETS))}; unset it to take the best that the "
            "CPU has."
        )
    if wanted and wanted not in usable:
        cause = f"this CPU lacks {wanted} (it has {', '.join(usable)})" if usable else absence
        raise ValueError(f"XPLINEAR_KERNEL={wanted} cannot be used: {cause}. Unset the variable.")
    if module is None or not usable:
        return None, None, absence
    module.select(wanted or usable[0])
    module.know_numpy(np.ndarray)
    threads.configure(module)
    return module, wanted or usable[0], ""


native, ISA, ABSENCE = _load()
IS_BROKEN = ABSENCE.startswith(_FAILED)  # built, but unusable
MACHINE = Machine() if native is None else Machine(**native.machine())
