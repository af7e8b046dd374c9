// Repeated calls with no Python in them. Inside a model every layer empties the caches, and Python
// that runs cold takes tens of microseconds. Each function gives None where Python must decide.
#pragma once

#include "python/attention.hpp"
#include "python/fingerprints.hpp"

namespace xplinear {
namespace {

// Whether the kernel may read `operands` now. `threads` becomes their library's number, if any.
bool admit(PyObject* const* operands, int count, PyObject*& threads) {
  threads = nullptr;
  if (is_numpy_array(operands[0])) return true;
  if (!is_tensor(operands[0]) || !may_read(operands, count)) return false;
  threads = gate.threads.ask();
  if (!threads) PyErr_Clear();
  return threads;
}

// What `bind` keeps for a product. The result is `empty(shape, dtype)`, or with kNeedsStrides
// `empty(shape, strides, dtype)`. kOutputs is None for a vector W.
enum ProductField {
  kSpec,
  kEmpty,
  kDtype,
  kNeedsStrides,
  kOutputs,
  kMemoryAttribute,
  kProductFields
};

PyObject* tuple_of(const Index* values, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) {
    PyObject* value = PyLong_FromLongLong(values[i]);
    if (!value || PyTuple_SetItem(tuple, i, value) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject* allocate_result(PyObject* bound, PyObject* x) {
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  Description d{};
  if (is_numpy_array(x))
    d = describe_numpy(x);
  else
    describe_tensor(x, d);
  if (!fits(0 < d.ndim && d.ndim <= kMostAxes)) return nullptr;
  Index lengths[kMostAxes], steps[kMostAxes];
  int rank = 0;
  for (; rank < d.ndim - 1; ++rank) lengths[rank] = d.shape[rank];
  if (field(kOutputs) != Py_None && !parse_integer(field(kOutputs), lengths[rank++]))
    return nullptr;
  PyObject *shape = tuple_of(lengths, rank), *y = nullptr;
  if (shape && field(kNeedsStrides) == Py_False) {
    y = PyObject_CallFunctionObjArgs(field(kEmpty), shape, field(kDtype), nullptr);
  } else if (shape) {
    std::uint64_t step = 1;  // if it overflows, the library refuses the shape
    for (int axis = rank - 1; axis >= 0; step *= larger(lengths[axis--], 1)) steps[axis] = step;
    if (PyObject* strides = tuple_of(steps, rank)) {
      y = PyObject_CallFunctionObjArgs(field(kEmpty), shape, strides, field(kDtype), nullptr);
      Py_DECREF(strides);
    }
  }
  Py_XDECREF(shape);
  return y;
}

PyObject* run_bound_product(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 3, 3)) return nullptr;
  PyObject *x = args[0], *w = args[1], *b = args[2], *threads;
  PyObject* attribute = PyTuple_GetItem(bound, kMemoryAttribute);
  const bool is_packed = attribute != Py_None;
  PyObject* const arrays[] = {x, b, w};
  if (!admit(arrays, is_packed ? 2 : 3, threads)) return Py_NewRef(Py_None);
  w = is_packed ? PyObject_GetAttr(w, attribute) : Py_NewRef(w);
  PyObject* y = w ? allocate_result(bound, x) : nullptr;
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

// What `bind_attention` keeps. A limit of None is open. With kEndsAtLastKey, the others count from
// the number of keys.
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

PyObject* band_limit(PyObject* given, Index open, Index origin) {
  Index limit = open;
  if (given != Py_None &&
      !(parse_integer(given, limit) && fits(!__builtin_add_overflow(limit, origin, &limit))))
    return nullptr;
  return PyLong_FromLongLong(limit);
}

PyObject* run_bound_attention(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 6, 6)) return nullptr;
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  PyObject* threads;
  if (!admit(args, 6, threads)) return Py_NewRef(Py_None);
  Description k{};
  if (is_numpy_array(args[1]))
    k = describe_numpy(args[1]);
  else if (is_tensor(args[1]))
    describe_tensor(args[1], k);
  const Index origin = k.ndim >= 2 && field(kEndsAtLastKey) == Py_True ? k.shape[k.ndim - 2] : 0;
  PyObject* lowest = band_limit(field(kLowest), -kMostElements, origin);
  PyObject* highest = lowest ? band_limit(field(kHighest), kMostElements, origin) : nullptr;
  PyObject* y = highest ? PyObject_CallNoArgs(field(kAllocateResult)) : nullptr;
  if (y) {
    PyObject* const arguments[] = {field(kTypesOfArrays),
                                   args[0],
                                   args[1],
                                   args[2],
                                   args[3],
                                   args[4],
                                   args[5],
                                   Py_None,
                                   y,
                                   field(kScale),
                                   field(kSoftcap),
                                   lowest,
                                   highest,
                                   field(kGroup),
                                   threads};
    PyObject* done = attend_with(Sinks::by_head, arguments, threads ? 15 : 14);
    if (!done) Py_CLEAR(y);
    Py_XDECREF(done);
  }
  Py_XDECREF(lowest);
  Py_XDECREF(highest);
  Py_XDECREF(threads);
  return y;
}

// What `bind_repeat` keeps. Under a fingerprint, kPlans has a tuple of entries.
enum RepeatField { kPlans, kTag, kOperands, kFree, kRepeatFields };
// An entry serves the extents from kFirst and below kStop. Either function may be None.
enum EntryField { kFirst, kStop, kInKernel, kInPython };

// A new reference, or null, with no exception set unless memory has run out.
PyObject* find_entries(PyObject* plans, const Fingerprint& print) {
  PyObject *key = print.bytes(), *entries = nullptr;
  if (!key) return nullptr;
#if defined(Py_GIL_DISABLED)
  PyDict_GetItemRef(plans, key, &entries);
#else
  entries = Py_XNewRef(PyDict_GetItemWithError(plans, key));
#endif
  Py_DECREF(key);
  return entries;
}

PyObject* run_entry(PyObject* entry, PyObject* const* operands, Index count) {
  PyObject* padded[Form::kMostOperands] = {};
  for (Index i = 0; i < count; ++i) padded[i] = operands[i];
  for (const int field : {kInKernel, kInPython}) {
    PyObject* function = PyTuple_GetItem(entry, field);
    if (function == Py_None) continue;
    PyObject* y = PyObject_CallFunctionObjArgs(function, padded[0], padded[1], padded[2], padded[3],
                                               padded[4], padded[5], nullptr);
    if (y != Py_None) return y;
    Py_DECREF(y);
  }
  return Py_NewRef(Py_None);
}

// A public function's arguments, operands first, to its result.
PyObject* repeat(PyObject* bound, PyObject* const* args, Py_ssize_t count) {
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  Form form;
  if (!form.parse(field(kTag), field(kOperands), field(kFree))) return nullptr;
  Fingerprint print;
  if (!print.take(form, args, count)) return Py_NewRef(Py_None);
  for (const bool is_exact : {false, true}) {
    if (is_exact) print.add_free_lengths();
    PyObject* entries = find_entries(field(kPlans), print);
    if (!entries && PyErr_Occurred()) return nullptr;
    for (Py_ssize_t i = 0; entries && i < PyTuple_Size(entries); ++i) {
      PyObject* entry = PyTuple_GetItem(entries, i);
      if (PyLong_AsLongLong(PyTuple_GetItem(entry, kFirst)) <= print.extent &&
          print.extent < PyLong_AsLongLong(PyTuple_GetItem(entry, kStop))) {
        PyObject* y = run_entry(entry, args, form.operands);
        Py_DECREF(entries);
        return y;
      }
    }
    Py_XDECREF(entries);
  }
  return Py_NewRef(Py_None);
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
