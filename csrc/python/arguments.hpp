// Python arguments as checked views. An array is an object with the buffer protocol; or, if the
// caller vouches for its memory, a tensor or a tuple that starts with (address, shape, strides in
// elements).
#pragma once

#include "python/descriptions.hpp"
#include "runtime/views.hpp"

namespace xplinear {
namespace {

inline bool parse_integer(PyObject* object, Index& value) {
  value = PyLong_AsLongLong(object);
  return value != -1 || !PyErr_Occurred();
}

inline bool is_c_contiguous(const View& view, Index item_bytes) {
  if (product_of(view.shape, 0, view.shape.ndim) == 0) return true;
  for (int axis = view.shape.ndim - 1; axis >= 0; item_bytes *= view.shape.length[axis--])
    if (view.shape.length[axis] > 1 && view.stride[axis] != item_bytes) return false;
  return true;
}

// What a function does with an array.
enum class Role { operand, optional_operand, mask, result };

class Argument {
 public:
  View view;

  Argument() = default;
  Argument(const Argument&) = delete;
  // No destructor: at interpreter exit a daemon thread is unwound without the GIL.
  void release() {
    if (has_buffer_) PyBuffer_Release(&buffer_);
  }

  // None is absent, and an optional operand may be a number, which is a 0-D float64.
  bool parse(PyObject* object, Type type, Role role) {
    view.type = type;
    view.shape.ndim = 0;
    view.data = nullptr;
    if (object == Py_None)
      return require(role == Role::optional_operand || role == Role::mask,
                     "a required array is None");
    if (role == Role::mask ? type != Type::boolean : !kTypes[static_cast<int>(type)].is_floating)
      return refuse("a mask must be bool, and every other array floating");
    const Index size = size_of(type);
    if (is_numpy_array(object)) {
      if (!parse_buffer(object, size, role == Role::result)) return false;
    } else if (PyTuple_Check(object)) {
      if (!parse_tuple(object, size)) return false;
    } else if (Description tensor; is_tensor(object)) {
      if (!require(describe_tensor(object, tensor), "a tensor is not dense, or not on the CPU") ||
          !parse_description(tensor, size, false))
        return false;
    } else if (role != Role::optional_operand || PyObject_CheckBuffer(object)) {
      if (!parse_buffer(object, size, role == Role::result)) return false;
    } else {
      return parse_number(object);
    }
    return role != Role::result ||
           require(is_c_contiguous(view, size) && (is_aligned(size) || is_empty()),
                   "the result must be C-contiguous and aligned");
  }

  // Sets all of the view but its type.
  bool parse_buffer(PyObject* object, Index item_bytes, bool is_written) {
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
    for (int axis = 0; axis < buffer_.ndim; ++axis) view.shape.length[axis] = buffer_.shape[axis];
    if (!accept(buffer_.buf)) return false;
    // ctypes gives no strides.
    for (int axis = buffer_.ndim - 1; axis >= 0; item_bytes *= buffer_.shape[axis--])
      view.stride[axis] = buffer_.strides ? buffer_.strides[axis] : item_bytes;
    return true;
  }

  bool has_buffer() const { return is_buffer_; }
  bool is_empty() const { return elements_ == 0; }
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

  bool parse_description(const Description& array, Index item_bytes, bool is_written) {
    if (array.item_bytes != item_bytes) return refuse("an array does not have the stated dtype");
    if (array.ndim > kMostAxes) return refuse("an array has more than 64 axes");
    if (is_written && !array.is_writable) return refuse("the result is read-only");
    view.shape.ndim = array.ndim;
    for (int axis = 0; axis < array.ndim; ++axis) {
      view.shape.length[axis] = array.shape[axis];
      view.stride[axis] = array.strides[axis] * array.stride_unit;
    }
    return accept(array.data);
  }

  bool parse_tuple(PyObject* tuple, Index item_bytes) {
    const char* const malformed = "a tuple must start with (address, shape, strides)";
    if (PyTuple_Size(tuple) < 3) return refuse(malformed);
    PyObject *shape = PyTuple_GetItem(tuple, 1), *strides = PyTuple_GetItem(tuple, 2);
    if (!PyTuple_Check(shape) || !PyTuple_Check(strides)) return refuse(malformed);
    const Py_ssize_t ndim = PyTuple_Size(shape);
    if (PyTuple_Size(strides) != ndim) return refuse(malformed);
    if (ndim > kMostAxes) return refuse("an array has more than 64 axes");
    view.shape.ndim = static_cast<int>(ndim);
    for (Py_ssize_t axis = 0; axis < ndim; ++axis) {
      Index stride;
      if (!parse_integer(PyTuple_GetItem(shape, axis), view.shape.length[axis]) ||
          !parse_integer(PyTuple_GetItem(strides, axis), stride))
        return false;
      if (__builtin_mul_overflow(stride, item_bytes, &view.stride[axis]))
        return refuse("a stride is too long");
    }
    void* address = PyLong_AsVoidPtr(PyTuple_GetItem(tuple, 0));
    return (address || !PyErr_Occurred()) && accept(address);
  }

  // Checks the shape, and takes the address.
  bool accept(void* address) {
    Index bound = elements_ = 1;
    for (int axis = 0; axis < view.shape.ndim; ++axis) {
      const Index length = view.shape.length[axis];
      if (length < 0 || __builtin_mul_overflow(bound, larger(length, 1), &bound) ||
          bound > kMostElements)
        return refuse("an array has an impossible shape");
      elements_ *= length;
    }
    // An empty array may have no address, but is not absent.
    view.data = static_cast<char*>(address ? address : &number_);
    return require(address || is_empty(), "an array has no address");
  }

  Py_buffer buffer_;
  bool is_buffer_ = false, has_buffer_ = false;
  Index elements_ = 1;
  double number_;
};

}  // namespace
}  // namespace xplinear
