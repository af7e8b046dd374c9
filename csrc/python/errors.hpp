// The binding's refusals. Whatever returns false or null here has set a Python exception.
#pragma once

#include <Python.h>

namespace xplinear {
namespace {

__attribute__((cold)) bool refuse(const char* problem) {
  PyErr_Format(PyExc_ValueError, "The kernel cannot take this call: %s.", problem);
  return false;
}

inline bool require(bool condition, const char* problem) { return condition || refuse(problem); }

inline bool is_fine(const char* problem) { return !problem || refuse(problem); }

inline bool has_arguments(Py_ssize_t count, Py_ssize_t least, Py_ssize_t most) {
  return require(least <= count && count <= most, "the arguments are miscounted");
}

inline bool fits(bool described) { return require(described, "the shapes do not fit"); }

}  // namespace
}  // namespace xplinear
