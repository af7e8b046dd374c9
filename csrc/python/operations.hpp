// An operation's methods that compute.
#pragma once

#include "ops/prepared/row_indices.hpp"
#include "platform/system.hpp"
#include "python/packing.hpp"
#include "python/threads.hpp"
#include "runtime/work.hpp"

namespace xplinear {
namespace {

thread_local const char* path_of_this_thread = nullptr;

struct Expected {
  PyObject* object;
  Type type;
  Role role;
  const Description* described = nullptr;
};

// Parses arrays, of which the last is the result, and calls `compute` unless that is empty.
template <int Count, class Compute>
XPLINEAR_INLINE PyObject* with_views(const Expected (&arrays)[Count], Compute compute) {
  Argument arguments[Count];
  bool fine = true;
  XPLINEAR_UNROLL
  for (int i = 0; i < Count; ++i)
    fine = fine && arguments[i].parse(arrays[i].object, arrays[i].type, arrays[i].role,
                                      arrays[i].described);
  if (const Argument& y = arguments[Count - 1]; fine && !y.is_empty()) {
    platform::prepare_pages(y.view.data,
                            product_of(y.view.shape, 0, y.view.shape.ndim) * size_of(y.view.type),
                            y.has_buffer());
    fine = compute(arguments);
  }
  for (Argument& argument : arguments) argument.release();
  return fine ? Py_NewRef(Py_None) : nullptr;
}

// The optional last argument, which follows `arrays` others.
bool parse_threads(PyObject* const* args, Py_ssize_t count, Py_ssize_t arrays, Index& threads) {
  threads = 0;
  return has_arguments(count, arrays, arrays + 1) &&
         (count == arrays || parse_integer(args[arrays], threads));
}

bool note_path(Outcome outcome) {
  path_of_this_thread = outcome.path;
  return outcome.status == Status::done;
}

// As `run` counts. In a product short enough for that to matter, an FMA has about two useful lanes.
double multiplications(const Product& p) { return 2 * product_work(p.rows, p.n, p.m) * p.batches; }

// `described` is null, or has X, W and b, where they are arrays.
PyObject* multiply_described(const Operation& operation, PyObject* const* args, Index threads,
                             const Description* described) {
  const Kernels* kernels = selected_kernels();
  if (!kernels) return nullptr;
  const Expected arrays[] = {
      {args[0], operation.x, Role::operand, described},
      {args[2], operation.b, Role::optional_operand, described ? described + 2 : nullptr},
      {args[3], operation.y, Role::result}};
  Argument w;
  const auto compute = [&](Argument* a) {
    Product call;
    PackedShape shape;
    return is_fine(reshape_product(operation, *kernels, selected_integer_tiles, a[0].view, w.view,
                                   a[1].view, a[2].view, shape, call)) &&
           note_path(run(kernels->multiply, call, multiplications(call), threads));
  };
  const bool has_weights =
      operation.format.is_given()
          ? parse_packed(args[1], false, w)
          : w.parse(args[1], operation.w, Role::operand, described ? described + 1 : nullptr);
  PyObject* result = has_weights ? with_views(arrays, compute) : nullptr;
  w.release();
  return result;
}

PyObject* multiply(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Index threads;
  if (!parse_threads(args, count, 4, threads)) return nullptr;
  return multiply_described(prepared_in(self), args, threads, nullptr);
}

bool read_indices(const View& view, Index m, RowIndices& rows) try {
  if (!require(view.shape.ndim == 1, "the indices must have one axis")) return false;
  Axes axis;
  axis.count = 1, axis.stride[0] = view.stride[0];
  return require(rows.read(view.data, axis, view.shape.length[0], m),
                 "the rows lie outside the weights");
} catch (const std::exception&) {
  return PyErr_NoMemory();
}

PyObject* look_up(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  PackedShape shape;
  Index m, n, threads;
  if (!kernels || !parse_threads(args, count, 5, threads) || !parse_integer(args[1], m) ||
      !parse_integer(args[2], n) || !is_known_format(operation.format.code, *kernels) ||
      !is_fine(shape.set(*kernels, operation.format, m, n)))
    return nullptr;
  Argument packed, indices;
  RowIndices rows;
  const auto compute = [&](Argument* a) {
    const View& y = a[0].view;
    const Lookup call = rows.into(y, shape, packed.view.data);
    return fits(y.shape.ndim == 2 && from_end(y, 2) == call.rows && from_end(y, 1) == shape.n) &&
           note_path(run(kernels->look_up, call, 4.0 * call.rows * shape.n, threads));
  };
  const Expected arrays[] = {{args[4], operation.y, Role::result}};
  const bool fine = parse_packed(args[0], false, packed) && holds(packed, shape) &&
                    indices.parse_buffer(args[3], sizeof(Index), false) &&
                    read_indices(indices.view, shape.m, rows);
  PyObject* result = fine ? with_views(arrays, compute) : nullptr;
  packed.release();
  indices.release();
  return result;
}

template <bool Gradient>
PyObject* map(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  Index threads;
  if (!kernels || !parse_threads(args, count, 3, threads)) return nullptr;
  const Expected arrays[] = {
      {args[0], operation.x, Role::operand},
      {args[1], operation.b, Gradient ? Role::operand : Role::optional_operand},
      {args[2], operation.y, Role::result}};
  return with_views(arrays, [&](Argument* a) {
    Elementwise call;
    call.activation = operation.activation, call.gradient = Gradient;
    return fits(describe(a[0].view, a[1].view, a[2].view, call)) &&
           run(kernels->map, call, 16.0 * call.rows * call.columns, threads).status == Status::done;
  });
}

PyObject* last_path(PyObject*, PyObject*) {
  return path_of_this_thread ? PyUnicode_FromString(path_of_this_thread) : Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
