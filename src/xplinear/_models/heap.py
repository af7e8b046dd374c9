"""When glibc's malloc gives memory back to the system. Other allocators are left as they are."""

import ctypes
import functools
import sys

import numpy as np

_LARGEST_REMEMBERED = 31 << 20


def return_free_memory() -> None:
    """It keeps freed blocks of up to 32 MiB for itself, which most weights are."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@functools.cache
def keep_temporaries() -> None:
    """It keeps twice the largest block that was freed, and a product and its activation are more.

    Each layer would then fault their pages in again, which can take half as long as the model.
    """
    np.empty(_LARGEST_REMEMBERED, np.uint8)
