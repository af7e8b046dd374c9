"""The CUDA driver: loading the PTX that NVRTC made, and launching its kernels."""

import contextvars
import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

from cuda.bindings import cydriver

from . import device
from .activity import Launch, note
from .hooks import Api, error_name, last_error, new_handle
from .runtime import HandleOut, Stream, get_version

# The driver sees only PTX. Whoever has CuPy compile something says here what it was.
source_being_loaded = contextvars.ContextVar("source_being_loaded", default="")

_CONTEXT = new_handle()
_modules, _kernels = {}, {}

api = Api(cydriver)
api.set_native("cuModuleUnload", device.native.simulator_succeed)
api.implements("cuDriverGetVersion")(get_version)


@api.implements("cuGetErrorName")
def name_error(status: c_int, text: HandleOut):
    text[0] = ctypes.addressof(error_name)


@api.implements("cuGetErrorString")
def describe_error(status: c_int, text: HandleOut):
    text[0] = ctypes.addressof(last_error)


@api.implements("cuCtxGetCurrent")
def get_context(context: HandleOut):
    context[0] = _CONTEXT


@api.implements("cuModuleLoadData")
def load_module(module: HandleOut, ptx: c_char_p):
    module[0] = handle = new_handle()
    _modules[handle] = ptx.decode(), source_being_loaded.get()


@api.implements("cuModuleGetFunction")
def get_kernel(kernel: HandleOut, module: c_size_t, name: c_char_p):
    ptx, source = _modules[module]
    kernel[0] = handle = new_handle()
    _kernels[handle] = device.Kernel(ptx, name.decode(), source)


@api.implements("cuLaunchKernel")
def launch(
    handle: c_size_t,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    shared_bytes: c_uint,
    stream: Stream,
    parameters: c_void_p,
):
    kernel, grid, block = _kernels[handle], (grid_x, grid_y, grid_z), (block_x, block_y, block_z)
    kernel.run(grid, block, shared_bytes, parameters)
    note("launches", Launch(kernel.name, grid, block, device.current(), stream, kernel.source))
