"""Every CUDA source that the package launches, compiled by NVRTC to machine code."""

import re

import cuda_simulator
import pytest
from cupy.cuda import nvrtc
from reference import ACTIVATIONS, HALVES, random
from storages import layer_of

from xplinear import linear, linear_vjp

pytestmark = pytest.mark.only("cupy-simulated")

ARCHITECTURES = ("sm_80", "sm_90")
# What `cupy.RawKernel` adds to its options.
OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


def own_sources(seen):
    """CuPy names its kernels `cupy_...`, or builds them on its own array class."""
    return {
        launch.source
        for launch in seen.launches
        if not launch.name.startswith("cupy_") and "CArray" not in launch.source
    }


def checked_ptx(source, architecture):
    program = nvrtc.createProgram(source, "xplinear.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}"])
        finally:
            assert not nvrtc.getProgramLog(program).strip()
        assert nvrtc.getCUBIN(program).startswith(b"\x7fELF")
        ptx = nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)
    assert f".target {architecture}" in ptx
    # Arrays, None and Python numbers all reach a kernel as 64-bit values.
    parameters = "".join(re.findall(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL))
    assert set(re.findall(r"\.param \.[a-z](\d+)", parameters)) == {"64"}
    assert ".local" not in ptx, "values have left the registers"
    return ptx


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", [*HALVES, "float32", "float64"])
def test_the_kernel_after_the_product(xp, dtype, activation):
    operands = [xp.asarray(random(shape, dtype)) for shape in ((4, 3), (5, 3), 5)]
    with cuda_simulator.record() as seen:
        linear(*operands, activation=activation)
    (source,) = own_sources(seen)
    for architecture in ARCHITECTURES:
        ptx = checked_ptx(source, architecture)
        assert re.search(r"st\.global\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), "no 16-byte store"
        if dtype != "float64":
            assert not re.search(r"(add|mul|fma|div)(\.\w+)*\.f64", ptx), "arithmetic in double"


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gradients_come_from_the_same_source(xp, dtype, activation):
    """So the test above has compiled them. Half precision is pulled back in float32."""
    X, W = xp.asarray(random((4, 3), dtype)), xp.asarray(random((5, 3), dtype))
    Y, pullback = linear_vjp(X, W, activation=activation)
    with cuda_simulator.record() as forward:
        linear(X, W, activation=activation)
    with cuda_simulator.record() as backward:
        pullback(Y)
    assert own_sources(backward) == own_sources(forward)


@pytest.mark.parametrize(
    "storage", ["float16", "int8", "int8_rotated", "affine4", "q5_1", "q6_k", "iq4_xs"]
)
def test_the_kernels_of_frozen_weights(xp, storage):
    layer = layer_of(xp.asarray, storage)
    with cuda_simulator.record() as seen:
        layer(xp.asarray(random((4, 256))))
        layer(xp.asarray(random((9, 256))))
    compiled = [checked_ptx(source, ARCHITECTURES[-1]) for source in own_sources(seen)]
    kernels = dict(re.findall(r"\.entry (\w+)(.*?)\n}", "".join(compiled), re.DOTALL))
    assert not re.search(r"(div|rem)\.[su]64", kernels["multiply"])
    assert re.search(r"ld\.global(\.nc)?\.v4\.u32", kernels["multiply"]), "no 16-byte load"
