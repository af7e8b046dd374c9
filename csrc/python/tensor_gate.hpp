// Whether the kernel may read tensors now. Python lists the questions, all of them C functions, and
// decides for itself whenever one has an unusual answer.
#pragma once

#include "python/descriptions.hpp"

namespace xplinear {
namespace {

// A function that Python names. One without arguments is called directly where it can be.
struct Question {
  PyObject* function;
  PyCFunction direct;
  PyObject* self;
  PyObject* usual_answer;

  void take(PyObject* callable, PyObject* usual = Py_False) {
    function = Py_NewRef(callable), usual_answer = Py_NewRef(usual), direct = nullptr;
    if (PyCFunction_CheckExact(callable) && PyCFunction_GetFlags(callable) == METH_NOARGS)
      direct = PyCFunction_GetFunction(callable), self = PyCFunction_GetSelf(callable);
  }

  PyObject* ask(PyObject* argument = nullptr) const {
    if (argument) return PyObject_CallFunctionObjArgs(function, argument, nullptr);
    return direct ? direct(self, nullptr) : PyObject_CallNoArgs(function);
  }

  bool is_as_usual(PyObject* argument = nullptr) const {
    PyObject* answer = ask(argument);
    if (!answer) return PyErr_Clear(), false;
    Py_DECREF(answer);
    return answer == usual_answer;
  }
};

// Python's `_Gate`, field by field. The usual answer is False, except in `state`.
constexpr int kMostStateQuestions = 8;
struct {
  Question is_tracing, is_grad_enabled, requires_grad, is_negated;
  Question storage_of, bytes_of_storage, storage_offset, threads;
  Question state[kMostStateQuestions];
  int state_count;
} gate;

// -1 on any failure.
inline Index count_from(const Question& question, PyObject* argument) {
  PyObject* answer = question.ask(argument);
  const Index count = answer ? PyLong_AsLongLong(answer) : -1;
  Py_XDECREF(answer);
  if (count < 0) PyErr_Clear();
  return count;
}

// FSDP, for one, shrinks a tensor's storage under it.
inline bool has_its_memory(PyObject* tensor) {
  Description d;
  if (!describe_tensor(tensor, d) || !d.data) return false;
  Index end = count_from(gate.storage_offset, tensor) + 1;
  if (end < 1) return false;
  for (int axis = 0; axis < d.ndim; ++axis) end += (d.shape[axis] - 1) * d.strides[axis];
  PyObject* storage = gate.storage_of.ask(tensor);
  if (!storage) return PyErr_Clear(), false;
  const Index available = count_from(gate.bytes_of_storage, storage);
  Py_DECREF(storage);
  return end * d.item_bytes <= available;
}

inline bool is_readable(PyObject* tensor) {
  return gate.is_negated.is_as_usual(tensor) && has_its_memory(tensor);
}

// For Python's routes, which serve some unusual states themselves.
PyObject* are_readable(PyObject*, PyObject* const* args, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; ++i)
    if (args[i] != Py_None && !(is_tensor(args[i]) && is_readable(args[i])))
      return Py_NewRef(Py_False);
  return Py_NewRef(Py_True);
}

inline bool is_in_usual_state() {
  for (int i = 0; i < gate.state_count; ++i)
    if (!gate.state[i].is_as_usual()) return false;
  return gate.state_count > 0;
}

PyObject* are_usual(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return is_in_usual_state() ? are_readable(nullptr, args, count) : Py_NewRef(Py_False);
}

// Whether all is as usual, and no operand needs a gradient. None and numbers need no check.
inline bool may_read(PyObject* const* operands, int count) {
  if (!is_in_usual_state()) return false;
  const bool is_recording = !gate.is_grad_enabled.is_as_usual();
  for (int i = count - 1; i >= 0; --i) {
    PyObject* operand = operands[i];
    if (operand == Py_None || PyFloat_CheckExact(operand) || PyLong_CheckExact(operand)) continue;
    if (!is_tensor(operand) || (is_recording && !gate.requires_grad.is_as_usual(operand)) ||
        !is_readable(operand))
      return false;
  }
  return true;
}

PyObject* know_tensors(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Question* const fields[] = {&gate.is_tracing,     &gate.is_grad_enabled, &gate.requires_grad,
                              &gate.is_negated,     &gate.storage_of,      &gate.bytes_of_storage,
                              &gate.storage_offset, &gate.threads};
  constexpr Py_ssize_t field_count = sizeof fields / sizeof *fields;
  if (!has_arguments(count, 4, 4) ||
      !require(PyTuple_Check(args[0]) && PyTuple_Check(args[2]) &&
                   PyTuple_Size(args[2]) == field_count && PyDict_Check(args[3]) &&
                   PyDict_Size(args[3]) <= kMostStateQuestions,
               "the types or the gate are malformed"))
    return nullptr;
  for (Py_ssize_t i = 0; i < field_count; ++i) fields[i]->take(PyTuple_GetItem(args[2], i));
  PyObject *function, *usual;
  gate.state_count = 0;
  for (Py_ssize_t position = 0; PyDict_Next(args[3], &position, &function, &usual);)
    gate.state[gate.state_count++].take(function, usual);
  return PyBool_FromLong(know_tensor_types(args[0], args[1]));
}

}  // namespace
}  // namespace xplinear
