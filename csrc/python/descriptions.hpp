// Arrays that describe themselves with no Python call: NumPy's through the fields that its ABI
// fixes, and tensors through DLPack's C exchange table. The buffer protocol takes five times as
// long, which is more than a tiny product does.
#pragma once

#include <cstring>

#include "python/errors.hpp"
#include "runtime/types.hpp"

namespace xplinear {
namespace {

struct NumPyDtype {
  PyObject_HEAD PyTypeObject* scalar_type;
  char kind, code, byte_order, unused;
  int number;
};

struct NumPyArray {
  PyObject_HEAD char* data;
  int ndim;
  Py_ssize_t *shape, *strides;
  PyObject* base;
  NumPyDtype* dtype;
  int flags;
};
constexpr int kNumPyWriteable = 0x400;

struct DLTensor {
  char* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};
constexpr std::int32_t kDLCpu = 1;

struct DLPackExchange {
  std::uint32_t major, minor;
  void *earlier_version, *allocate, *to_managed, *from_managed;
  int (*describe)(void* object, DLTensor*);
};

// Python names the types, once: nothing here imports a library.
struct {
  PyTypeObject* numpy_array;
  PyTypeObject* tensor_types[2];
  int (*describe_tensor)(void* object, DLTensor*);
} known;

struct Description {
  char* data;
  int ndim;
  const Index *shape, *strides;
  Index stride_unit;   // in bytes
  Index item_bytes;    // 0 for a dtype that only the buffer protocol can size
  std::int32_t dtype;  // equal for equal dtypes of one library, and only then
  bool is_writable;
};
static_assert(sizeof(Py_ssize_t) == sizeof(Index));

inline bool is_numpy_array(PyObject* object) { return Py_TYPE(object) == known.numpy_array; }

inline bool is_tensor(PyObject* object) {
  return Py_TYPE(object) == known.tensor_types[0] || Py_TYPE(object) == known.tensor_types[1];
}

inline Description describe_numpy(PyObject* object) {
  const auto& array = *reinterpret_cast<NumPyArray*>(object);
  const NumPyDtype& dtype = *array.dtype;
  const bool is_swapped = dtype.byte_order == '>';
  const char code = dtype.number < 256 && !is_swapped ? dtype.code : 0;  // beyond, a user's dtype
  return {array.data,
          array.ndim,
          reinterpret_cast<const Index*>(array.shape),
          reinterpret_cast<const Index*>(array.strides),
          1,
          code == 'f'                  ? 4
          : code == 'd'                ? 8
          : code == 'e'                ? 2
          : code == 'B' || code == '?' ? 1
                                       : 0,
          2 * dtype.number + is_swapped,
          (array.flags & kNumPyWriteable) != 0};
}

// False, with no exception set, unless it is a dense tensor on the CPU.
inline bool describe_tensor(PyObject* object, Description& description) {
  DLTensor tensor;
  if (known.describe_tensor(object, &tensor) != 0) return PyErr_Clear(), false;
  description = {tensor.data ? tensor.data + tensor.byte_offset : nullptr,
                 tensor.ndim,
                 tensor.shape,
                 tensor.strides,
                 tensor.bits / 8,
                 tensor.bits / 8,
                 -1 - (tensor.code << 8 | tensor.bits),
                 true};
  return tensor.device_type == kDLCpu && tensor.lanes == 1 && (tensor.strides || !tensor.ndim);
}

PyObject* know_numpy(PyObject*, PyObject* type) {
  const bool is_ndarray = PyType_Check(type) && [&] {
    PyObject* name = PyType_GetName(reinterpret_cast<PyTypeObject*>(type));
    const bool matches = name && PyUnicode_CompareWithASCIIString(name, "ndarray") == 0;
    Py_XDECREF(name);
    return matches;
  }();
  if (!require(is_ndarray, "the type is not numpy.ndarray")) return nullptr;
  known.numpy_array = reinterpret_cast<PyTypeObject*>(Py_NewRef(type));
  return Py_NewRef(Py_None);
}

// False, with no exception set, for a table of a version that is laid out otherwise.
bool know_tensor_types(PyObject* types, PyObject* capsule) {
  const auto* table =
      static_cast<const DLPackExchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!table) return PyErr_Clear(), false;
  if (table->major != 1 || !table->describe) return false;
  known.describe_tensor = table->describe;
  for (int i = 0; i < 2 && i < PyTuple_Size(types); ++i)
    known.tensor_types[i] = reinterpret_cast<PyTypeObject*>(Py_NewRef(PyTuple_GetItem(types, i)));
  return true;
}

}  // namespace
}  // namespace xplinear
