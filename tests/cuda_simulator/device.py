"""The simulated devices, which are native/device.c: memory, limits, and running a kernel."""

import ctypes
import math
from ctypes import c_char_p, c_int, c_uint32, c_uint64, c_void_p

from .compiler import NATIVE, shared_library
from .errors import DeviceError
from .translate import translate

COUNT = 2
COMPUTE_CAPABILITY = (9, 0)
LARGEST_GRID, LARGEST_BLOCK, MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
PINNED_HOST, NO_OWNER = -1, -2  # owners of memory, besides the devices


class _Dim3(ctypes.Structure):
    _fields_ = [(axis, c_uint32) for axis in "xyz"]


def _load():
    source = "".join(path.read_text("utf-8") for path in sorted(NATIVE.glob("*.c")))
    # Global, because each kernel is a library that calls this one.
    library = ctypes.CDLL(shared_library(source, "-O2", "-pthread", "-lm"), ctypes.RTLD_GLOBAL)
    library.simulator_allocate.argtypes = [c_uint64, c_int]
    library.simulator_allocate.restype = c_void_p
    library.simulator_owner.argtypes = [c_uint64, c_uint64]
    library.simulator_launch.argtypes = [c_void_p, _Dim3, _Dim3, c_uint64, c_void_p]
    library.simulator_launch.restype = c_char_p
    return library


native = _load()


def current():
    device = c_int()
    native.simulator_get_device(ctypes.byref(device))
    return device.value


def allocate(nbytes, owner):
    address = native.simulator_allocate(nbytes, owner)
    if address is None:
        raise DeviceError(f"no memory for {nbytes} bytes")
    return address


def owner(address, nbytes=1):
    """The device whose allocation holds all these bytes, or PINNED_HOST, or NO_OWNER."""
    return native.simulator_owner(address, nbytes)


class Kernel:
    def __init__(self, ptx, name, source):
        self.name, self.source = name, source
        # Most kernels see a few hundred elements, so compiling takes longer than running.
        options = "-O0", "-w", "-nostdlib", "-lgcc"
        library = ctypes.CDLL(shared_library(translate(ptx, name), *options))
        self._address = ctypes.addressof(ctypes.c_char.in_dll(library, "kernel"))

    def run(self, grid, block, shared_bytes, parameters):
        for what, extent, largest in ("grid", grid, LARGEST_GRID), ("block", block, LARGEST_BLOCK):
            if not all(0 < length <= limit for length, limit in zip(extent, largest, strict=True)):
                raise DeviceError(f"{self.name}: the {what} {extent} is empty or over {largest}")
        if math.prod(block) > MOST_THREADS:
            raise DeviceError(f"{self.name}: the block {block} has over {MOST_THREADS} threads")
        extents = _Dim3(*grid), _Dim3(*block)
        if fault := native.simulator_launch(self._address, *extents, shared_bytes, parameters):
            raise DeviceError(f"{self.name}: {fault.decode()}")
