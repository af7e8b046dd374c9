// Keys of the plan cache, made with no Python: equal only for calls that one plan serves.
#pragma once

#include "python/tensor_gate.hpp"

namespace xplinear {
namespace {

class Fingerprint {
 public:
  void add(Index word) { words_[count_++] = word; }

  // By address: the cache's entry keeps the interned option alive.
  bool add_option(PyObject* option) {
    const bool is_text = PyUnicode_CheckExact(option);
    if (!is_text && option != Py_None && !PyBool_Check(option)) return false;
    Py_INCREF(option);
    if (is_text) PyUnicode_InternInPlace(&option);
    add(reinterpret_cast<std::intptr_t>(option));
    Py_DECREF(option);
    return true;
  }

  bool add_number(PyObject* number) {
    const bool is_float = PyFloat_CheckExact(number);
    const double value = is_float ? PyFloat_AsDouble(number) : 0;
    add(is_float);
    std::memcpy(words_ + count_++, &value, sizeof value);
    return is_float || number == Py_None;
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
    rank_ = d.ndim;
    return true;
  }

  // The word that holds a length of the array that was added last, or null if it has no such axis.
  Index* length_from_end(int position) {
    return position <= rank_ ? words_ + count_ - position : nullptr;
  }

  PyObject* bytes() const {
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_), count_ * sizeof(Index));
  }

  static constexpr int kMostOperands = 5;

 private:
  static constexpr int kMostRank = 8, kMostOtherWords = 8;

  Index words_[kMostOtherWords + kMostOperands * (1 + kMostRank)];
  int count_ = 0, rank_ = 0;
  bool has_tensor_ = false;
};

PyObject* fingerprint(PyObject*, PyObject* const* args, Py_ssize_t count) {
  constexpr int options = 2;
  if (!has_arguments(count, options + 1, options + Fingerprint::kMostOperands)) return nullptr;
  Fingerprint print;
  for (Py_ssize_t i = 0; i < count; ++i)
    if (!(i < options ? print.add_option(args[i]) : print.add_operand(args[i])))
      return Py_NewRef(Py_None);
  return print.bytes();
}

// It leaves out the number of keys, so that one plan serves all of a decoder's steps. The rules
// tell only two numbers from the rest: 1, which broadcasts, and that of the queries.
PyObject* attention_fingerprint(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (!has_arguments(count, 9, 9)) return nullptr;
  PyObject* const* operands = args + 4;  // Q, K, V, mask and bias
  constexpr Index kAnyKeys = -1;
  Fingerprint print;
  print.add(0);  // which is no option's address
  bool fine = print.add_option(args[0]) && print.add_option(args[1]) && print.add_number(args[2]) &&
              print.add_number(args[3]);
  Index queries = 0, keys = 0;
  for (int i = 0; i < 5 && fine; ++i) {
    fine = !PyFloat_CheckExact(operands[i]) && print.add_operand(operands[i]);
    if (!fine || (operands[i] == Py_None && i > 2)) continue;
    Index* length = operands[i] == Py_None ? nullptr : print.length_from_end(i > 2 ? 1 : 2);
    if (!length) return Py_NewRef(Py_None);
    if (i < 2) (i == 0 ? queries : keys) = *length;
    if (i > 0 && *length == keys && keys > 1 && keys != queries) *length = kAnyKeys;
  }
  return fine ? print.bytes() : Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
