"""cuBLAS's matrix products, by NumPy: C = alpha op(A) op(B) + beta C, all in column-major order."""

import ctypes
from ctypes import POINTER, c_int, c_longlong, c_size_t
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from nvmath.bindings import cycublas

from . import device
from .activity import Product, note
from .errors import DeviceError, NotSimulatedError
from .hooks import Api, new_handle
from .runtime import Address, HandleOut, IntOut, Stream

_VERSION = 120901
# By their numbers in cudaDataType.
_DTYPES = {0: "float32", 1: "float64", 2: "float16", 4: "complex64", 5: "complex128"}
_DTYPES[14] = ml_dtypes.bfloat16
_BY_INITIAL = {"S": 0, "D": 1, "C": 4, "Z": 5}
# Sums in float32 or float64, in cudaDataType and cublasComputeType. Not in half precision or TF32.
_FULL_PRECISION = {0, 1, 4, 5, 68, 70}
_AS_IT_IS, _CONJUGATED = 0, 2  # in cublasOperation_t; 1 is transposed

Handle, Addresses = c_size_t, POINTER(Address)
_streams = {}

api = Api(cycublas)
api.set_native("cublasDestroy", device.native.simulator_succeed)


@api.implements("cublasCreate")
def create(handle: HandleOut):
    handle[0] = new_handle()


@api.implements("cublasGetVersion")
def get_version(handle: Handle, version: IntOut):
    version[0] = _VERSION


@api.implements("cublasSetStream")
def set_stream(handle: Handle, stream: Stream):
    _streams[handle] = stream


@dataclass(frozen=True)
class Matrices:
    """One operand of a batch of products."""

    addresses: list[int]
    dtype: np.dtype
    leading: int  # elements from one column to the next

    def view(self, index, rows, columns, operation=_AS_IT_IS):
        """The matrix that has this shape after `operation`."""
        if operation != _AS_IT_IS:
            stored = self.view(index, columns, rows)
            return stored.T.conj() if operation == _CONJUGATED else stored.T
        if self.leading < max(rows, 1):
            raise DeviceError(f"a leading dimension of {self.leading} for {rows} rows")
        if not rows * columns:
            return np.empty((rows, columns), self.dtype)
        address, size = self.addresses[index], self.dtype.itemsize
        nbytes = (self.leading * (columns - 1) + rows) * size
        if device.owner(address, nbytes) != device.current():
            raise DeviceError("a matrix does not lie in one allocation of the current device")
        strides = size, self.leading * size
        return np.ndarray((rows, columns), self.dtype, _memory(address, nbytes), strides=strides)


def _memory(address, nbytes):
    return (ctypes.c_char * nbytes).from_address(address)


def _strided(first, data_type, leading, stride=0, count=1):
    dtype = np.dtype(_DTYPES[data_type])
    addresses = [first + index * stride * dtype.itemsize for index in range(count)]
    return Matrices(addresses, dtype, leading)


def _listed(addresses, data_type, leading, count):
    return Matrices(addresses[:count], np.dtype(_DTYPES[data_type]), leading)


def _multiply(handle, operations, sizes, factors, A, B, C, compute_type):
    widens = A.dtype.itemsize == 2 and C.dtype == "float32"
    if (
        A.dtype != B.dtype
        or not (widens or A.dtype == C.dtype)
        or compute_type not in _FULL_PRECISION
    ):
        dtypes = ", ".join(str(operand.dtype) for operand in (A, B, C))
        raise NotSimulatedError(f"a product of {dtypes} with compute type {compute_type}")
    (m, n, k), work = sizes, np.dtype("float32") if C.dtype.itemsize == 2 else C.dtype
    alpha, beta = (np.frombuffer(_memory(factor, work.itemsize), work)[0] for factor in factors)
    for index in range(len(C.addresses)):
        left, right = A.view(index, m, k, operations[0]), B.view(index, k, n, operations[1])
        result = C.view(index, m, n)
        with np.errstate(all="ignore"):
            total = left.astype(work, copy=False) @ right.astype(work, copy=False)
            total = total if alpha == 1 else alpha * total  # a complex 1 times infinity is NaN
            result[...] = total + beta * result.astype(work) if beta else total
    operands, stream = (A.addresses[0], B.addresses[0]), _streams.get(handle, 0)
    note("products", Product(A.dtype.name, len(C.addresses), operands, device.current(), stream))


# The parameters are cuBLAS's, a line for each operand.
# fmt: off
@api.implements("cublasGemmEx")
def gemm(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Address,
    a: Address, a_type: c_int, lda: c_int,
    b: Address, b_type: c_int, ldb: c_int, beta: Address,
    c: Address, c_type: c_int, ldc: c_int,
    compute_type: c_int,
):
    A, B, C = _strided(a, a_type, lda), _strided(b, b_type, ldb), _strided(c, c_type, ldc)
    _multiply(handle, (op_a, op_b), (m, n, k), (alpha, beta), A, B, C, compute_type)


@api.implements("cublasGemmStridedBatchedEx")
def gemm_strided_batch(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Address,
    a: Address, a_type: c_int, lda: c_int, a_stride: c_longlong,
    b: Address, b_type: c_int, ldb: c_int, b_stride: c_longlong, beta: Address,
    c: Address, c_type: c_int, ldc: c_int, c_stride: c_longlong,
    count: c_int, compute_type: c_int,
):
    A = _strided(a, a_type, lda, a_stride, count)
    B = _strided(b, b_type, ldb, b_stride, count)
    C = _strided(c, c_type, ldc, c_stride, count)
    _multiply(handle, (op_a, op_b), (m, n, k), (alpha, beta), A, B, C, compute_type)


@api.implements("cublasGemmBatchedEx")
def gemm_listed_batch(
    handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Address,
    a: Addresses, a_type: c_int, lda: c_int,
    b: Addresses, b_type: c_int, ldb: c_int, beta: Address,
    c: Addresses, c_type: c_int, ldc: c_int,
    count: c_int, compute_type: c_int,
):
    A = _listed(a, a_type, lda, count)
    B = _listed(b, b_type, ldb, count)
    C = _listed(c, c_type, ldc, count)
    _multiply(handle, (op_a, op_b), (m, n, k), (alpha, beta), A, B, C, compute_type)


def _implement_typed_batches(initial, data_type):
    @api.implements(f"cublas{initial}gemmBatched")
    def typed_listed_batch(
        handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Address,
        a: Addresses, lda: c_int,
        b: Addresses, ldb: c_int, beta: Address,
        c: Addresses, ldc: c_int,
        count: c_int,
    ):
        A = _listed(a, data_type, lda, count)
        B = _listed(b, data_type, ldb, count)
        C = _listed(c, data_type, ldc, count)
        _multiply(handle, (op_a, op_b), (m, n, k), (alpha, beta), A, B, C, data_type)

    @api.implements(f"cublas{initial}gemmStridedBatched")
    def typed_strided_batch(
        handle: Handle, op_a: c_int, op_b: c_int, m: c_int, n: c_int, k: c_int, alpha: Address,
        a: Address, lda: c_int, a_stride: c_longlong,
        b: Address, ldb: c_int, b_stride: c_longlong, beta: Address,
        c: Address, ldc: c_int, c_stride: c_longlong,
        count: c_int,
    ):
        A = _strided(a, data_type, lda, a_stride, count)
        B = _strided(b, data_type, ldb, b_stride, count)
        C = _strided(c, data_type, ldc, c_stride, count)
        _multiply(handle, (op_a, op_b), (m, n, k), (alpha, beta), A, B, C, data_type)
# fmt: on


for _initial, _data_type in _BY_INITIAL.items():
    _implement_typed_batches(_initial, _data_type)
