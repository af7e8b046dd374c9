// Keys of the plan cache, made with no Python: equal only for calls that one plan serves.
#pragma once

#include "python/arguments.hpp"
#include "python/tables.hpp"
#include "python/tensor_gate.hpp"

namespace xplinear {
namespace {

// The lengths that a key leaves out.
enum class Free {
  nothing,
  rows,         // of (X, W, b): X's leading lengths, which a residual b may share
  frozen_rows,  // the same, where an option stands for W
  keys          // of (Q, K, V, mask, bias, sinks): the number of keys
};

bool add_names_of_free(PyObject* module) {
  constexpr Named names[] = {{"nothing"}, {"rows"}, {"frozen_rows"}, {"keys"}};
  return add_table(module, "FREE_LENGTHS", names, std::size(names));
}

// What tells one public function's arguments from another's. Its operands precede its options.
struct Form {
  Index tag, operands;
  Free free;

  bool parse(PyObject* tag_object, PyObject* operands_object, PyObject* free_object) {
    Index code;
    if (!parse_integer(tag_object, tag) || !parse_integer(operands_object, operands) ||
        !parse_integer(free_object, code))
      return false;
    free = static_cast<Free>(code);
    const Index needed = free == Free::nothing ? operands : free == Free::keys ? 6 : 3;
    return require(0 <= code && code <= Index(Free::keys) && operands == needed && 0 < operands &&
                       operands <= kMostOperands,
                   "the form of the arguments is unknown");
  }

  static constexpr int kMostOperands = 6;
};

// Every argument enters it, and one of a type that it does not know leaves the call without a key.
class Fingerprint {
 public:
  // The rows or the keys that were left out.
  Index extent = 1;
  Description described[Form::kMostOperands];  // of the operands that are arrays

  bool take(const Form& form, PyObject* const* args, Py_ssize_t count) {
    if (count < form.operands || count > form.operands + kMostOptions) return false;
    add(form.tag);
    for (Py_ssize_t i = form.operands; i < count; ++i)
      if (!add_option(args[i])) return false;
    for (int i = 0; i < form.operands; ++i)
      if (!(form.free == Free::frozen_rows && i == 1) && !add_operand(form.free, i, args[i]))
        return false;
    return true;
  }

  // Makes it the key of a plan that serves only these very lengths.
  void add_free_lengths() {
    for (int axis = 0; axis < leading_count_; ++axis) add(leading_[axis]);
    add(extent);
  }

  PyObject* bytes() const { return PyBytes_FromStringAndSize(bytes_, size_); }

 private:
  enum Kind { kNone, kFalse, kTrue, kInteger, kReal, kText, kPair, kArray };
  static constexpr int kMostRank = 8, kMostOptions = 8, kMostBytesOfWord = 10;
  static constexpr Index kFreeLength = -1;

  // Seven bits to a byte: hashing the key takes longer than making it.
  void add(Index value) {
    std::uint64_t word = std::uint64_t(value) + 1;
    for (; word > 127; word >>= 7) bytes_[size_++] = char(word | 128);
    bytes_[size_++] = char(word);
  }

  bool add_integer_or_none(PyObject* option) {
    if (option == Py_None) return add(kNone), true;
    if (!PyLong_CheckExact(option)) return false;
    int overflows;
    add(kInteger), add(PyLong_AsLongLongAndOverflow(option, &overflows));
    return !overflows;
  }

  bool add_option(PyObject* option) {
    if (PyUnicode_CheckExact(option)) {
      // By address: the cache's entry keeps the interned text alive.
      Py_INCREF(option);
      PyUnicode_InternInPlace(&option);
      add(kText), add(reinterpret_cast<std::intptr_t>(option));
      Py_DECREF(option);
    } else if (PyBool_Check(option)) {
      add(option == Py_True ? kTrue : kFalse);
    } else if (PyFloat_CheckExact(option)) {
      const double value = PyFloat_AsDouble(option);
      Index bits;
      std::memcpy(&bits, &value, sizeof bits);
      add(kReal), add(bits);
    } else if (PyTuple_CheckExact(option) && PyTuple_Size(option) == 2) {
      add(kPair);
      return add_integer_or_none(PyTuple_GetItem(option, 0)) &&
             add_integer_or_none(PyTuple_GetItem(option, 1));
    } else {
      return add_integer_or_none(option);
    }
    return true;
  }

  bool add_operand(Free free, int position, PyObject* operand) {
    Description& d = described[position];
    if (is_numpy_array(operand)) {
      d = describe_numpy(operand);
    } else if (is_tensor(operand)) {
      // A tracer's lengths are its own.
      if ((!has_tensor_ && !gate.is_tracing.is_as_usual()) || !describe_tensor(operand, d))
        return false;
      has_tensor_ = true;
    } else {
      return add_number_or_none(operand);
    }
    if (d.ndim > kMostRank) return false;
    add(kArray + d.ndim), add(d.dtype < 0 ? -2 * Index{d.dtype} - 1 : 2 * Index{d.dtype});
    for (int axis = 0; axis < d.ndim; ++axis) {
      const Index length = d.shape[axis];
      const bool is_free =
          free == Free::keys ? is_of_keys(position, d.ndim - axis, length)
                             : free != Free::nothing && is_of_rows(position, d.ndim - axis, length);
      add(is_free ? kFreeLength : length);
    }
    return true;
  }

  // No plan depends on a number's value, unless some dtype cannot hold it.
  bool add_number_or_none(PyObject* operand) {
    if (!PyLong_CheckExact(operand))
      return add(operand == Py_None ? kNone : kReal),
             operand == Py_None || PyFloat_CheckExact(operand);
    int overflows;
    const Index value = PyLong_AsLongLongAndOverflow(operand, &overflows);
    return add(kInteger), !overflows && -INT32_MAX <= value && value <= INT32_MAX;
  }

  // The last axis is 1 from the end. A length of 1 in b broadcasts, whatever X's is.
  bool is_of_rows(int position, int from_end, Index length) {
    if (from_end == 1 || position == 1) return false;
    if (position == 0) {
      leading_[leading_count_++] = length;
      if (__builtin_mul_overflow(extent, length, &extent)) extent = -1;  // in no entry's range
      return true;
    }
    const int axis = leading_count_ + 1 - from_end;
    return axis >= 0 && length == leading_[axis] && length != 1;
  }

  // The rules tell three numbers from the rest: 0, 1, which broadcasts, and that of the queries.
  bool is_of_keys(int position, int from_end, Index length) {
    if (position == 5 || from_end != (position < 3 ? 2 : 1)) return false;
    if (position < 2) (position == 0 ? queries_ : extent) = length;
    return position > 0 && length == extent && length > 1 && length != queries_;
  }

  char bytes_[kMostBytesOfWord *
              (1 + 5 * kMostOptions + Form::kMostOperands * (2 + kMostRank) + kMostRank)];
  Index leading_[kMostRank], queries_ = 0;
  int size_ = 0, leading_count_ = 0;
  bool has_tensor_ = false;
};

// (tag, operands, free, whether the free lengths count all the same, *arguments)
PyObject* fingerprint(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Form form;
  if (!has_arguments(count, 5, count) || !form.parse(args[0], args[1], args[2])) return nullptr;
  Fingerprint print;
  if (!print.take(form, args + 4, count - 4)) return Py_NewRef(Py_None);
  if (args[3] == Py_True) print.add_free_lengths();
  return print.bytes();
}

}  // namespace
}  // namespace xplinear
