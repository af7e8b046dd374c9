"""Apple's Accelerate multiplies on matrix units that the kernel's instructions do not reach."""

import functools
import sys

import numpy as np

from .._core import thresholds
from .._core.calls import LinearCall
from .._core.indexed import IndexedCall
from .._core.library import Library
from .._core.routes import ANY_ROWS, Candidate, Unsuited
from .._core.runs import IndexedRoute, LinearRoute

_MANY = ANY_ROWS[thresholds.LEAST_ACCELERATE_ROWS :]


def leaving_large_products(candidate: Candidate) -> Candidate:
    """`candidate`, but for the calls that the library's own product hands to Accelerate."""

    def guarded(library: Library, call: LinearCall) -> LinearRoute | str:
        found = candidate(library, call)
        if isinstance(found, str) or not wins(library.name, call.w_dtype, call.dtype, _MANY[0]):
            return found
        return found._replace(unsuited=(*found.unsuited, Unsuited(_MANY, _why(library))))

    return guarded


def leaving_large_groups(candidate: Candidate) -> Candidate:
    """The same for rows that choose their weights, by an expert's share of them."""

    def guarded(library: Library, call: IndexedCall) -> IndexedRoute | str:
        found, plain = candidate(library, call), call.product
        if isinstance(found, str) or call.frozen is not None:
            return found
        if wins(library.name, plain.w_dtype, plain.dtype, call.rows // call.experts):
            return _why(library)
        return found

    return guarded


def _why(library: Library) -> str:
    return f"{library.name} has Apple's Accelerate for float32 products of many rows"


def wins(library: str, w_dtype: str, dtype: str, rows: int | None) -> bool:
    has_many_rows = (rows or 0) >= thresholds.LEAST_ACCELERATE_ROWS
    return dtype == w_dtype == "float32" and has_many_rows and is_used_by(library)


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
