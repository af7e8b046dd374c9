"""Every CUDA source that the package can generate, through the real compiler."""

import re

import pytest
from cupy.cuda import nvrtc
from xplinear._dtypes import REALS

from xplinear._backends import cupy_kernels
from xplinear._plan import ACTIVATIONS

# How many arguments each kernel is launched with.
PARAMETERS = {"finish": 5, "pull_back": 4, "to_bfloat16": 3, "from_bfloat16": 3, "from_int8": 5}
# What `cupy.RawKernel` adds to its options.
OPTIONS = ["--std=c++17", "-ftz=true", "--device-as-default-execution-space"]


def compiled(source, architecture):
    """The PTX, the machine code and the compiler's log."""
    program = nvrtc.createProgram(source, "xplinear.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, [*OPTIONS, f"-arch={architecture}"])
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("dtype", REALS)
def test_source_compiles_without_warnings(dtype, activation, architecture):
    ptx, cubin, log = compiled(cupy_kernels.kernel("finish", dtype, activation).code, architecture)
    assert not log.strip()
    assert cubin.startswith(b"\x7fELF")
    assert f".target {architecture}" in ptx

    # Arrays, None and Python numbers all reach a kernel as 64-bit values.
    entries = dict(re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.DOTALL))
    widths = {name: re.findall(r"\.param \.[a-z](\d+)", found) for name, found in entries.items()}
    assert widths == {name: ["64"] * count for name, count in PARAMETERS.items()}

    assert ".local" not in ptx, "a Pack has left the registers"
    assert re.search(r"st\.global\.(v4\.[a-z]32|v2\.[a-z]64)", ptx), "no 16-byte store"
    if dtype != "float64":
        assert not re.search(r"(add|mul|fma|div)(\.\w+)*\.f64", ptx), "arithmetic in double"
