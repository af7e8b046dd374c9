"""The CUDA runtime: devices, memory, streams and events. All work is done before a call returns."""

import ctypes
from ctypes import POINTER, c_float, c_int, c_size_t, c_void_p

from cuda.bindings import cyruntime

from . import device
from .activity import Copy, note
from .errors import DeviceError, NotSimulatedError
from .hooks import Api, error_name, last_error, new_handle

CUDA_VERSION = 12090
_ATTRIBUTES = {  # by their numbers in cudaDeviceAttr
    1: device.MOST_THREADS,
    16: 132,  # multiprocessors
    75: device.COMPUTE_CAPABILITY[0],
    76: device.COMPUTE_CAPABILITY[1],
    115: 0,  # memory pools of the driver's own
}

IntOut, HandleOut = POINTER(c_int), POINTER(c_void_p)
Stream = Address = c_size_t  # unlike a c_void_p, it arrives as 0 and not as None

api = Api(cyruntime)
api.set_native("cudaGetDevice", device.native.simulator_get_device)
api.set_native("cudaSetDevice", device.native.simulator_set_device)
api.set_native("cudaFree cudaFreeHost", device.native.simulator_free)
api.set_native(
    "cudaGetLastError cudaStreamDestroy cudaStreamQuery cudaStreamWaitEvent"
    " cudaEventDestroy cudaEventQuery cudaEventRecord",
    device.native.simulator_succeed,
)
_returning_text = ctypes.CFUNCTYPE(c_void_p)
api.set_native("cudaGetErrorName", _returning_text(lambda: ctypes.addressof(error_name)))
api.set_native("cudaGetErrorString", _returning_text(lambda: ctypes.addressof(last_error)))


@api.implements("cudaDriverGetVersion cudaRuntimeGetVersion")
def get_version(version: IntOut):
    version[0] = CUDA_VERSION


@api.implements("cudaGetDeviceCount")
def count_devices(count: IntOut):
    count[0] = device.COUNT


@api.implements("cudaDeviceGetAttribute")
def get_attribute(value: IntOut, attribute: c_int):
    if attribute not in _ATTRIBUTES:
        raise NotSimulatedError(f"the device attribute {attribute} is not simulated")
    value[0] = _ATTRIBUTES[attribute]


class _Properties(ctypes.Structure):
    """The start of cudaDeviceProp. CuPy's scans read the warp size."""

    _fields_ = [("name", ctypes.c_char * 256), ("unset", ctypes.c_char * 52), ("warp_size", c_int)]
    FULL_SIZE = 1032


@api.implements("cudaGetDeviceProperties")
def get_properties(properties: POINTER(_Properties)):
    ctypes.memset(properties, 0, _Properties.FULL_SIZE)
    properties[0] = _Properties(name=b"Simulated device", warp_size=32)


@api.implements("cudaDeviceCanAccessPeer")
def can_access_peer(answer: IntOut):
    answer[0] = False  # so that computing on the wrong device fails


@api.implements("cudaMemGetInfo")
def measure_memory(free: POINTER(c_size_t), total: POINTER(c_size_t)):
    free[0] = total[0] = 8 * 2**30  # CuPy asks only in order to get a context


@api.implements("cudaMalloc")
def allocate(address: HandleOut, nbytes: c_size_t):
    address[0] = device.allocate(nbytes, device.current())
    note("allocations", nbytes)


@api.implements("cudaHostAlloc")
def allocate_pinned(address: HandleOut, nbytes: c_size_t):
    address[0] = device.allocate(nbytes, device.PINNED_HOST)


class _PointerAttributes(ctypes.Structure):
    _fields_ = [("type", c_int), ("device", c_int), ("on_device", Address), ("on_host", Address)]


@api.implements("cudaPointerGetAttributes")
def describe_pointer(attributes: POINTER(_PointerAttributes), address: Address):
    owner = device.owner(address)
    memory_type = {device.NO_OWNER: 0, device.PINNED_HOST: 1}.get(owner, 2)
    attributes[0] = _PointerAttributes(memory_type, max(owner, 0), address, address)


def _is_on_device(address, nbytes):
    owner = device.owner(address)
    if device.owner(address, nbytes) != owner:
        raise DeviceError(f"{nbytes} bytes reach past the end of an allocation")
    return owner >= 0


@api.implements("cudaMemcpyAsync")
def copy(to: Address, source: Address, nbytes: c_size_t, kind: c_int, stream: Stream):
    to_device, from_device = _is_on_device(to, nbytes), _is_on_device(source, nbytes)
    direction = "to host" if not to_device else "on device" if from_device else "to device"
    ctypes.memmove(to, source, nbytes)
    note("copies", Copy(direction, nbytes, stream))


@api.implements("cudaMemcpy")
def copy_and_wait(to: Address, source: Address, nbytes: c_size_t, kind: c_int):
    copy(to, source, nbytes, kind, 0)
    note("waits", "cudaMemcpy")


@api.implements("cudaMemcpyPeerAsync")
def copy_between_devices(
    to: Address, _to: c_int, source: Address, _source: c_int, nbytes: c_size_t, stream: Stream
):
    copy(to, source, nbytes, None, stream)


@api.implements("cudaMemset cudaMemsetAsync")
def fill(address: Address, byte: c_int, nbytes: c_size_t):
    if not _is_on_device(address, nbytes):
        raise DeviceError("cudaMemset was given memory of the host")
    ctypes.memset(address, byte, nbytes)


@api.implements(
    "cudaStreamCreate cudaStreamCreateWithFlags cudaStreamCreateWithPriority"
    " cudaEventCreate cudaEventCreateWithFlags"
)
def create(handle: HandleOut):
    handle[0] = new_handle()


@api.implements("cudaEventElapsedTime")
def measure_time(milliseconds: POINTER(c_float)):
    milliseconds[0] = 1000  # no time here means anything, and a long one ends a benchmark soon


@api.implements("cudaStreamIsCapturing")
def is_capturing(stream: Stream, status: IntOut):
    status[0] = False


for _name in ("cudaDeviceSynchronize", "cudaStreamSynchronize", "cudaEventSynchronize"):
    api.implements(_name)(lambda name=_name: note("waits", name))
