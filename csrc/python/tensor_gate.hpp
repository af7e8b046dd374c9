// Whether the kernel may read tensors now. Python lists the questions, all of them C functions, and
// decides for itself whenever one has an unusual answer.
#pragma once

#include <utility>

#include "python/descriptions.hpp"

namespace xplinear {
namespace {

// A function that Python names. One without arguments is called directly where it can be, and so is
// a method, which Python gives bound to an example.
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
    if (argument && direct) return direct(argument, nullptr);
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

// Python gives these by name. The usual answer is False, except in `state`.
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
inline bool has_its_memory(PyObject* tensor, const Description& d) {
  if (!d.data) return false;
  Index end = count_from(gate.storage_offset, tensor) + 1;
  if (end < 1) return false;
  for (int axis = 0; axis < d.ndim; ++axis) end += (d.shape[axis] - 1) * d.strides[axis];
  PyObject* storage = gate.storage_of.ask(tensor);
  if (!storage) return PyErr_Clear(), false;
  const Index available = count_from(gate.bytes_of_storage, storage);
  Py_DECREF(storage);
  return end * d.item_bytes <= available;
}

inline bool is_readable(PyObject* tensor, const Description& d) {
  return gate.is_negated.is_as_usual(tensor) && has_its_memory(tensor, d);
}

// For Python's routes, which serve some unusual states themselves.
PyObject* are_readable(PyObject*, PyObject* const* args, Py_ssize_t count) {
  for (Py_ssize_t i = 0; i < count; ++i)
    if (Description d; args[i] != Py_None && !(is_tensor(args[i]) && describe_tensor(args[i], d) &&
                                               is_readable(args[i], d)))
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

enum class Verdict { readable, needs_gradient, unusual };

// Only tensors need a check: the other operands are None, numbers or frozen weights.
inline Verdict judge(PyObject* const* operands, const Description* described, int count) {
  if (!gate.is_grad_enabled.is_as_usual()) {
    for (int i = count - 1; i >= 0; --i)
      if (is_tensor(operands[i]) && !gate.requires_grad.is_as_usual(operands[i]))
        return Verdict::needs_gradient;
  }
  if (!is_in_usual_state()) return Verdict::unusual;
  for (int i = 0; i < count; ++i)
    if (is_tensor(operands[i]) && !is_readable(operands[i], described[i])) return Verdict::unusual;
  return Verdict::readable;
}

PyObject* know_tensors(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 4, 4) ||
      !require(PyTuple_Check(args[0]) && PyDict_Check(args[2]) && PyDict_Check(args[3]) &&
                   PyDict_Size(args[3]) <= kMostStateQuestions,
               "the types or the questions are malformed"))
    return nullptr;
  const std::pair<const char*, Question&> questions[] = {
      {"is_tracing", gate.is_tracing},         {"is_grad_enabled", gate.is_grad_enabled},
      {"requires_grad", gate.requires_grad},   {"is_negated", gate.is_negated},
      {"storage_of", gate.storage_of},         {"bytes_of_storage", gate.bytes_of_storage},
      {"storage_offset", gate.storage_offset}, {"threads", gate.threads}};
  for (const auto& [name, question] : questions) {
    PyObject* function = PyDict_GetItemString(args[2], name);
    if (!require(function, "a question is missing")) return nullptr;
    question.take(function);
  }
  for (const Question* method :
       {&gate.is_negated, &gate.storage_of, &gate.bytes_of_storage, &gate.storage_offset})
    if (!method->direct) return Py_NewRef(Py_False);
  PyObject *function, *usual;
  gate.state_count = 0;
  for (Py_ssize_t position = 0; PyDict_Next(args[3], &position, &function, &usual);)
    gate.state[gate.state_count++].take(function, usual);
  return PyBool_FromLong(know_tensor_types(args[0], args[1]));
}

}  // namespace
}  // namespace xplinear
