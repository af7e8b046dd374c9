// Python arguments as checked views. An array is an object with the buffer protocol; or, if the
// caller vouches for its memory, a tensor or a tuple that starts with (address, shape, strides in
// elements).
#pragma once

#include "ops/prepared/packed_shape.hpp"
#include "python/descriptions.hpp"

namespace xplinear {
namespace {

inline bool parse_integer(PyObject* object, Index& value) {
  value = PyLong_AsLongLong(object);
  return value != -1 || !PyErr_Occurred();
}

// What a function does with an array. A program's memory may have any type and strides.
enum class Role {
  operand,
  optional_operand,
  mask,
  result,
  optional_result,
  memory,
  written_memory
};

class Argument {
 public:
  View view;

  Argument() = default;
  Argument(const Argument&) = delete;
  // No destructor: at interpreter exit a daemon thread is unwound without the GIL.
  void release() {
    if (has_buffer_) PyBuffer_Release(&buffer_);
  }

  // None is absent, and an optional operand may be a number, which is a 0-D float64. A tensor may
  // be `described` already.
  XPLINEAR_INLINE bool parse(PyObject* object, Type type, Role role,
                             const Description* described = nullptr) {
    view.type = type;
    view.shape.ndim = 0;
    view.data = nullptr;
    if (object == Py_None)
      return require(role != Role::operand && role != Role::result, "a required array is None");
    if (role == Role::optional_result) role = Role::result;
    const bool is_written = role == Role::result || role == Role::written_memory;
    if (role == Role::mask ? type != Type::boolean
                           : role < Role::memory && !kTypes[static_cast<int>(type)].is_floating)
      return refuse("a mask must be bool, and every other array floating");
    const Index size = size_of(type);
    if (is_numpy_array(object)) {
      if (!parse_buffer(object, size, is_written)) return false;
    } else if (PyTuple_Check(object)) {
      if (!parse_tuple(object, size)) return false;
    } else if (Description tensor; is_tensor(object)) {
      if (!require(described || describe_tensor(object, tensor),
                   "a tensor is not dense, or not on the CPU") ||
          !parse_description(described ? *described : tensor, size, false))
        return false;
    } else if (role != Role::optional_operand || PyObject_CheckBuffer(object)) {
      if (!parse_buffer(object, size, is_written)) return false;
    } else {
      return parse_number(object);
    }
    return role != Role::result ||
           require(is_empty() || (has_c_strides(view, size) && is_aligned(size)),
                   "the result must be C-contiguous and aligned");
  }

  // Sets all of the view but its type.
  XPLINEAR_INLINE bool parse_buffer(PyObject* object, Index item_bytes, bool is_written) {
    is_buffer_ = true;
    if (is_numpy_array(object)) {
      if (const Description array = describe_numpy(object); array.item_bytes > 0)
        return parse_description(array, item_bytes, is_written);
    }
    // The format is not asked for, since bfloat16 has none.
    if (PyObject_GetBuffer(object, &buffer_, PyBUF_STRIDES | (is_written ? PyBUF_WRITABLE : 0)) !=
        0)
      return false;
    has_buffer_ = true;
    if (buffer_.itemsize != item_bytes) return refuse("an array does not have the stated dtype");
    if (buffer_.ndim > kMostAxes) return refuse("an array has more than 64 axes");
    view.shape.ndim = buffer_.ndim;
    Index elements = 1;
    for (int axis = buffer_.ndim - 1; axis >= 0; --axis) {
      // ctypes gives no strides.
      const Index stride = buffer_.strides ? buffer_.strides[axis] : elements * item_bytes;
      if (!set_axis(axis, buffer_.shape[axis], stride, elements)) return false;
    }
    return set_address(buffer_.buf);
  }

  bool has_buffer() const { return is_buffer_; }
  bool is_empty() const { return is_empty_; }
  bool is_aligned(Index bytes) const {
    return (reinterpret_cast<std::uintptr_t>(view.data) & (bytes - 1)) == 0;
  }

 private:
  bool parse_number(PyObject* object) {
    number_ = PyFloat_AsDouble(object);
    view.data = reinterpret_cast<char*>(&number_);
    view.type = Type::f64;
    return !PyErr_Occurred();
  }

  XPLINEAR_INLINE bool parse_description(const Description& array, Index item_bytes,
                                         bool is_written) {
    if (array.item_bytes != item_bytes) return refuse("an array does not have the stated dtype");
    if (array.ndim > kMostAxes) return refuse("an array has more than 64 axes");
    if (is_written && !array.is_writable) return refuse("the result is read-only");
    view.shape.ndim = array.ndim;
    Index elements = 1;
    for (int axis = 0; axis < array.ndim; ++axis)
      if (!set_axis(axis, array.shape[axis], array.strides[axis] * array.stride_unit, elements))
        return false;
    return set_address(array.data);
  }

  XPLINEAR_ONE_COPY bool parse_tuple(PyObject* tuple, Index item_bytes) {
    const char* const malformed = "a tuple must start with (address, shape, strides)";
    if (PyTuple_Size(tuple) < 3) return refuse(malformed);
    PyObject *shape = PyTuple_GetItem(tuple, 1), *strides = PyTuple_GetItem(tuple, 2);
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides)) return refuse(malformed);
    const Py_ssize_t ndim = PyTuple_Size(shape);
    if (PyTuple_Size(strides) != ndim) return refuse(malformed);
    if (ndim > kMostAxes) return refuse("an array has more than 64 axes");
    view.shape.ndim = static_cast<int>(ndim);
    Index elements = 1, length, stride;
    for (int axis = 0; axis < ndim; ++axis) {
      if (!parse_integer(PyTuple_GetItem(shape, axis), length) ||
          !parse_integer(PyTuple_GetItem(strides, axis), stride) ||
          !require(!__builtin_mul_overflow(stride, item_bytes, &stride), "a stride is too long") ||
          !set_axis(axis, length, stride, elements))
        return false;
    }
    void* address = PyLong_AsVoidPtr(PyTuple_GetItem(tuple, 0));
    return (address || !PyErr_Occurred()) && set_address(address);
  }

  // `elements` is the product of the lengths so far, but for zeros.
  XPLINEAR_INLINE bool set_axis(int axis, Index length, Index stride, Index& elements) {
    view.shape.length[axis] = length, view.stride[axis] = stride;
    if (length == 0) return is_empty_ = true;
    return require(length > 0 && !__builtin_mul_overflow(elements, length, &elements) &&
                       elements <= kMostElements,
                   "an array has an impossible shape");
  }

  XPLINEAR_INLINE bool set_address(void* address) {
    // An empty array may have no address, but is not absent.
    view.data = static_cast<char*>(address ? address : &number_);
    return require(address || is_empty(), "an array has no address");
  }

  Py_buffer buffer_;
  bool is_buffer_ = false, has_buffer_ = false;
  bool is_empty_ = false;
  double number_;
};

}  // namespace
}  // namespace xplinear
