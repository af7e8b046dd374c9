// `Operation(**options)`: a prepared operation as a Python object, which never changes.
#pragma once

#include <cstring>
#include <iterator>

#include "ops/prepared/operation.hpp"
#include "python/arguments.hpp"
#include "python/tables.hpp"

namespace xplinear {
namespace {

// With what a repeated call needs to allocate its result, and so to run no Python.
struct Prepared : Operation {
  // A product's result is `empty(shape, dtype)`, or `empty(shape, strides, dtype)`. Attention's is
  // `empty()`.
  PyObject *empty = nullptr, *dtype = nullptr;
  bool needs_strides = false;
  Index outputs = -1;  // of a product, unless W is a vector
  // Below `gradient_rows`, tensors that need a gradient go to this function.
  PyObject* with_gradient = nullptr;
  Index gradient_rows = 0;
};
constexpr PyObject* Prepared::* kHeldObjects[] = {&Prepared::empty, &Prepared::dtype,
                                                  &Prepared::with_gradient};

struct OperationObject {
  PyObject_HEAD Prepared prepared;
};

PyTypeObject* operation_type = nullptr;

inline Prepared& prepared_in(PyObject* operation) {
  return reinterpret_cast<OperationObject*>(operation)->prepared;
}

// Null, with an exception set, for any other object.
const Prepared* as_prepared(PyObject* object) {
  return require(Py_TYPE(object) == operation_type, "an operation is missing")
             ? &prepared_in(object)
             : nullptr;
}

using FastFunction = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

PyMethodDef fast(const char* name, FastFunction function, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, doc};
}

// -1 if no entry has this name.
template <class Entry>
Index position_of(PyObject* name, const Entry* entries, Index count) {
  for (Index i = 0; PyUnicode_Check(name) && i < count; ++i)
    if (PyUnicode_CompareWithASCIIString(name, entries[i].name) == 0) return i;
  return -1;
}

bool parse_option(PyObject* object, Index& value) { return parse_integer(object, value); }

bool parse_option(PyObject* object, double& value) {
  value = PyFloat_AsDouble(object);
  return !PyErr_Occurred();
}

bool parse_option(PyObject* object, bool& value) {
  value = object == Py_True;
  return require(PyBool_Check(object), "a flag is not True or False");
}

bool parse_option(PyObject* object, PyObject*& value) { return value = object, true; }

bool parse_option(PyObject* name, Type& type) {
  const Index position = position_of(name, kTypes, std::size(kTypes));
  type = static_cast<Type>(position);
  return require(position >= 0, "a dtype is unknown");
}

bool parse_option(PyObject* name, ActivationCode& activation) {
  const Index position =
      position_of(name, any_kernels().activations, any_kernels().activation_count);
  activation = static_cast<ActivationCode>(position);
  return require(position >= 0, "the activation is unknown");
}

inline bool is_known_format(Index code, const Kernels& kernels) {
  return require(0 <= code && code < kernels.format_count + kQuantizedKindCount,
                 "the weight format is unknown");
}

bool parse_format_name(PyObject* name, Index& code) {
  const Kernels& kernels = any_kernels();
  const Index kind = position_of(name, kQuantizedKinds, kQuantizedKindCount);
  code = kind < 0 ? position_of(name, kernels.formats, kernels.format_count)
                  : kernels.format_count + kind;
  return is_known_format(code, kernels);
}

// A format is its name, or a dict of that and its parameters.
bool parse_option(PyObject* object, WeightFormat& format) {
  format = {};
  if (!PyDict_Check(object)) return parse_format_name(object, format.code);
  auto& [group, zero, has_offsets] = format.parameters;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &value);) {
    const auto is = [&](const char* name) {
      return PyUnicode_Check(key) && PyUnicode_CompareWithASCIIString(key, name) == 0;
    };
    const bool fine = is("name")          ? parse_format_name(value, format.code)
                      : is("group")       ? parse_option(value, group)
                      : is("zero")        ? parse_option(value, zero)
                      : is("has_offsets") ? parse_option(value, has_offsets)
                      : is("is_balanced") ? parse_option(value, format.is_balanced)
                                          : refuse("a format's parameter is unknown");
    if (!fine) return false;
  }
  return is_known_format(format.code, any_kernels());
}

// None leaves an option as it was.
bool set_option(Prepared& p, const char* name, PyObject* value) {
  bool is_known = false, fine = true;
  const auto option = [&](const char* its_name, auto& field) {
    if (is_known || std::strcmp(name, its_name)) return;
    is_known = true, fine = value == Py_None || parse_option(value, field);
  };
  option("x", p.x), option("w", p.w), option("b", p.b), option("y", p.y);
  option("activation", p.activation), option("in_out", p.is_in_out);
  option("may_pair", p.may_pair), option("quantize_inputs", p.quantize_inputs);
  option("batch_ndim", p.batch_ndim), option("format", p.format);
  option("table_rows", p.table_rows);
  option("q", p.q), option("k", p.k), option("v", p.v), option("sinks", p.sinks);
  option("sums", p.sums), option("scale", p.scale), option("softcap", p.softcap);
  option("group", p.group), option("lowest", p.lowest), option("highest", p.highest);
  option("ends_at_last_key", p.ends_at_last_key);
  option("empty", p.empty), option("dtype", p.dtype), option("needs_strides", p.needs_strides);
  option("outputs", p.outputs), option("with_gradient", p.with_gradient);
  option("gradient_rows", p.gradient_rows);
  return fine && require(is_known, "an option is unknown");
}

PyObject* create_operation(Prepared prepared, PyObject* args, PyObject* options) {
  if (!require(PyTuple_Size(args) == 0, "options go by name")) return nullptr;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; options && PyDict_Next(options, &position, &key, &value);) {
    const char* name = PyUnicode_AsUTF8AndSize(key, nullptr);
    if (!name || !set_option(prepared, name, value)) return nullptr;
  }
  PyObject* operation = PyType_GenericAlloc(operation_type, 0);
  if (!operation) return nullptr;
  for (const auto held : kHeldObjects) Py_XINCREF(prepared.*held);
  prepared_in(operation) = prepared;
  return operation;
}

PyObject* new_operation(PyTypeObject*, PyObject* args, PyObject* options) {
  return create_operation({}, args, options);
}

PyObject* replace_options(PyObject* self, PyObject* args, PyObject* options) {
  return create_operation(prepared_in(self), args, options);
}

int traverse_operation(PyObject* self, visitproc visit, void* arg) {
  for (const auto held : kHeldObjects) Py_VISIT(prepared_in(self).*held);
  Py_VISIT(Py_TYPE(self));
  return 0;
}

void free_operation(PyObject* self) {
  PyObject_GC_UnTrack(self);
  for (const auto held : kHeldObjects) Py_XDECREF(prepared_in(self).*held);
  PyObject_GC_Del(self);
  Py_DECREF(reinterpret_cast<PyObject*>(operation_type));
}

bool add_operation_type(PyObject* module, PyMethodDef* methods) {
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_operation)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(free_operation)},
                         {Py_tp_traverse, reinterpret_cast<void*>(traverse_operation)},
                         {Py_tp_methods, methods},
                         {0, nullptr}};
  PyType_Spec spec = {"_xplinear_kernel.Operation", sizeof(OperationObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, slots};
  operation_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  return operation_type && PyModule_AddType(module, operation_type) == 0;
}

}  // namespace
}  // namespace xplinear
