"""What every call promises on a GPU: the current stream, no waiting, threads, no copy of W."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cuda_simulator
import numpy as np
import pytest
import reference
from reference import random

from xplinear import Linear, attention, attention_vjp, einlinear, linear, linear_vjp

pytestmark = pytest.mark.only("cupy", "torch-cuda")

STALL_CYCLES = 10**9  # about half a second, far longer than a warm call takes to queue its work


class CuPyDriver:
    def __init__(self):
        import cupy

        self.cupy, self.device = cupy, cupy.cuda.Device
        self.device_count = cupy.cuda.runtime.getDeviceCount()
        self.spin = cupy.RawKernel(
            'extern "C" __global__ void spin(long long cycles) {'
            "for (long long start = clock64(); clock64() - start < cycles;); }",
            "spin",
        )

    def synchronize(self):
        self.cupy.cuda.Device().synchronize()

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def stall(self):
        """Occupy the current stream; the function returned says whether that is over."""
        self.spin((1,), (1,), (STALL_CYCLES,))
        event = self.cupy.cuda.get_current_stream().record()
        return lambda: event.done

    def peak_bytes(self, function):
        pool = self.cupy.cuda.MemoryPool()
        with self.cupy.cuda.using_allocator(pool.malloc):
            function()
        self.synchronize()
        return pool.total_bytes()


class TorchDriver:
    def __init__(self):
        import torch

        self.cuda, self.device = torch.cuda, torch.cuda.device
        self.device_count = torch.cuda.device_count()
        self.synchronize = torch.cuda.synchronize

    def new_stream(self):
        return self.cuda.stream(self.cuda.Stream())

    def stall(self):
        self.cuda._sleep(STALL_CYCLES)
        return self.cuda.current_stream().record_event().query

    def peak_bytes(self, function):
        self.cuda.reset_peak_memory_stats()
        before = self.cuda.memory_allocated()
        function()
        return self.cuda.max_memory_allocated() - before


@pytest.fixture(scope="module")
def gpu(xp):
    return CuPyDriver() if xp.library == "cupy" else TorchDriver()


def every_call(W, b):
    """A function of X (2, 24, 40) that goes through each entry point, for W (56, 40), b (56,)."""
    layer = Linear(W, b, activation="silu")
    frozen = [layer.freeze(storage) for storage in (None, "float16", "bfloat16", "int8")]

    def results(X):
        Y, pullback = linear_vjp(X, W, b, activation="gelu")
        A, attention_pullback = attention_vjp(X, X, Y, causal=True)
        return [
            linear(X, W, 0.5, activation="relu"),
            linear(X[:, ::2], W.T, b, layout="in_out"),
            linear(X, W, Y[:, :1]),
            linear(X, W[0], b[0]),
            einlinear("bld,bsd->bls", X, X, activation="tanh"),
            attention(X, X[:1], Y[:1], bias=W[:24, :24], causal="lower_right"),
            *(function(X) for function in (layer, *frozen)),
            *(Y, *pullback(Y)),
            *(A, *attention_pullback(A)[:3]),
        ]

    return results


def operands(seed=0):
    return (
        random((2, 24, 40), seed=seed) / 2,
        random((56, 40), seed=seed) / 4,
        random(56, seed=seed),
    )


def assert_as_on_numpy(xp, results, X, W, b):
    for found, expected in zip(results, every_call(W, b)(X), strict=True):
        reference.assert_close(xp, found, expected, "float32", roundings=200)


@pytest.mark.hardware
def test_calls_queue_on_the_current_stream_and_do_not_wait(xp, gpu):
    X, W, b = map(xp.asarray, operands())
    results, late = every_call(W, b), X * 0
    gpu.synchronize()
    with gpu.new_stream():
        late += X * 0  # the first use of a kernel or a handle may wait, so use each once
        results(late)
        gpu.synchronize()
        stall_is_over = gpu.stall()
        late += X  # work on any other stream would still see zeros
        found = results(late)
        assert not stall_is_over(), "a call waited for the GPU"
        gpu.synchronize()
    assert_as_on_numpy(xp, found, *operands())


@pytest.mark.only("cupy-simulated")
def test_calls_give_work_to_the_current_stream_alone_and_never_ask_for_it_back(xp, gpu):
    X, W, b = map(xp.asarray, operands())
    results = every_call(W, b)
    with gpu.new_stream() as stream, cuda_simulator.record() as seen:
        found = results(X)
    assert {work.stream for work in (*seen.launches, *seen.products, *seen.copies)} == {stream.ptr}
    assert not seen.waits
    assert "to host" not in {copy.direction for copy in seen.copies}
    assert_as_on_numpy(xp, found, *operands())


def test_two_threads_share_layers_on_their_own_streams(xp, gpu):
    _, W, b = operands()
    results = every_call(xp.asarray(W), xp.asarray(b))
    inputs = [operands(seed)[0] for seed in (1, 2)]
    sent, together = [xp.asarray(X) for X in inputs], threading.Barrier(2, timeout=60)
    gpu.synchronize()

    def work(X):
        together.wait()
        with gpu.device(0), gpu.new_stream():
            gpu.synchronize()  # gives this thread a CUDA context
            rounds = [results(X) for _ in range(10)]
            gpu.synchronize()
        return rounds

    with ThreadPoolExecutor(2) as pool:
        for X, rounds in zip(inputs, list(pool.map(work, sent)), strict=True):
            for found in rounds:
                assert_as_on_numpy(xp, found, X, W, b)


def test_work_follows_the_operands_to_another_gpu(xp, gpu):
    if gpu.device_count < 2:
        pytest.skip("needs two GPUs")
    with gpu.device(1):
        X, W, b = map(xp.asarray, operands())
    found = every_call(W, b)(X)
    assert all(result.device == X.device for result in found)
    assert_as_on_numpy(xp, found, *operands())
    with pytest.raises(ValueError, match="device"):
        linear(xp.asarray(operands()[0]), W)


@pytest.mark.parametrize("leading", [(), (8,), (2, 4)])
@pytest.mark.parametrize("layout", ["out_in", "in_out"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_weights_are_read_in_place(xp, gpu, dtype, layout, leading):
    n = 256 if xp.simulated else 4096
    X, W, b = (xp.asarray(np.ones(shape, dtype)) for shape in ((*leading, n), (n, n), n))
    frozen = Linear(W, b, layout=layout).freeze()

    def calls():
        return linear(X, W, b, activation="relu", layout=layout), frozen(X)

    calls()  # cuBLAS keeps a workspace from its first call
    assert gpu.peak_bytes(calls) < W.nbytes / 4
