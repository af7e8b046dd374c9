// A repeated call with no Python in it: its key in the plan cache, and its product. Inside a model
// every layer empties the caches, and Python that runs cold takes tens of microseconds.
#pragma once

#include "python/operations.hpp"
#include "python/tensor_gate.hpp"

namespace xplinear {
namespace {

class Fingerprint {
 public:
  // By address: the cache's entry keeps the interned option alive.
  bool add_option(PyObject* option) {
    if (option != Py_None && !PyUnicode_CheckExact(option)) return false;
    Py_INCREF(option);
    if (option != Py_None) PyUnicode_InternInPlace(&option);
    add(reinterpret_cast<std::intptr_t>(option));
    Py_DECREF(option);
    return true;
  }

  bool add_operand(PyObject* operand) {
    if (operand == Py_None || PyFloat_CheckExact(operand))
      return add(1 + (operand == Py_None)), true;
    Description d;
    if (is_numpy_array(operand)) {
      d = describe_numpy(operand);
    } else {
      // A tracer's lengths are its own.
      if (!is_tensor(operand) || (!has_tensor_ && !gate.is_tracing.is_as_usual()) ||
          !describe_tensor(operand, d))
        return false;
      has_tensor_ = true;
    }
    if (d.ndim > kMostRank) return false;
    add(Index{d.dtype} * 256 + 16 + d.ndim);
    for (int axis = 0; axis < d.ndim; ++axis) add(d.shape[axis]);
    return true;
  }

  PyObject* bytes() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_), count_ * sizeof(Index));
  }

  static constexpr int kOptions = 2, kMostOperands = 4;

 private:
  static constexpr int kMostRank = 8;
  void add(Index word) { words_[count_++] = word; }

  Index words_[kOptions + kMostOperands * (1 + kMostRank)];
  int count_ = 0;
  bool has_tensor_ = false;
};

PyObject* fingerprint(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int options = Fingerprint::kOptions;
  if (!has_arguments(count, options + 1, options + Fingerprint::kMostOperands)) return nullptr;
  Fingerprint print;
  for (Py_ssize_t i = 0; i < count; ++i)
    if (!(i < options ? print.add_option(args[i]) : print.add_operand(args[i])))
      return Py_NewRef(Py_None);
  return print.bytes();
}

// What `bind` keeps for a product.
enum BoundField { kSpec, kAllocate, kMemoryAttribute, kInPython, kNextRoute, kBoundFields };

PyObject* run_bound(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3)) return nullptr;
  PyObject *x = args[0], *w = args[1], *b = args[2];
  PyObject* attribute = PyTuple_GetItem(bound, kMemoryAttribute);
  const bool is_packed = attribute != Py_None;
  PyObject* threads = nullptr;
  if (!is_numpy_array(x)) {
    // A frozen layer's weights and bias are its own.
    const Verdict verdict = is_tensor(x) ? judge(args, is_packed ? 1 : 3) : Verdict::unusual;
    if (verdict != Verdict::readable) {
      PyObject* other =
          PyTuple_GetItem(bound, verdict == Verdict::unusual ? kInPython : kNextRoute);
      return PyObject_CallFunctionObjArgs(other, x, w, b, nullptr);
    }
    threads = gate.threads.ask();
    if (!threads) return nullptr;
  }
  w = is_packed ? PyObject_GetAttr(w, attribute) : Py_NewRef(w);
  PyObject* y = w ? PyObject_CallNoArgs(PyTuple_GetItem(bound, kAllocate)) : nullptr;
  if (y) {
    PyObject* const arguments[] = {PyTuple_GetItem(bound, kSpec), x, w, b, y, threads};
    PyObject* done = (is_packed ? multiply_packed : multiply)(nullptr, arguments, threads ? 6 : 5);
    if (!done) Py_CLEAR(y);
    Py_XDECREF(done);
  }
  Py_XDECREF(w);
  Py_XDECREF(threads);
  return y;
}

PyObject* bind(PyObject*, PyObject* const* args, Py_ssize_t count) {
  static PyMethodDef method = {
      "product", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_bound)),
      METH_FASTCALL, "(X, W, b) -> Y"};
  if (!has_arguments(count, kBoundFields, kBoundFields)) return nullptr;
  PyObject* bound = PyTuple_Pack(kBoundFields, args[0], args[1], args[2], args[3], args[4]);
  PyObject* function = bound ? PyCFunction_NewEx(&method, bound, nullptr) : nullptr;
  Py_XDECREF(bound);
  return function;
}

}  // namespace
}  // namespace xplinear
