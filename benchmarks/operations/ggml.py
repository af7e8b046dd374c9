"""ggml's products, from the libraries that llama-cpp-python builds for the CPU at hand."""

import ctypes
import functools
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..harness import machine
from ..harness.comparison import Call
from ..harness.formulas import Array
from ..harness.libraries import Library
from .quantized_cases import Quantized

_POINTER, _SIZE, _INT, _LONG = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int64


class _ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", _SIZE), ("memory", _POINTER), ("leaves_tensors_empty", ctypes.c_bool))


# The result's type, then the arguments'.
_SIGNATURES: dict[str, list[Any]] = {
    "init": [_POINTER, _ContextOptions],
    "new_tensor_2d": [_POINTER, _POINTER, _INT, _LONG, _LONG],
    "mul_mat": [_POINTER] * 4,
    "new_graph": [_POINTER] * 2,
    "get_data": [_POINTER] * 2,
    "build_forward_expand": [None, _POINTER, _POINTER],
    "backend_cpu_init": [_POINTER],
    "backend_cpu_buffer_type": [_POINTER],
    "backend_cpu_set_n_threads": [None, _POINTER, _INT],
    "backend_get_device": [_POINTER] * 2,
    "backend_dev_backend_reg": [_POINTER] * 2,
    "backend_reg_get_proc_address": [_POINTER, _POINTER, ctypes.c_char_p],
    "backend_alloc_ctx_tensors_from_buft": [_POINTER] * 3,
    "backend_supports_op": [ctypes.c_bool, _POINTER, _POINTER],
    "backend_buffer_free": [None, _POINTER],
    "backend_tensor_set": [None, _POINTER, _POINTER, _SIZE, _SIZE],
    "backend_graph_compute": [_INT, _POINTER, _POINTER],
    "log_set": [None, _POINTER, _POINTER],
}
_SILENT = ctypes.CFUNCTYPE(None, _INT, _POINTER, _POINTER)(lambda *_: None)
_buffers: list[int] = []  # of the last case, which the next one frees


@functools.cache
def _ggml() -> Any:
    package = importlib.util.find_spec("llama_cpp")
    if package is None or not package.submodule_search_locations:
        raise ModuleNotFoundError("ggml comes with llama-cpp-python: build it with pip")
    library = ctypes.CDLL(str(Path(package.submodule_search_locations[0], "lib/libggml.so")))
    ggml = SimpleNamespace(**{name: getattr(library, f"ggml_{name}") for name in _SIGNATURES})
    for name, function in vars(ggml).items():
        function.restype, *arguments = _SIGNATURES[name]
        function.argtypes = arguments
    ggml.log_set(_SILENT, None)
    ggml.backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(ggml.backend, machine.THREADS)
    return ggml


def _repacking_buffer_types(ggml: Any) -> Iterator[int]:
    """In the order in which llama.cpp tries them."""
    device = ggml.backend_get_device(ggml.backend)
    registry = ggml.backend_dev_backend_reg(device)
    address = ggml.backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    types = ctypes.CFUNCTYPE(ctypes.POINTER(_POINTER), _POINTER)(address)(device)
    return itertools.takewhile(bool, (types[i] for i in itertools.count()))


def _products(case: Quantized, X: Array, blocks: Array, buffer_type: int) -> Call | None:
    """One graph with every layer's product; None if this kind of buffer cannot hold them."""
    import gguf

    ggml, types = _ggml(), gguf.GGMLQuantizationType
    while _buffers:
        ggml.backend_buffer_free(_buffers.pop())
    held, work = (ggml.init(_ContextOptions(1 << 22, None, True)) for _ in range(2))
    layers = [
        ggml.new_tensor_2d(held, types[case.kind], case.n, case.m) for _ in range(case.layers)
    ]
    inputs = ggml.new_tensor_2d(work, types.F32, case.n, case.rows)
    results = [ggml.mul_mat(work, layer, inputs) for layer in layers]
    for context, kind in (held, buffer_type), (work, ggml.backend_cpu_buffer_type()):
        _buffers.append(ggml.backend_alloc_ctx_tensors_from_buft(context, kind))
    if not ggml.backend_supports_op(ggml.backend, results[0]):
        return None
    graph = ggml.new_graph(work)
    ggml.backend_tensor_set(inputs, X.ctypes.data, 0, X.nbytes)
    for layer, result in zip(layers, results, strict=True):
        ggml.backend_tensor_set(layer, blocks.ctypes.data, 0, blocks.nbytes)
        ggml.build_forward_expand(graph, result)
    first = ctypes.cast(ggml.get_data(results[0]), ctypes.POINTER(ctypes.c_float))
    Y = np.ctypeslib.as_array(first, (case.rows, case.m))
    return lambda: (ggml.backend_graph_compute(ggml.backend, graph), Y)[1]


def plain(case: Quantized, library: Library, X: Array, blocks: Array) -> Call:
    call = _products(case, X, blocks, _ggml().backend_cpu_buffer_type())
    assert call is not None
    return call


def repacked(case: Quantized, library: Library, X: Array, blocks: Array) -> Call:
    """Plain too, for a type that ggml does not repack on this CPU."""
    calls = (_products(case, X, blocks, kind) for kind in _repacking_buffer_types(_ggml()))
    return next(filter(None, calls), None) or plain(case, library, X, blocks)
