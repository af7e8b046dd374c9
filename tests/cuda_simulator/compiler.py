"""The host's C compiler, with its results kept in the simulator's cache."""

import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CACHE_VARIABLE = "CUDA_SIMULATOR_CACHE"  # set by `start`, so that child processes have it too
NATIVE = Path(__file__).with_name("native")
# Registers are reinterpreted, integers wrap, and only an `fma` may fuse.
_AS_ON_A_GPU = ["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off"]


def cache_folder(name):
    folder = Path(os.environ[CACHE_VARIABLE], name)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def shared_library(source, *options):
    """The path of `source`, compiled."""
    command = [
        "cc",
        "-shared",
        "-fPIC",
        "-pipe",
        *_AS_ON_A_GPU,
        f"-I{NATIVE}",
        "-xc",
        "-",
        *options,
    ]
    inputs = repr((command, source, (NATIVE / "kernel.h").read_text("utf-8")))
    path = cache_folder("libraries") / f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        # Another process may want the same file, and must never see half of it.
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            output = Path(folder, path.name)
            done = subprocess.run(
                [*command, "-o", output], input=source, capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise RuntimeError(f"the C compiler failed:\n{done.stderr}")
            output.replace(path)
    return str(path)
