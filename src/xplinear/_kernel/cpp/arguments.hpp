// Python arguments as views. An array is an object with the buffer protocol, or a tuple that
// starts with (address, shape, strides in elements).
#pragma once

#include <Python.h>

#include "views.hpp"

namespace xplinear {

class Argument {
 public:
  View view;

  Argument() = default;
  Argument(const Argument&) = delete;
  // No destructor: at interpreter exit a daemon thread is unwound without the GIL.
  void release() {
    if (has_buffer_) PyBuffer_Release(&buffer_);
  }

  // False, with an exception set, on failure. None is absent, and a number is a 0-D float64.
  bool parse(PyObject* object, Type type, bool is_result) {
    view.type = type;
    view.shape.ndim = 0;
    view.data = nullptr;
    if (object == Py_None) return true;
    if (PyTuple_Check(object)) return parse_tuple(object);
    if (!PyObject_CheckBuffer(object)) {
      number_ = PyFloat_AsDouble(object);
      view.data = reinterpret_cast<char*>(&number_);
      view.type = Type::f64;
      return !PyErr_Occurred();
    }
    // The format is not asked for, since bfloat16 has none.
    const int flags = is_result ? PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE : PyBUF_STRIDES;
    if (PyObject_GetBuffer(object, &buffer_, flags) != 0) return false;
    has_buffer_ = true;
    if (buffer_.itemsize != size_of(type)) return refuse("an array does not have the stated dtype");
    view.data = static_cast<char*>(buffer_.buf);
    view.shape.ndim = buffer_.ndim;
    for (int axis = 0; axis < buffer_.ndim; ++axis) {
      view.shape.length[axis] = buffer_.shape[axis];
      view.stride[axis] = buffer_.strides[axis];
    }
    return true;
  }

  bool has_buffer() const { return has_buffer_; }

  static bool refuse(const char* problem) {
    PyErr_Format(PyExc_ValueError, "The kernel cannot take this call: %s.", problem);
    return false;
  }

 private:
  bool parse_tuple(PyObject* tuple) {
    PyObject* strides = PyTuple_GetItem(tuple, 2);
    if (!strides) return false;
    PyObject* shape = PyTuple_GetItem(tuple, 1);
    const Py_ssize_t ndim = PyTuple_Size(shape);
    if (ndim < 0 || ndim > kMostAxes || PyTuple_Size(strides) != ndim)
      return refuse("an array has more than 64 axes");
    view.data = static_cast<char*>(PyLong_AsVoidPtr(PyTuple_GetItem(tuple, 0)));
    // An empty array may have no address, but is not absent.
    if (!view.data) view.data = reinterpret_cast<char*>(&number_);
    view.shape.ndim = static_cast<int>(ndim);
    for (Py_ssize_t axis = 0; axis < ndim; ++axis) {
      view.shape.length[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
      view.stride[axis] = PyLong_AsLongLong(PyTuple_GetItem(strides, axis)) * size_of(view.type);
    }
    return !PyErr_Occurred();
  }

  Py_buffer buffer_;
  bool has_buffer_ = false;
  double number_;
};

}  // namespace xplinear
