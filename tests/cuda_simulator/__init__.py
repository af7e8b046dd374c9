"""Real CuPy and NVRTC on a simulated CUDA runtime, for Linux machines without a GPU.

NVRTC compiles each kernel to PTX as it would for a GPU. That is translated to C, and run on the
host one thread after another. NumPy stands in for cuBLAS. docs/gpu.md says what this cannot show.

    startup, subprocess_site/     getting in before CuPy is imported
    hooks                         replacing CUDA's C functions
    runtime, driver, cublas       their replacements
    nvrtc                         having CuPy compile to PTX
    device, native/               memory, limits, and running a grid
    ptx, operands, instructions   PTX's syntax, names and meaning
    translate, compiler           a kernel to C, and that to a library
    activity                      counting launches, products, copies, allocations and waits
"""

from .activity import record
from .startup import start

__all__ = ["record", "start"]
