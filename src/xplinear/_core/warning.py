"""Warnings about input that may be a mistake, but that a correct program could pass."""

import sys
import warnings
from types import FrameType


def warn(message: str) -> None:
    """A `UserWarning` on the line that called into the package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("xplinear."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
