// Repeated calls with no Python in them. Inside a model every layer empties the caches, and Python
// that runs cold takes tens of microseconds.
#pragma once

#include "python/attention.hpp"
#include "python/tensor_gate.hpp"

namespace xplinear {
namespace {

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

// What `bind_attention` keeps. With kEndsAtLastKey, kHighest counts from the number of keys.
enum AttentionField {
  kTypesOfArrays,
  kAllocateResult,
  kScale,
  kSoftcap,
  kLowest,
  kHighest,
  kGroup,
  kEndsAtLastKey,
  kAttentionFields
};

// None where Python must decide.
PyObject* run_bound_attention(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 5, 5)) return nullptr;
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  const bool are_tensors = !is_numpy_array(args[1]);
  Description k;
  if (!are_tensors)
    k = describe_numpy(args[1]);
  else if (!is_tensor(args[1]) || judge(args, 5) != Verdict::readable ||
           !describe_tensor(args[1], k))
    return Py_NewRef(Py_None);
  Index limit;
  if (!fits(k.ndim >= 2) || !parse_integer(field(kHighest), limit)) return nullptr;
  if (field(kEndsAtLastKey) == Py_True &&
      __builtin_add_overflow(limit, k.shape[k.ndim - 2], &limit))
    return Py_NewRef(Py_None);
  PyObject* highest = PyLong_FromLongLong(limit);
  PyObject* threads = !highest ? nullptr : are_tensors ? gate.threads.ask() : PyLong_FromLong(0);
  PyObject* y = threads ? PyObject_CallNoArgs(field(kAllocateResult)) : nullptr;
  if (y) {
    PyObject* const arguments[] = {field(kTypesOfArrays),
                                   args[0],
                                   args[1],
                                   args[2],
                                   args[3],
                                   args[4],
                                   Py_None,
                                   Py_None,
                                   y,
                                   field(kScale),
                                   field(kSoftcap),
                                   field(kLowest),
                                   highest,
                                   field(kGroup),
                                   threads};
    PyObject* done = attend(nullptr, arguments, sizeof arguments / sizeof *arguments);
    if (!done) Py_CLEAR(y);
    Py_XDECREF(done);
  }
  Py_XDECREF(highest);
  Py_XDECREF(threads);
  return y;
}

// A Python function that calls `Run` with a tuple of these `Fields` arguments.
template <PyObject* (*Run)(PyObject*, PyObject* const*, Py_ssize_t), int Fields>
PyObject* bind(PyObject*, PyObject* const* args, Py_ssize_t count) {
  static PyMethodDef method = {"bound",
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(Run)),
                               METH_FASTCALL, nullptr};
  PyObject* bound = has_arguments(count, Fields, Fields) ? PyTuple_New(Fields) : nullptr;
  if (!bound) return nullptr;
  for (int i = 0; i < Fields; ++i) PyTuple_SetItem(bound, i, Py_NewRef(args[i]));
  PyObject* function = PyCFunction_NewEx(&method, bound, nullptr);
  Py_DECREF(bound);
  return function;
}

}  // namespace
}  // namespace xplinear
