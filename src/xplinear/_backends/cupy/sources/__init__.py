"""The CUDA sources, which NVRTC compiles at their first use."""

from pathlib import Path


def read(name: str) -> str:
    return Path(__file__).with_name(name).read_text("ascii")
