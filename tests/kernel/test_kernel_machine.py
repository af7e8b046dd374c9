"""The record of the machine."""

import platform
from pathlib import Path

import pytest

from xplinear import _kernel
from xplinear._kernel.machine import Machine

CACHES = Path("/sys/devices/system/cpu")


@pytest.mark.skipif(not list(CACHES.glob("cpu0/cache/index*/size")), reason="Linux lists no caches")
def test_the_caches_are_those_that_linux_lists():
    # A hybrid CPU has several sizes at one level.
    listed = {
        (int(path.with_name("level").read_text()), int(path.read_text().strip("K\n")) << 10)
        for path in CACHES.glob("cpu*/cache/index*/size")
        if path.with_name("type").read_text() != "Instruction\n"
    }
    machine = _kernel.MACHINE
    assert {(1, machine.l1_bytes), (2, machine.l2_bytes)} <= listed
    assert machine.l3_bytes in ([size for level, size in listed if level == 3] or [0])


@pytest.mark.skipif(platform.system() != "Linux", reason="reads /proc")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86's flags")
def test_the_vendor_and_the_traits_are_those_that_linux_lists():
    words, machine = set(Path("/proc/cpuinfo").read_text().split()), _kernel.MACHINE
    assert (machine.vendor == "amd") == ("AuthenticAMD" in words)
    assert (machine.vendor == "intel") == ("GenuineIntel" in words)
    assert machine.is_virtual == ("hypervisor" in words)
    assert machine.multiplies_bfloat16 == ("avx512_bf16" in words)


def test_the_description_leaves_out_what_is_unknown_or_absent():
    machine = Machine("amd", 32 << 10, 512 << 10, is_virtual=True)
    assert str(machine) == "vendor amd, L1 32 KiB, L2 512 KiB, virtual"
