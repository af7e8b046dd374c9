"""The numbers that choose between routes, each with its reason.

Those inside the kernel are in `csrc/runtime/thresholds.hpp`, and the CPU is `_kernel.MACHINE`.
"""

# ---- The kernel, or the library's own product

# Beyond this many rows a float64 product is bound by arithmetic, and BLAS is as fast.
MOST_FLOAT64_ROWS = 32
# With one output the kernel pays a few nanoseconds for each row that is too long for its short
# tiles, which these lengths do not cover.
AWKWARD_INPUTS = range(17, 64)
MOST_AWKWARD_ROWS = 4096
# With fewer rows a product waits for memory, and not for Apple's matrix unit. Not measured.
LEAST_ACCELERATE_ROWS = 16
