// The functions that compute.
#pragma once

#include "platform/system.hpp"
#include "python/packing.hpp"
#include "python/threads.hpp"
#include "runtime/sorting.hpp"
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

// The optional last argument, at `position`.
bool parse_threads(PyObject* const* args, Py_ssize_t count, Py_ssize_t position, Index& threads) {
  threads = 0;
  return count <= position || parse_integer(args[position], threads);
}

bool note_path(Outcome outcome) {
  path_of_this_thread = outcome.path;
  return outcome.status == Status::done;
}

// As `run` counts. In a product short enough for that to matter, an FMA has about two useful lanes.
double multiplications(const Product& p) { return 2 * product_work(p.rows, p.n, p.m) * p.batches; }

bool run_product(const Kernels& kernels, const Product& call, Index threads) {
  return note_path(run(kernels.multiply, call, multiplications(call), threads));
}

// `described` is null, or has X, W and b, where they are arrays.
PyObject* multiply_described(PyObject* const* args, Py_ssize_t count,
                             const Description* described) {
  const Kernels* kernels = selected_kernels();
  Spec spec;
  Index threads;
  if (!kernels || !has_arguments(count, 5, 6) || !parse_spec(args[0], *kernels, spec) ||
      !parse_threads(args, count, 5, threads))
    return nullptr;
  const Expected arrays[] = {
      {args[1], spec.x, Role::operand, described},
      {args[2], Type{spec.w}, Role::operand, described ? described + 1 : nullptr},
      {args[3], spec.b, Role::optional_operand, described ? described + 2 : nullptr},
      {args[4], spec.y, Role::result}};
  return with_views(arrays, [&](Argument* a) {
    View& w = a[1].view;
    if (const int last = w.shape.ndim - 1; spec.is_in_out && last > 0) {
      std::swap(w.shape.length[last], w.shape.length[last - 1]);
      std::swap(w.stride[last], w.stride[last - 1]);
    }
    Product call;
    call.activation = spec.activation;
    call.pairs = spec.may_pair && spec.x == Type::bf16 && w.type == Type::bf16 &&
                 kMachine.multiplies_bfloat16;
    return fits(describe(a[0].view, w, a[2].view, a[3].view, spec.batch_ndim, call)) &&
           run_product(*kernels, call, threads);
  });
}

PyObject* multiply_packed_described(PyObject* const* args, Py_ssize_t count,
                                    const Description* described) {
  const Kernels* kernels = selected_kernels();
  Spec spec;
  PackedOptions options;
  Index threads;
  if (!kernels || !has_arguments(count, 5, 6) || !parse_spec(args[0], *kernels, spec, options) ||
      !parse_threads(args, count, 5, threads) ||
      !require(spec.batch_ndim == 0, "packed weights have no batch axes"))
    return nullptr;
  Argument packed;
  const auto compute = [&](Argument* a) {
    Product call;
    call.packed = packed.view.data, call.format = FormatCode{spec.w};
    call.activation = spec.activation, call.pairs = false;
    call.is_transposed = options.is_transposed;
    if (!fits(describe_inputs(a[0].view, a[1].view, a[2].view, 0, call))) return false;
    const PackedMatrix matrix = packed_matrix(call);
    PackedShape shape;
    if (!shape.set(spec.w, options.parameters, matrix.m, matrix.n, options.is_balanced) ||
        !holds(packed, shape))
      return false;
    call.quantization = shape.quantization(), call.balance = shape.balance_in(call.packed);
    if (options.rounds_inputs) call.integer_tiles = selected_integer_tiles;
    return run_product(*kernels, call, threads);
  };
  const Expected arrays[] = {
      {args[1], spec.x, Role::operand, described},
      {args[3], spec.b, Role::optional_operand, described ? described + 2 : nullptr},
      {args[4], spec.y, Role::result}};
  PyObject* result = parse_packed(args[2], false, packed) ? with_views(arrays, compute) : nullptr;
  packed.release();
  return result;
}

PyObject* multiply(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return multiply_described(args, count, nullptr);
}

PyObject* multiply_packed(PyObject*, PyObject* const* args, Py_ssize_t count) {
  return multiply_packed_described(args, count, nullptr);
}

// A copy, since another thread may be changing them, and their order.
struct RowIndices {
  std::vector<Index> values, order;

  bool read(const View& view, Index m) try {
    if (!require(view.shape.ndim == 1, "the indices must have one axis")) return false;
    values.resize(view.shape.length[0]);
    const char* source = view.data;
    for (Index& index : values) {
      std::memcpy(&index, source, sizeof index);
      if (index < 0 || index >= m) return refuse("the rows lie outside the weights");
      source += view.stride[0];
    }
    order = sorted_positions(values, m);
    return true;
  } catch (const std::exception&) {
    return PyErr_NoMemory();
  }
};

PyObject* look_up(PyObject*, PyObject* const* args, Py_ssize_t count) {
  const Kernels* kernels = selected_kernels();
  PackedShape shape;
  Type types[1] = {};
  Index threads;
  if (!kernels || !has_arguments(count, 7, 8) ||
      !parse_packed_shape(args[0], args[2], args[3], shape) || !parse_types(args[5], types) ||
      !parse_threads(args, count, 7, threads))
    return nullptr;
  Argument packed, indices;
  RowIndices rows;
  const auto compute = [&](Argument* a) {
    const View& y = a[0].view;
    Lookup call;
    call.rows = rows.values.size();
    call.indices = rows.values.data(), call.order = rows.order.data();
    call.weights = {packed.view.data, shape.quantization(),
                    shape.code,       shape.m,
                    shape.n,          shape.balance_in(packed.view.data)};
    call.y = {y.data, y.type};
    return fits(y.shape.ndim == 2 && from_end(y, 2) == call.rows && from_end(y, 1) == shape.n) &&
           note_path(run(kernels->look_up, call, 4.0 * call.rows * shape.n, threads));
  };
  const Expected arrays[] = {{args[6], types[0], Role::result}};
  const bool fine = parse_packed(args[1], false, packed) && holds(packed, shape) &&
                    indices.parse_buffer(args[4], sizeof(Index), false) &&
                    rows.read(indices.view, shape.m);
  PyObject* result = fine ? with_views(arrays, compute) : nullptr;
  packed.release();
  indices.release();
  return result;
}

template <bool Gradient>
PyObject* map(PyObject*, PyObject* const* args, Py_ssize_t count) {
  const Kernels* kernels = selected_kernels();
  Spec spec;
  Index threads;
  if (!kernels || !has_arguments(count, 4, 5) || !parse_spec(args[0], *kernels, spec) ||
      !parse_threads(args, count, 4, threads))
    return nullptr;
  const Expected arrays[] = {{args[1], spec.x, Role::operand},
                             {args[2], spec.b, Gradient ? Role::operand : Role::optional_operand},
                             {args[3], spec.y, Role::result}};
  return with_views(arrays, [&](Argument* a) {
    Elementwise call;
    call.activation = spec.activation, call.gradient = Gradient;
    return fits(describe(a[0].view, a[1].view, a[2].view, call)) &&
           run(kernels->map, call, 16.0 * call.rows * call.columns, threads).status == Status::done;
  });
}

PyObject* last_path(PyObject*, PyObject*) {
  return path_of_this_thread ? PyUnicode_FromString(path_of_this_thread) : Py_NewRef(Py_None);
}

}  // namespace
}  // namespace xplinear
