"""How the tests move arrays into and out of each library."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

STANDARD = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
STANDARD += ("float32", "float64", "complex64", "complex128")
EVERY = (*STANDARD, "float16", "bfloat16")


@dataclass(frozen=True)
class Library:
    name: str  # the value of --backend, but "cupy" on the simulator too
    library: str
    array_type: type
    send: Callable  # a NumPy array to the library; keeps strides where the library has them
    fetch: Callable  # and back, with the same dtype
    dtypes: tuple = EVERY
    default_integer: str = "int64"
    default_floating: str = "float64"
    multiplies_integers: bool = True
    simulated: bool = False

    def asarray(self, values, dtype=None):
        """None and Python numbers pass through."""
        if values is None or type(values) in (bool, int, float, complex):
            return values
        return self.send(np.asarray(values, dtype=dtype))

    def result_dtype(self, dtype, operands):
        """`dtype` from the table, where MLX keeps int64 operands wide and has no complex128."""
        if dtype == "int32" and any(a is not None and a.dtype == "int64" for a in operands):
            return "int64" if "int64" in self.dtypes else dtype
        return "complex64" if dtype == "complex128" and dtype not in self.dtypes else dtype

    def to_numpy(self, array):
        assert isinstance(array, self.array_type), f"{type(array)} is not a {self.library} array"
        return self.fetch(array)


def _numpy():
    return Library("numpy", "numpy", np.ndarray, lambda a: a, lambda a: a)


def _torch(device="cpu"):
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU")

    def send(array):
        if not array.flags.writeable or any(stride < 0 for stride in array.strides):
            array = array.copy()
        if array.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
        return torch.from_numpy(array).to(device)

    def fetch(tensor):
        assert tensor.device.type == device
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy(force=True)

    return Library(
        "torch" if device == "cpu" else "torch-cuda",
        "torch",
        torch.Tensor,
        send,
        fetch,
        default_floating="float32",
        multiplies_integers=device == "cpu",
    )


def _cupy():
    import cupy

    if not cupy.cuda.is_available():
        raise RuntimeError("CuPy finds no GPU")
    return Library("cupy", "cupy", cupy.ndarray, cupy.asarray, cupy.asnumpy)


def _jax():
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    dtypes = tuple(name for name in EVERY if name not in ("int64", "float64", "complex128"))
    return Library(
        "jax", "jax", jax.Array, jax.numpy.asarray, np.asarray, dtypes, "int32", "float32"
    )


def _dask():
    import dask.array as da

    def send(array):
        # Two chunks on every axis, so that no test passes only because there is one block.
        return da.from_array(array, chunks=tuple(max(-(-n // 2), 1) for n in array.shape))

    return Library(
        "dask", "dask", da.Array, send, lambda a: np.asarray(a.compute(scheduler="sync"))
    )


def _mlx():
    import mlx.core as mx

    def send(array):
        name = "bool_" if array.dtype == bool else array.dtype.name
        host = np.array(array, "float32" if name == "bfloat16" else None, order="C")
        return mx.array(host, dtype=getattr(mx, name, mx.complex64))

    def fetch(array):
        if array.dtype == mx.bfloat16:
            return np.array(array.astype(mx.float32)).astype(ml_dtypes.bfloat16)
        return np.array(array)

    mx.set_default_device(mx.cpu)  # its GPUs have no float64
    dtypes = tuple(name for name in EVERY if name != "complex128")
    return Library("mlx", "mlx", mx.array, send, fetch, dtypes, "int32", "float32")


def _strict():
    import array_api_strict as strict

    # Off the default device, an array that the package makes in the wrong place is an error.
    device = strict.Device("device1")

    def fetch(array):
        assert array.device == device
        return np.from_dlpack(strict.asarray(array, device=strict.Device("CPU_DEVICE"), copy=True))

    def send(array):
        return strict.asarray(array, device=device)

    return Library("strict", "array_api_strict", type(strict.zeros(0)), send, fetch, STANDARD)


BACKENDS = {
    "numpy": _numpy,
    "torch": _torch,
    "torch-cuda": lambda: _torch("cuda"),
    "cupy": _cupy,
    "cupy-simulated": lambda: replace(_cupy(), simulated=True),  # conftest.py starts the simulator
    "jax": _jax,
    "dask": _dask,
    "mlx": _mlx,
    "strict": _strict,
}


def load(name):
    return BACKENDS[name]()
