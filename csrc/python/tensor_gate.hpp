// Whether the kernel may read tensors now. Python lists the questions, all of them C functions, and
// decides for itself whenever one has an unusual answer.
#pragma once

#include "python/descriptions.hpp"

namespace xplinear {
namespace {

// The fields of Python's `Gate`.
enum GateField {
  kIsTracing,
  kStateProbes,   // pairs of a function and its usual answer
  kTensorProbes,  // the same, for functions of a tensor
  kIsGradEnabled,
  kRequiresGrad,
  kStorageOf,
  kBytesOfStorage,
  kStorageOffset,
  kThreads,
  kGateFields
};
PyObject* gate[kGateFields];

inline PyObject* ask(PyObject* function, PyObject* argument = nullptr) {
  return PyObject_CallFunctionObjArgs(function, argument, nullptr);
}

inline bool answers(PyObject* usual, PyObject* function, PyObject* argument = nullptr) {
  PyObject* answer = ask(function, argument);
  if (!answer) return PyErr_Clear(), false;
  Py_DECREF(answer);
  return answer == usual;
}

inline bool all_answer(PyObject* probes, PyObject* argument = nullptr) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(probes); i + 1 < count; i += 2)
    if (!answers(PyTuple_GetItem(probes, i + 1), PyTuple_GetItem(probes, i), argument))
      return false;
  return true;
}

// -1 on any failure.
inline Index count_from(PyObject* function, PyObject* argument = nullptr) {
  PyObject* answer = ask(function, argument);
  const Index count = answer ? PyLong_AsLongLong(answer) : -1;
  Py_XDECREF(answer);
  if (count < 0) PyErr_Clear();
  return count;
}

// FSDP, for one, shrinks a tensor's storage under it.
inline bool has_its_memory(PyObject* tensor) {
  Description d;
  if (!describe_tensor(tensor, d) || !d.data) return false;
  Index end = count_from(gate[kStorageOffset], tensor) + 1;
  if (end < 1) return false;
  for (int axis = 0; axis < d.ndim; ++axis) end += (d.shape[axis] - 1) * d.strides[axis];
  PyObject* storage = ask(gate[kStorageOf], tensor);
  if (!storage) return PyErr_Clear(), false;
  const Index available = count_from(gate[kBytesOfStorage], storage);
  Py_DECREF(storage);
  return end * d.item_bytes <= available;
}

enum class Verdict { readable, needs_gradient, unusual };

// Of `operands`, those that are None or Python floats need no check.
inline Verdict judge(PyObject* const* operands, int count) {
  if (!all_answer(gate[kStateProbes])) return Verdict::unusual;
  PyObject* tensors[3];
  int found = 0;
  for (int i = 0; i < count; ++i) {
    if (operands[i] == Py_None || PyFloat_CheckExact(operands[i])) continue;
    if (!is_tensor(tensors[found++] = operands[i])) return Verdict::unusual;
  }
  if (!answers(Py_False, gate[kIsGradEnabled])) {
    for (int i = found - 1; i >= 0; --i)
      if (!answers(Py_False, gate[kRequiresGrad], tensors[i])) return Verdict::needs_gradient;
  }
  for (int i = 0; i < found; ++i)
    if (!all_answer(gate[kTensorProbes], tensors[i]) || !has_its_memory(tensors[i]))
      return Verdict::unusual;
  return Verdict::readable;
}

PyObject* know_tensors(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3) ||
      !require(PyTuple_Check(args[0]) && PyTuple_Check(args[2]) &&
                   PyTuple_Size(args[2]) == kGateFields &&
                   PyTuple_Check(PyTuple_GetItem(args[2], kStateProbes)) &&
                   PyTuple_Check(PyTuple_GetItem(args[2], kTensorProbes)),
               "the types or the gate are malformed"))
    return nullptr;
  for (int field = 0; field < kGateFields; ++field)
    gate[field] = Py_NewRef(PyTuple_GetItem(args[2], field));
  return PyBool_FromLong(know_tensor_types(args[0], args[1]));
}

}  // namespace
}  // namespace xplinear
