// The tables as Python sees them, and the choice of instruction set.
#pragma once

#include <atomic>
#include <iterator>
#include <vector>

#include "formats/quantized/kinds.hpp"
#include "isa/sets.hpp"
#include "python/errors.hpp"

namespace xplinear {
namespace {

std::atomic<const Kernels*> selected{nullptr};
std::atomic<const IntegerTiles*> selected_integer_tiles{nullptr};

// Every set has the same formats and activations.
const Kernels& any_kernels() {
  const InstructionSet* set = kInstructionSets;
  while (!set->kernels) ++set;
  return *set->kernels;
}

// Null, with an exception set, before `select`.
const Kernels* selected_kernels() {
  const Kernels* kernels = selected;
  if (!kernels) refuse("no instruction set is selected");
  return kernels;
}

// A tuple of the names of the entries that `keep` accepts.
template <class Entry, class Keep>
PyObject* names_of(const Entry* entries, std::size_t count, Keep keep) {
  PyObject* list = PyList_New(0);
  for (const Entry* entry = entries; list && entry < entries + count; ++entry) {
    if (!keep(*entry)) continue;
    PyObject* name = PyUnicode_FromString(entry->name);
    if (!name || PyList_Append(list, name) != 0) Py_CLEAR(list);
    Py_XDECREF(name);
  }
  PyObject* names = list ? PyList_AsTuple(list) : nullptr;
  Py_XDECREF(list);
  return names;
}

struct Named {
  const char* name;
};

template <class Entry>
bool add_table(PyObject* module, const char* name, const Entry* entries, std::size_t count) {
  PyObject* names = names_of(entries, count, [](const auto&) { return true; });
  const bool added = PyModule_AddObjectRef(module, name, names) == 0;
  Py_XDECREF(names);
  return added;
}

bool add_tables(PyObject* module) {
  const Kernels& kernels = any_kernels();
  std::vector<Named> formats;
  for (int i = 0; i < kernels.format_count; ++i) formats.push_back({kernels.formats[i].name});
  for (const QuantizedKind& kind : kQuantizedKinds) formats.push_back({kind.name});
  return add_table(module, "TYPES", kTypes, std::size(kTypes)) &&
         add_table(module, "ACTIVATIONS", kernels.activations, kernels.activation_count) &&
         add_table(module, "FORMATS", formats.data(), formats.size()) &&
         add_table(module, "PATHS", kFloatPaths, std::size(kFloatPaths)) &&
         add_table(module, "INSTRUCTION_SETS", kInstructionSets, std::size(kInstructionSets));
}

PyObject* instruction_sets(PyObject*, PyObject*) {
  return names_of(kInstructionSets, std::size(kInstructionSets),
                  [](const InstructionSet& set) { return set.is_usable(); });
}

PyObject* select(PyObject*, PyObject* name) {
  for (const InstructionSet& set : kInstructionSets) {
    if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, set.name) == 0 &&
        set.is_usable()) {
      selected_integer_tiles = set.integer_tiles;
      selected = set.kernels;
      return Py_NewRef(Py_None);
    }
  }
  return PyErr_Format(PyExc_ValueError, "%R is not one of instruction_sets().", name);
}

}  // namespace
}  // namespace xplinear
