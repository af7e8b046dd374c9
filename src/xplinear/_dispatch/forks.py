"""Backends and NumPy's namespace are imported at their first use, which a fork may interrupt."""

import importlib
import os
import sys


def guard() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_imports)


def _wait_for_imports() -> None:
    """The child would wait forever for the lock of a module that another thread was importing."""
    for name, module in sys.modules.copy().items():
        if module is not None and name.startswith(("xplinear.", "array_api_compat.")):
            importlib.import_module(name)
