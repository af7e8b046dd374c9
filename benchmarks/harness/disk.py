"""Files that take long to make, such as a peer's quantized model. They are kept between runs."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "xplinear-benchmarks"


def kept(name: str, make: Callable[[Path], object]) -> Path:
    """The folder of that name, which `make` fills if it is new."""
    from filelock import FileLock

    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / f"{name}.lock"):  # several contenders may want it at once
        if not (folder := FOLDER / name).exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                (unfinished := Path(scratch, name)).mkdir()
                make(unfinished)
                unfinished.rename(folder)
    return folder
