"""The numbers that choose between routes, each with its reason.

Those inside the kernel are in `csrc/runtime/thresholds.hpp`, and the CPU is `_kernel.MACHINE`.
"""

# ---- The kernel, or the library's own product

# With one output the kernel pays a few nanoseconds for each row that is too long for its short
# tiles, which these lengths do not cover.
AWKWARD_INPUTS = range(17, 64)
MOST_AWKWARD_ROWS = 4096
# NumPy is done with these multiplications before they could be cut into blocks, or made floating.
MOST_WORK_AT_ONCE = 1 << 15
# The kernel pays 100 ns for each matrix of a batch, in which `einsum` does this many products.
MOST_TINY_PRODUCTS = 256
# With fewer matrices, that costs less than the Python around `einsum`.
LEAST_TINY_MATRICES = 32
# With no more weights, turning an X whose summed axis is not its last costs more than the product.
MOST_WEIGHTS_TO_BROADCAST = 16
# With fewer rows a product waits for memory, and not for Apple's matrix unit. Not measured.
LEAST_ACCELERATE_ROWS = 16


def most_choices_to_pick(experts: int) -> int:
    """Up to here, picking out the chosen frozen experts is quicker than looking at them all."""
    return min(experts // 3 - 2, 128)  # picking compares each choice with those before it


def most_float64_rows(n: int, m: int) -> int:
    """Beyond these a float64 product is bound by arithmetic, and BLAS is as fast.

    The route to BLAS takes about 10 µs of Python, which tells below 2 ** 19 multiplications.
    """
    return max(32, (1 << 19) // max(n * m, 1))


# ---- Tensors: the kernel, or torch's own functions

# Below these multiplications `F.linear` is done before Python's checks are. The kernel's own, which
# need DLPack's C table in torch, are quick enough for any product.
LEAST_CHECKED_WORK, LEAST_CHECKED_HALF_WORK = 3 << 19, 1 << 16
MOST_WORK_WITHOUT_ONEDNN = 1 << 12  # for bfloat16 with AVX512-BF16; starting it takes longer
# With AVX512-BF16, torch wins beyond these rows, if the product repays starting oneDNN. The kernel
# has those instructions only in its dot tiles, which need W's rows to be this long.
MOST_BFLOAT16_ROWS, MOST_BFLOAT16_DOT_ROWS, LEAST_BFLOAT16_DOT_INPUTS = 12, 32, 384
MOST_BFLOAT16_WORK = 1 << 21
MOST_BFLOAT16_QUERIES = 32
# From these multiplications on, converting integer tensors to floats beats torch's integer loop.
LEAST_INTEGER_TENSOR_WORK = 1 << 19

# An autograd function or an operator in Python takes tens of microseconds. These weights repay it:
# they lie beyond the caches, and BLAS copies them at every call. Fewer do where torch is slow.
MANY_WEIGHTS, MANY_SLOW_WEIGHTS = 1 << 20, 1 << 18
# So do these multiplications: of any shape, of a narrow one, where torch is slow, and where it is
# only a little behind, which repays no more than an eager call.
LEAST_OPERATOR_WORK, LEAST_NARROW_WORK = 1 << 28, 1 << 24
LEAST_SLOW_WORK, LEAST_EAGER_WORK = 1 << 23, 1 << 22
MOST_NARROW_FEATURES = 32
# From these rows on a product is bound by arithmetic, so equal or better instructions win.
LEAST_ARITHMETIC_ROWS = 16
# With fewer rows, casting the weights takes longer than the product, and autocast keeps its casts.
LEAST_AUTOCAST_ROWS = 16
# Beyond these rows BLAS is as fast for dX, and for dW: in general, and where torch is behind.
MOST_DX_ROWS, MOST_DW_ROWS, MOST_DW_ROWS_AHEAD = 32, 128, 256
# Fewer elements of an activation do not repay an autograd function.
LEAST_ACTIVATION_ELEMENTS = 1 << 16
# From these on, torch's temporaries in a model's activation leave the caches, and soon the heap.
LEAST_MODULE_ELEMENTS = 1 << 20
