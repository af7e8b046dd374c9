// The machine's record and the constants that Python shares, and the switch that forces a path.
#pragma once

#include <atomic>

#include "python/errors.hpp"
#include "runtime/bands.hpp"
#include "runtime/calls.hpp"
#include "runtime/packing.hpp"
#include "runtime/thresholds.hpp"

namespace xplinear {
namespace {

std::atomic<const char*> forced_path{nullptr};

PyObject* describe_machine(PyObject*, PyObject*) {
  const auto flag = [](bool value) { return value ? Py_True : Py_False; };
  const auto size = [](Index bytes) { return static_cast<long long>(bytes); };
  return Py_BuildValue("{ss sL sL sL sO sO sO}", "vendor", kMachine.vendor,  //
                       "l1_bytes", size(kMachine.l1_bytes),                  //
                       "l2_bytes", size(kMachine.l2_bytes),                  //
                       "l3_bytes", size(kMachine.l3_bytes),                  //
                       "is_virtual", flag(kMachine.is_virtual),              //
                       "multiplies_bfloat16", flag(kMachine.multiplies_bfloat16), "has_matrix_unit",
                       flag(kMachine.has_matrix_unit));
}

bool add_constants(PyObject* module) {
  const auto add = [&](const char* name, Index value) {
    return PyModule_AddIntConstant(module, name, value) == 0;
  };
  return add("CACHE_LINE", kCacheLine) && add("BAND", kBand) && add("INT8_GROUP", kInt8Group) &&
         add("FEW_QUERIES", kFewQueries);
}

PyObject* force_path(PyObject*, PyObject* name) {
  const char* found = nullptr;
  for (const PathInfo& path : kFloatPaths)
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, path.name) == 0)
      found = path.name;
  if (!found && name != Py_None)
    return PyErr_Format(PyExc_ValueError, "%R is neither None nor one of PATHS.", name);
  forced_path = found;
  return Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
