"""The simulator itself: it computes, counts and refuses as it says."""

import math
import subprocess
import sys

import cuda_simulator
import cupy
import numpy as np
import pytest
from reference import HALVES, random, rounding

pytestmark = pytest.mark.only("cupy-simulated")

CUDADriverError = cupy.cuda.driver.CUDADriverError


def kernel(parameters, body):
    """In `body`, i is the thread's index along x."""
    index = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
    return cupy.RawKernel(
        f'extern "C" __global__ void run({parameters}) {{ {index} {body} }}', "run"
    )


def mapped(expression, values, result_dtype, c_types):
    """`expression` of each of the values, x."""
    Y = cupy.empty(values.shape, result_dtype)
    source, result = c_types
    body = f"if (i < {values.size}) {{ {source} x = X[i]; {result} y; {expression}; Y[i] = y; }}"
    run = kernel(f"const {source}* X, {result}* Y", body)
    run((values.size // 128 + 1,), (128,), (cupy.asarray(values), Y))
    return Y.get()


@pytest.mark.parametrize(
    ("instruction", "complaint"),
    [
        ("brev.b32 %0, %0;", "unknown PTX instruction in `brev.b32"),
        ("add.sat.s32 %0, %0, %0;", "unknown PTX type or modifier in `add.sat.s32"),
        ("add.f16x2 %0, %0, %0;", "unknown PTX type or modifier in `add.f16x2"),
        ("mov.u32 %0, %%clock;", "unknown PTX operand %clock"),
    ],
)
def test_unknown_ptx_is_named(instruction, complaint):
    run = kernel("int* x", f'asm volatile("{instruction}" : "+r"(x[i]));')
    with pytest.raises(CUDADriverError, match=complaint):
        run((1,), (1,), (cupy.zeros(1, "int32"),))


def test_an_unknown_function_of_the_runtime_is_named():
    with pytest.raises(
        cupy.cuda.runtime.CUDARuntimeError, match="cudaDeviceGetLimit is not simulated"
    ):
        cupy.cuda.runtime.deviceGetLimit(0)


@pytest.mark.parametrize(
    ("grid", "block"),
    [((1, 65536), (1,)), ((1, 1, 65536), (1,)), ((1,), (1025,)), ((1,), (33, 32))],
)
def test_a_launch_over_the_limits_is_refused(grid, block):
    count, run = cupy.zeros(1, "int32"), kernel("int* count", "atomicAdd(count, 1);")
    run((1, 65535), (2,), (count,))
    with pytest.raises(CUDADriverError, match=r"the (grid|block) \("):
        run(grid, block, (count,))
    assert count.item() == 2 * 65535


def test_bad_accesses_fault():
    x, store = cupy.zeros(3, "int32"), kernel("char* x, long long at", "*(int*)(x + at) = 1;")
    for offset, complaint in [(12, "outside every"), (-4, "outside every"), (2, "misaligned")]:
        with pytest.raises(CUDADriverError, match=complaint):
            store((1,), (1,), (x, offset))
    with cupy.cuda.Device(1), pytest.raises(CUDADriverError, match="another device"):
        store((1,), (1,), (x.data.ptr, 0))
    store((1,), (1,), (x, 8))
    assert x.tolist() == [0, 0, 1]


def test_new_memory_is_poisoned():
    assert np.isnan(cupy.empty(5, "float32").get()).all()


def test_counts():
    double = kernel("float* x", "x[i] *= 2;")
    with cupy.cuda.Stream() as stream, cuda_simulator.record() as seen:
        A = cupy.asarray(np.eye(4, dtype="float32"))
        B = A.dot(A)
        double((2,), (8,), (B,))
        assert not seen.waits
        np.testing.assert_array_equal(B.get(), 2 * np.eye(4))
    B.copy()  # after the recording
    (launch,), (product,) = seen.launches, seen.products
    assert (launch.name, launch.grid, launch.block) == ("run", (2, 1, 1), (8, 1, 1))
    assert launch.source == double.code
    assert (product.dtype, product.batch, product.operands) == ("float32", 1, (A.data.ptr,) * 2)
    assert launch.stream == product.stream == stream.ptr
    assert seen.allocations == [64, 64]
    copies = [(copy.direction, copy.nbytes) for copy in seen.copies]
    assert copies == [("to device", 64), ("to host", 64)]
    assert seen.waits == ["cudaStreamSynchronize"]


def test_shuffles_shared_memory_and_barriers():
    body = """
        __shared__ int of_warp[4];
        extern __shared__ int reversed[];
        int x = X[i], sum = x;
        for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sum;
        reversed[127 - threadIdx.x] = x;
        __syncthreads();
        Y[i] = of_warp[0] + of_warp[1] + of_warp[2] + of_warp[3];
        Y[256 + i] = reversed[threadIdx.x];
        Y[512 + i] = __shfl_xor_sync(~0u, x, 1);
        __syncwarp();
        Y[768 + i] = __shfl_up_sync(~0u, x, 1, 8);
        Y[1024 + i] = __shfl_sync(~0u, x, 3, 8);
    """
    X, Y = random(256, "int32"), cupy.empty((5, 256), "int32")
    kernel("const int* X, int* Y", body)((2,), (128,), (cupy.asarray(X), Y), shared_mem=512)
    blocks, eights = X.reshape(2, 128), X.reshape(-1, 8)
    expected = [
        blocks.sum(axis=1).repeat(128),
        blocks[:, ::-1],
        X.reshape(-1, 2)[:, ::-1],
        eights[:, [0, *range(7)]],
        eights[:, 3].repeat(8),
    ]
    np.testing.assert_array_equal(Y.get(), [row.ravel() for row in expected])


@pytest.mark.parametrize(("dtype", "c_type"), [("float32", "float"), ("float64", "double")])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "erf"])
def test_cudas_math_functions(name, dtype, c_type):
    X = np.append(np.geomspace(1e-30, 80, 500), -np.geomspace(1e-30, 0.99, 200)).astype(dtype)
    X = X[X > 0] if name == "log" else X
    expected = [getattr(math, name)(x) for x in X.tolist()]
    found = mapped(f"y = {name}(x)", X, dtype, (c_type, c_type))
    # CUDA promises 2 units in the last place, and a unit is up to 2 roundings.
    np.testing.assert_allclose(found, expected, rtol=4 * rounding(dtype))


def test_calls_of_a_device_function():
    X = np.geomspace(0.1, 1e12, 50)
    found = mapped("y = pow(x, 0.3) * pow(x, -0.1)", X, "float64", ("double", "double"))
    np.testing.assert_allclose(found, X**0.3 * X**-0.1, rtol=10 * rounding("float64"))


def test_a_table_and_local_memory():
    X = np.geomspace(1e6, 1e30, 50, dtype="float32")  # so large that `sin` looks up digits of pi
    found = mapped("y = sin(x)", X, "float32", ("float", "float"))
    np.testing.assert_allclose(found, np.sin(X.astype("float64")), rtol=4 * rounding("float32"))


def test_cupys_scan_and_reduction():
    X = random(3000, "int64")
    np.testing.assert_array_equal(cupy.asarray(X).cumsum().get(), X.cumsum())
    assert cupy.asarray(X).sum().item() == X.sum()


@pytest.mark.parametrize(("dtype", "ptx_type"), list(zip(HALVES, ["f16", "bf16"], strict=True)))
def test_conversions_of_every_half_value_and_of_the_ties_between(dtype, ptx_type):
    bits = np.arange(2**16, dtype="uint16")
    widen = f'asm("cvt.f32.{ptx_type} %0, %1;" : "=f"(y) : "h"(x))'
    narrow = f'asm("cvt.rn.{ptx_type}.f32 %0, %1;" : "=h"(y) : "f"(x))'
    with np.errstate(all="ignore"):
        values = bits.view(dtype).astype("float32")
        found = mapped(widen, bits, "float32", ("unsigned short", "float"))
        np.testing.assert_array_equal(found, values)
        ties = values[:-1] + np.diff(values) / 2
        X = np.concatenate([values, ties, np.nextafter(ties, 0), np.float32([65520, 3.4e38])])
        found = mapped(narrow, X, "uint16", ("float", "unsigned short")).view(dtype)
        np.testing.assert_array_equal(found.astype("float32"), X.astype(dtype).astype("float32"))


def test_a_child_process_is_simulated_and_exits_cleanly():
    script = "import cupy; kept = cupy.asarray([[3.0, 4.0]] * 2); print(kept.dot(kept).tolist())"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "[[21.0, 28.0], [21.0, 28.0]]\n", "")
