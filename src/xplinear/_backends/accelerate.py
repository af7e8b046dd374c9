"""Apple's Accelerate multiplies on matrix units that the kernel's instructions do not reach."""

import functools
import sys

import numpy as np

from .._core import thresholds
from .._core.calls import LinearCall
from .._core.routes import ANY_ROWS, Unsuited


def rows_left_to(library: str, call: LinearCall) -> tuple[Unsuited, ...]:
    """Those for which the library's own product, which hands them to Accelerate, is faster."""
    if not (call.dtype == call.w_dtype == "float32" and is_used_by(library)):
        return ()
    reason = f"{library} has Apple's Accelerate for float32 products of many rows"
    return (Unsuited(ANY_ROWS[thresholds.LEAST_ACCELERATE_ROWS :], reason),)


@functools.cache
def is_used_by(library: str) -> bool:
    """Whether the build of "numpy" or "torch" names it as its BLAS."""
    if library == "numpy":
        blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
        return "accelerate" in str(blas.get("name")).lower()
    torch = sys.modules["torch"]
    if torch.version.cuda or torch.version.hip:  # describing such a build starts its GPU driver
        return False
    settings = torch.__config__.show().lower()
    return "blas_info=accelerate" in settings or "blas_info=veclib" in settings
