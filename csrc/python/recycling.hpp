// numpy.empty, with a large array's memory from a `Recycler`. NumPy's allocator interface (NEP 49)
// leaves it an ordinary array that owns its data.
#pragma once

#include "python/arguments.hpp"
#include "runtime/recycling.hpp"

namespace xplinear {
namespace {

// Positions in NumPy's C table, and its PyDataMem_Handler, in version 2 of its ABI.
enum NumpyEntry { kAbiVersion = 0, kSetHandler = 304, kGetHandler, kDefaultHandler };
struct NumpyHandler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*allocate)(void*, std::size_t);
  void* (*allocate_zeros)(void*, std::size_t, std::size_t);
  void* (*reallocate)(void*, void*, std::size_t);
  void (*release)(void*, void*, std::size_t);
};

Recycler& recycler = *new Recycler;  // never destroyed, since arrays may be freed at exit
NumpyHandler recycling_handler = {
    "xplinear",
    1,
    nullptr,
    [](void*, std::size_t bytes) { return recycler.allocate(bytes); },
    [](void*, std::size_t count, std::size_t size) -> void* {
      std::size_t bytes;
      void* data = __builtin_mul_overflow(count, size, &bytes) ? nullptr : recycler.allocate(bytes);
      return data ? std::memset(data, 0, bytes) : nullptr;
    },
    [](void*, void* data, std::size_t bytes) { return recycler.reallocate(data, bytes); },
    [](void*, void* data, std::size_t) { recycler.release(data); },
};

enum RecyclingField { kNumpyEmpty, kNumpyTable, kHandler };

bool is_worth_recycling(PyObject* shape) {
  double elements = 1;
  for (Py_ssize_t axis = 0; PyTuple_Check(shape) && axis < PyTuple_Size(shape); ++axis)
    elements *= PyLong_AsDouble(PyTuple_GetItem(shape, axis));
  // NumPy will say what is wrong with the shape.
  if (PyErr_Occurred()) return PyErr_Clear(), false;
  return elements >= 1 << 14;
}

PyObject* recycled_empty(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 2, 2)) return nullptr;
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  const auto empty = [&] {
    return PyObject_CallFunctionObjArgs(field(kNumpyEmpty), args[0], args[1], nullptr);
  };
  if (!is_worth_recycling(args[0])) return empty();
  void** table = static_cast<void**>(PyCapsule_GetPointer(field(kNumpyTable), nullptr));
  const auto use = [&](PyObject* handler) {
    PyObject* last = reinterpret_cast<PyObject* (*)(PyObject*)>(table[kSetHandler])(handler);
    Py_XDECREF(last);
    return last != nullptr;
  };
  PyObject* usual = *static_cast<PyObject**>(table[kDefaultHandler]);
  PyObject* current = reinterpret_cast<PyObject* (*)()>(table[kGetHandler])();
  if (!current) return nullptr;
  const bool is_applications_own = current != usual;
  Py_DECREF(current);
  if (is_applications_own) return empty();
  if (!use(field(kHandler))) return nullptr;
  PyObject *array = empty(), *type, *error, *trace;
  PyErr_Fetch(&type, &error, &trace);
  if (!use(usual)) Py_CLEAR(array);
  if (type) PyErr_Restore(type, error, trace);
  return array;
}

PyObject* bind_recycling(PyObject*, PyObject* const* args, Py_ssize_t count) {
  static PyMethodDef method = {
      "empty", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(recycled_empty)),
      METH_FASTCALL, nullptr};
  if (!has_arguments(count, 2, 2)) return nullptr;
  void** table = static_cast<void**>(PyCapsule_GetPointer(args[kNumpyTable], nullptr));
  if (!table) return nullptr;
  if (reinterpret_cast<unsigned (*)()>(table[kAbiVersion])() >> 24 != 2)
    return Py_NewRef(args[kNumpyEmpty]);
  PyObject* bound = Py_BuildValue("OON", args[kNumpyEmpty], args[kNumpyTable],
                                  PyCapsule_New(&recycling_handler, "mem_handler", nullptr));
  if (!bound) return nullptr;
  PyObject* function = PyCFunction_NewEx(&method, bound, nullptr);
  Py_DECREF(bound);
  return function;
}

}  // namespace
}  // namespace xplinear
