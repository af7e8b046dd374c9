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
  Verdict admit(int count, Index& threads) const {
    threads = 0;
    if (is_numpy_array(operands[0])) return Verdict::readable;
    const Verdict verdict = judge(operands, print.described, count);
    if (verdict != Verdict::readable) return verdict;
    return (threads = count_from(gate.threads, nullptr)) < 0 ? Verdict::unusual : verdict;
  }
};

PyObject* tuple_of(const Index* values, int count) {
  PyObject* tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; ++i) {
    PyObject* value = PyLong_FromLongLong(values[i]);
    if (!value || PyTuple_SetItem(tuple, i, value) != 0) Py_CLEAR(tuple);
  }
  return tuple;
}

PyObject* allocate_result(const Prepared& product, const Description& x) {
  Index lengths[kMostAxes], steps[kMostAxes];
  int rank = 0;
  for (; rank < x.ndim - 1; ++rank) lengths[rank] = x.shape[rank];
  if (product.outputs >= 0) lengths[rank++] = product.outputs;
  PyObject *shape = tuple_of(lengths, rank), *y = nullptr;
  if (shape && !product.needs_strides) {
    y = PyObject_CallFunctionObjArgs(product.empty, shape, product.dtype, nullptr);
  } else if (shape) {
    std::uint64_t step = 1;  // if it overflows, the library refuses the shape
    for (int axis = rank - 1; axis >= 0; step *= larger(lengths[axis--], 1)) steps[axis] = step;
    if (PyObject* strides = tuple_of(steps, rank)) {
      y = PyObject_CallFunctionObjArgs(product.empty, shape, strides, product.dtype, nullptr);
      Py_DECREF(strides);
    }
  }
  Py_XDECREF(shape);
  return y;
}

// `y`, if computing it gave `done`.
PyObject* result_of(PyObject* done, PyObject* y) {
  if (!done) Py_CLEAR(y);
  Py_XDECREF(done);
  return y;
}

PyObject* memory_attribute = nullptr;  // where frozen weights have their packed buffer

PyObject* repeat_product(const Prepared& product, const Repeated& call) {
  PyObject *x = call.operands[0], *w = call.operands[1], *b = call.operands[2];
  Index threads;
  if (const Verdict verdict = call.admit(3, threads); verdict != Verdict::readable) {
    if (verdict == Verdict::unusual || !product.with_gradient ||
        call.print.extent >= product.gradient_rows)
      return Py_NewRef(Py_None);
    return PyObject_CallFunctionObjArgs(product.with_gradient, x, w, b, nullptr);
  }
  w = product.format.is_given() ? PyObject_GetAttr(w, memory_attribute) : Py_NewRef(w);
  PyObject* y = w ? allocate_result(product, call.print.described[0]) : nullptr;
  PyObject* const arrays[] = {x, w, b, y};
  if (y) y = result_of(multiply_described(product, arrays, threads, call.print.described), y);
  Py_XDECREF(w);
  return y;
}

PyObject* repeat_attention(const Prepared& attention, const Repeated& call) {
  Index threads;
  if (call.admit(kAttentionOperands, threads) != Verdict::readable) return Py_NewRef(Py_None);
  PyObject* y = PyObject_CallNoArgs(attention.empty);
  if (!y) return nullptr;
  return result_of(attend_with(attention, Sinks::by_head, call.operands, Py_None, y, threads), y);
}

// What `bind_repeat` keeps. Under a fingerprint, kPlans has a tuple of entries.
enum RepeatField { kPlans, kTag, kOperands, kFree, kRepeatFields };
// An entry serves the extents from kFirst and below kStop. kInKernel is an operation,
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
  if (PyObject* operation = PyTuple_GetItem(entry, kInKernel); operation != Py_None) {
    const Prepared* prepared = as_prepared(operation);
    if (!prepared || !require(form.free != Free::nothing && prepared->empty,
                              "the operation does not suit the function"))
      return nullptr;
    PyObject* y = (form.free == Free::keys ? repeat_attention : repeat_product)(*prepared, call);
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
  static PyMethodDef method = fast("repeat", repeat, nullptr);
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
