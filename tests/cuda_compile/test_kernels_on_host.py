"""The CUDA source's arithmetic and indexing, compiled by g++ and run thread by thread.

This says nothing of a GPU's own `exp`, `erf` and `tanh`, nor of its float16 conversions.
"""

import ctypes
import functools
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import reference
from reference import ACTIVATIONS, random, rounding, widen
from xplinear._backends.weights import GROUP
from xplinear._dtypes import REALS

from xplinear._backends import cupy_kernels

HOST_CONVERSIONS = {
    "cvt.f32.f16": "x = bits_as<_Float16>(bits);",
    "cvt.rn.f16.f32": "bits = bits_as<unsigned short>(_Float16(x));",
}
GUARD = 64  # bytes on each side of an output, which must stay as they are
FILLER = 0x3C  # a small number in every dtype, so that adding to it changes it


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Like `cupy_kernels.kernel`, for NumPy arrays."""
    folder = tmp_path_factory.mktemp("kernels")

    @functools.cache
    def library(dtype, activation):
        source = cupy_kernels.source(dtype, activation)
        source = re.sub(r'asm\("(\S+) .*?\);', lambda found: HOST_CONVERSIONS[found[1]], source)
        names = re.findall(r"__global__ void (\w+)", source)
        path = folder / f"{dtype}_{activation}.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-x", "c++", "-o", path, "-"]
        subprocess.run(
            [*command, "-include", Path(__file__).with_name("on_host.hpp")],
            input=source + "".join(f"LAUNCHER({name})\n" for name in names),
            text=True,
            check=True,
        )
        return ctypes.CDLL(str(path))

    def load(name, dtype="float32", activation=None):
        def function(grid, block, arguments):
            words = np.array([word(argument) for argument in arguments], np.int64)
            run = getattr(library(dtype, activation), f"run_{name}")
            assert run(*grid, *block, ctypes.c_void_p(words.ctypes.data)) == len(arguments)

        return function

    return load


def word(argument):
    if isinstance(argument, np.ndarray):
        assert argument.flags.c_contiguous
        return argument.ctypes.data
    return np.float64(argument).view(np.int64) if isinstance(argument, float) else argument or 0


@pytest.fixture
def output():
    """Makes a copy of some values between guard bytes, and checks those afterwards."""
    memories = []

    def make(values):
        memories.append(np.full(values.nbytes + 2 * GUARD, FILLER, np.uint8))
        array = memories[-1][GUARD:-GUARD].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    yield make
    for memory in memories:
        assert (memory[:GUARD] == FILLER).all()
        assert (memory[-GUARD:] == FILLER).all()


def preactivations(dtype):
    """A fine sweep, then both signs of every power of two up to half the largest value."""
    info = ml_dtypes.finfo(dtype)
    powers = 2.0 ** np.arange(info.minexp, info.maxexp - 1)
    return np.concatenate([np.linspace(-12, 12, 2401), powers, -powers]).astype(dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", REALS)
def test_activation_is_accurate_and_keeps_nan(kernel, output, dtype, activation):
    Z = np.append(preactivations(dtype), np.array(np.nan, dtype))
    Y = widen(cupy_kernels.finish(kernel("finish", dtype, activation), output(Z), None, 0.0))
    assert np.isnan(Y[-1])
    error = np.abs(Y - reference.activate(Z, activation))[:-1]
    assert (error <= 4 * rounding(dtype) * np.maximum(1, np.abs(widen(Z[:-1])))).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", REALS)
def test_slope_matches_finite_differences(kernel, output, dtype, activation):
    Z = preactivations(dtype)
    Z = Z[np.abs(widen(Z)) > 1e-3]  # away from ReLU's corner
    dY = random(Z.shape, dtype)
    dZ = cupy_kernels.launch(kernel("pull_back", dtype, activation), output(Z), Z, dY)
    z = np.clip(widen(Z), -50, 50)  # every slope is constant beyond
    above, below = (reference.activate(z + step, activation) for step in (1e-5, -1e-5))
    error = np.abs(widen(dZ) - widen(dY) * (above - below) / 2e-5)
    assert (error <= (4 * rounding(dtype) + 1e-9) * np.maximum(1, np.abs(widen(dY)))).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_slope_at_zero_and_nan(kernel, output, activation):
    Z, dY = np.array([0, np.nan], "float32"), np.ones(2, "float32")
    dZ = cupy_kernels.launch(kernel("pull_back", "float32", activation), output(Z), Z, dY)
    assert dZ[0] == {"relu": 0, "sigmoid": 0.25, "tanh": 1}.get(activation, 0.5)
    assert dZ[1] == 1 if activation == "relu" else np.isnan(dZ[1])


@pytest.mark.parametrize(
    ("shape", "b_shape"),
    [
        ((), ()),
        ((0, 5), (5,)),
        ((5, 0), (0,)),
        ((1, 7), (7,)),
        ((9, 3), (3,)),
        ((9, 3), (1,)),
        ((3, 8), (8,)),
        ((8, 256), (256,)),  # whole blocks of threads
        ((7, 587), (587,)),
        ((4, 5, 13), (5, 13)),
        ((4, 5, 13), (4, 5, 13)),
    ],
)
@pytest.mark.parametrize("dtype", REALS)
def test_bias_reaches_every_element_once(kernel, output, dtype, shape, b_shape):
    Z, b = random(shape, dtype), random(b_shape, dtype, seed=1)
    wide = "float64" if dtype == "float64" else "float32"
    Y = cupy_kernels.finish(kernel("finish", dtype), output(Z), b, 0.0)
    np.testing.assert_array_equal(Y, (Z.astype(wide) + b.astype(wide)).astype(dtype))
    Y = cupy_kernels.finish(kernel("finish", dtype), output(Z), None, 0.1)
    np.testing.assert_array_equal(Y, (Z.astype(wide) + 0.1).astype(dtype))


def test_bias_and_activation_share_one_rounding(kernel, output):
    # The first sum overflows float16, and the SiLU of -inf would be NaN.
    Z = np.array([-60000, 60000], "float16")
    Y = cupy_kernels.finish(kernel("finish", "float16", "silu"), output(Z), Z[:1].copy(), 0.0)
    assert Y.tolist() == [0, 0]


def test_bfloat16_storage_rounds_as_ml_dtypes_does(kernel, output):
    upper = np.arange(2**16, dtype=np.uint32)[:, None] << 16
    W = (upper | np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)).view(np.float32)
    bits = cupy_kernels.launch(kernel("to_bfloat16"), output(np.zeros(W.shape, np.uint16)), W)
    expanded = cupy_kernels.launch(kernel("from_bfloat16"), output(np.zeros_like(W)), bits)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(expanded, W.astype("bfloat16").astype("float32"))


@pytest.mark.parametrize("n", [1, GROUP - 1, GROUP, GROUP + 1, 10 * GROUP + 5])
def test_int8_expansion_finds_each_scale(kernel, output, n):
    values = np.random.default_rng(0).integers(-127, 128, (5, n), np.int8)
    scales = random((5, -(-n // GROUP)))
    W = output(np.zeros((5, n), "float32"))
    cupy_kernels.launch(kernel("from_int8"), W, values, scales, n)
    np.testing.assert_array_equal(W, values * scales.repeat(GROUP, axis=1)[:, :n])
