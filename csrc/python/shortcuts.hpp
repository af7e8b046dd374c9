// Repeated calls with no Python in them. Inside a model every layer empties the caches, and Python
// that runs cold takes tens of microseconds. Each function gives None where Python must decide.
#pragma once

#include "python/attention.hpp"
#include "python/fingerprints.hpp"

namespace xplinear {
namespace {

// A call whose key was found, which vouches for the types and ranks of its operands.
struct Repeated {
  PyObject* const* operands;
  const Fingerprint& print;

  // `threads` becomes the library's own number of them, if it has one.
  Verdict admit(int count, PyObject*& threads) const {
    threads = nullptr;
    if (is_numpy_array(operands[0])) return Verdict::readable;
    const Verdict verdict = judge(operands, print.described, count);
    if (verdict != Verdict::readable || (threads = gate.threads.ask())) return verdict;
    return PyErr_Clear(), Verdict::unusual;
  }
};

// The tuple that describes a product. The result is `empty(shape, dtype)`, or with kNeedsStrides
// `empty(shape, strides, dtype)`. kOutputs is None for a vector W. Below kGradientRows, tensors
// that need a gradient go to kWithGradient.
enum ProductField {
  kSpec,
  kEmpty,
  kDtype,
  kNeedsStrides,
  kOutputs,
  kMemoryAttribute,
  kWithGradient,
  kGradientRows,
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

PyObject* allocate_result(PyObject* bound, const Description& d) {
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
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

PyObject* run_bound_product(PyObject* bound, const Repeated& call) {
  PyObject *x = call.operands[0], *w = call.operands[1], *b = call.operands[2], *threads;
  if (const Verdict verdict = call.admit(3, threads); verdict != Verdict::readable) {
    const bool is_small =
        call.print.extent < PyLong_AsLongLong(PyTuple_GetItem(bound, kGradientRows));
    if (verdict == Verdict::unusual || !is_small) return Py_NewRef(Py_None);
    return PyObject_CallFunctionObjArgs(PyTuple_GetItem(bound, kWithGradient), x, w, b, nullptr);
  }
  PyObject* attribute = PyTuple_GetItem(bound, kMemoryAttribute);
  const bool is_packed = attribute != Py_None;
  w = is_packed ? PyObject_GetAttr(w, attribute) : Py_NewRef(w);
  PyObject* y = w ? allocate_result(bound, call.print.described[0]) : nullptr;
  if (y) {
    PyObject* const arguments[] = {PyTuple_GetItem(bound, kSpec), x, w, b, y, threads};
    PyObject* done = (is_packed ? multiply_packed_described : multiply_described)(
        arguments, threads ? 6 : 5, call.print.described);
    if (!done) Py_CLEAR(y);
    Py_XDECREF(done);
  }
  Py_XDECREF(w);
  Py_XDECREF(threads);
  return y;
}

// The tuple that describes an attention. A limit of None is open. With kEndsAtLastKey, the others
// count from the number of keys.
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

PyObject* reach_limit(PyObject* given, Index open, Index origin) {
  Index limit = open;
  if (given != Py_None &&
      !(parse_integer(given, limit) && fits(!__builtin_add_overflow(limit, origin, &limit))))
    return nullptr;
  return PyLong_FromLongLong(limit);
}

PyObject* run_bound_attention(PyObject* bound, const Repeated& call) {
  const auto field = [&](int position) { return PyTuple_GetItem(bound, position); };
  PyObject *const *args = call.operands, *threads;
  if (call.admit(6, threads) != Verdict::readable) return Py_NewRef(Py_None);
  const Index origin = field(kEndsAtLastKey) == Py_True ? call.print.extent : 0;
  PyObject* lowest = reach_limit(field(kLowest), -kMostElements, origin);
  PyObject* highest = lowest ? reach_limit(field(kHighest), kMostElements, origin) : nullptr;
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
// An entry serves the extents from kFirst and below kStop. kInKernel is one of the tuples above,
// and kInPython a function of the operands. Either may be None.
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

PyObject* run_entry(PyObject* entry, const Form& form, const Repeated& call) {
  if (PyObject* bound = PyTuple_GetItem(entry, kInKernel); bound != Py_None) {
    const bool attends = form.free == Free::keys;
    if (!require(form.free != Free::nothing &&
                     PyTuple_Size(bound) == (attends ? int{kAttentionFields} : int{kProductFields}),
                 "the plan does not suit the function"))
      return nullptr;
    PyObject* y = attends ? run_bound_attention(bound, call) : run_bound_product(bound, call);
    if (y != Py_None) return y;
    Py_DECREF(y);
  }
  PyObject* function = PyTuple_GetItem(entry, kInPython);
  if (function == Py_None) return Py_NewRef(Py_None);
  PyObject* padded[Form::kMostOperands] = {};
  for (Index i = 0; i < form.operands; ++i) padded[i] = call.operands[i];
  return PyObject_CallFunctionObjArgs(function, padded[0], padded[1], padded[2], padded[3],
                                      padded[4], padded[5], nullptr);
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
        PyObject* y = run_entry(entry, form, {args, print});
        Py_DECREF(entries);
        return y;
      }
    }
    Py_XDECREF(entries);
  }
  return Py_NewRef(Py_None);
}

PyObject* bind_repeat(PyObject*, PyObject* const* args, Py_ssize_t count) {
  static PyMethodDef method = {"repeat",
                               reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(repeat)),
                               METH_FASTCALL, nullptr};
  PyObject* bound = has_arguments(count, kRepeatFields, kRepeatFields) &&
                            require(PyDict_Check(args[kPlans]), "the plans are no dict")
                        ? PyTuple_New(count)
                        : nullptr;
  if (!bound) return nullptr;
  for (int i = 0; i < count; ++i) PyTuple_SetItem(bound, i, Py_NewRef(args[i]));
  PyObject* function = PyCFunction_NewEx(&method, bound, nullptr);
  Py_DECREF(bound);
  return function;
}

}  // namespace
}  // namespace xplinear
