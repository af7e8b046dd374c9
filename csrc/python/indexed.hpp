// The functions whose rows choose their weights. Each returns whether every index was in range.
#pragma once

#include <memory>
#include <new>

#include "ops/indexed/indexed.hpp"
#include "python/operations.hpp"

namespace xplinear {
namespace {

// An int64 array that broadcasts to the leading axes of `rows`, and what became of it.
class IndexArgument {
 public:
  bool parse(PyObject* object) { return argument_.parse_buffer(object, sizeof(Index), false); }

  bool describe(const View& rows, Index experts, Choices& choices) {
    View& view = argument_.view;
    view.type = Type::f64;  // of the same size
    view.stride[view.shape.ndim] = 0, view.shape.length[view.shape.ndim++] = 1;
    const Index one = 1;
    Shape shape;
    extend(rows.shape, rows.shape.ndim - 1, &one, 1, shape);
    choices.experts = experts;
    return fits(broadcast(view, shape, 0, choices.index));
  }

  bool note(Outcome outcome) {
    is_in_range_ = outcome.status != Status::out_of_range;
    return note_path(outcome) || !is_in_range_;
  }

  // Takes over what `with_views` returned.
  PyObject* verdict(PyObject* done) {
    argument_.release();
    Py_XDECREF(done);
    return done ? PyBool_FromLong(is_in_range_) : nullptr;
  }

 private:
  Argument argument_;
  bool is_in_range_ = true;
};

// All of a call but its weights and biases. `x` gains the leading axes that only `y` has.
bool describe_rows(View& x, const View& y, const Operation& operation, Product& all) {
  if (const int missing = y.shape.ndim - x.shape.ndim; missing > 0 && x.shape.ndim > 0) {
    for (int axis = y.shape.ndim - 1; axis >= 0; --axis) {
      x.shape.length[axis] = axis < missing ? 1 : x.shape.length[axis - missing];
      x.stride[axis] = axis < missing ? 0 : x.stride[axis - missing];
    }
    x.shape.ndim = y.shape.ndim;
  }
  View absent;
  absent.data = nullptr, absent.type = Type::f32;
  all.activation = operation.activation, all.packed = nullptr, all.pairs = false;
  return fits(x.shape.ndim == y.shape.ndim && y.shape.ndim > 0 && operation.batch_ndim == 0 &&
              describe_inputs(x, absent, y, 0, all));
}

struct StackedExperts {
  const View &w, &b;
  bool is_in_out;

  static void aim(const void* context, Index expert, Product& product) {
    const auto& [w, b, is_in_out] = *static_cast<const StackedExperts*>(context);
    product.w = product.b;  // absent, so with axes of length 1
    product.w.data = w.data + expert * w.stride[0], product.w.type = w.type;
    product.w.rows.length[0] = product.m;
    product.w.rows.stride[0] = product.m > 1 ? w.stride[1 + is_in_out] : 0;
    product.w.step = product.n > 1 ? w.stride[2 - is_in_out] : size_of(w.type);
    if (!b.data) return;
    product.b.data = b.data + expert * b.stride[0];
    product.b.type = b.type, product.b.step = b.stride[1];
  }

  bool fit(const Product& all) const {
    const Index *shape = w.shape.length, *bias = b.shape.length;
    return w.shape.ndim == 3 && shape[1 + is_in_out] == all.m && shape[2 - is_in_out] == all.n &&
           (!b.data || (b.shape.ndim == 2 && bias[0] == shape[0] && bias[1] == all.m));
  }
};

PyObject* multiply_stacked(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  Index threads;
  if (!kernels || !parse_threads(args, count, 5, threads)) return nullptr;
  IndexArgument index;
  const auto compute = [&](Argument* a) {
    const StackedExperts experts{a[1].view, a[2].view, operation.is_in_out};
    IndexedProduct call;
    call.kernels = kernels, call.aim = StackedExperts::aim, call.context = &experts;
    if (!describe_rows(a[0].view, a[3].view, operation, call.all) || !fits(experts.fit(call.all)))
      return false;
    call.all.pairs = operation.pairs(operation.x, operation.w);
    return index.describe(a[3].view, experts.w.shape.length[0], call.choices) &&
           index.note(run(multiply_indexed, call, multiplications(call.all), threads));
  };
  const Expected arrays[] = {{args[0], operation.x, Role::operand},
                             {args[1], operation.w, Role::operand},
                             {args[3], operation.b, Role::optional_operand},
                             {args[4], operation.y, Role::result}};
  return index.verdict(index.parse(args[2]) ? with_views(arrays, compute) : nullptr);
}

// Each has its own format, options and bias.
struct PackedExpert {
  const Operation* operation;
  PackedShape shape;
  Argument packed, bias;

  bool parse(const Kernels& kernels, PyObject* its_operation, PyObject* memory, PyObject* b,
             const Product& all) {
    if (!(operation = as_prepared(its_operation))) return false;
    const bool turns = operation->is_in_out;
    return is_known_format(operation->format.code, kernels) &&
           is_fine(shape.set(kernels, operation->format, turns ? all.n : all.m,
                             turns ? all.m : all.n)) &&
           parse_packed(memory, false, packed) && holds(packed, shape) &&
           bias.parse(b, operation->b, Role::optional_operand) &&
           fits(!bias.view.data || (bias.view.shape.ndim == 1 && from_end(bias.view, 1) == all.m));
  }

  static void aim(const void* context, Index expert, Product& product) {
    const PackedExpert& own = static_cast<const PackedExpert*>(context)[expert];
    aim_at_packed(*own.operation, selected_integer_tiles, own.packed.view.data, own.shape, product);
    if (const View& b = own.bias.view; b.data)
      product.b.data = b.data, product.b.type = b.type, product.b.step = b.stride[0];
  }
};

// This operation names the types of X and Y, and the activation.
PyObject* multiply_listed(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  Index threads;
  if (!kernels || !parse_threads(args, count, 6, threads)) return nullptr;
  PyObject *operations = args[0], *memories = args[2], *biases = args[4];
  const auto length = [](PyObject* tuple) {
    return PyTuple_Check(tuple) ? PyTuple_Size(tuple) : 0;
  };
  const Index listed = length(operations);
  if (!require(listed > 0 && length(memories) == listed && length(biases) == listed,
               "operations, weights and biases must be tuples with an item for each expert"))
    return nullptr;
  const std::unique_ptr<PackedExpert[]> experts(new (std::nothrow) PackedExpert[listed]);
  if (!experts) return PyErr_NoMemory();
  IndexArgument index;
  const auto compute = [&](Argument* a) {
    IndexedProduct call;
    call.kernels = kernels, call.aim = PackedExpert::aim, call.context = experts.get();
    bool fine = describe_rows(a[0].view, a[1].view, operation, call.all);
    for (Index e = 0; fine && e < listed; ++e)
      fine = experts[e].parse(*kernels, PyTuple_GetItem(operations, e),
                              PyTuple_GetItem(memories, e), PyTuple_GetItem(biases, e), call.all);
    return fine && index.describe(a[1].view, listed, call.choices) &&
           index.note(run(multiply_indexed, call, multiplications(call.all), threads));
  };
  const Expected arrays[] = {{args[1], operation.x, Role::operand},
                             {args[5], operation.y, Role::result}};
  PyObject* done = index.parse(args[3]) ? with_views(arrays, compute) : nullptr;
  for (Index e = 0; e < listed; ++e) experts[e].packed.release(), experts[e].bias.release();
  return index.verdict(done);
}

// dW and db may each be None. The operation's types are those of X, dW, db and dZ.
PyObject* sum_by_expert(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  const Operation& operation = prepared_in(self);
  const Kernels* kernels = selected_kernels();
  Index threads;
  if (!kernels || !parse_threads(args, count, 5, threads)) return nullptr;
  const bool has_dw = args[3] != Py_None, has_db = args[4] != Py_None;
  IndexArgument index;
  const auto compute = [&](Argument* a) {
    const View &dz = a[1].view, &dw = a[2].view, &db = a[3].view;
    Product all;
    if (!describe_rows(a[0].view, dz, operation, all)) return false;
    IndexedGradient call;
    call.kernels = kernels, call.rows = all.rows, call.identity = operation.activation;
    const bool is_left = call.dz_is_left = !operation.is_in_out;
    (is_left ? call.right : call.left) = all.x;
    broadcast(dz, dz.shape, 0, is_left ? call.left : call.right);
    call.left_columns = is_left ? all.m : all.n, call.right_columns = is_left ? all.n : all.m;
    call.y = {has_dw ? dw.data : nullptr, dw.type};
    call.sums = {has_db ? db.data : nullptr, db.type};
    const Index experts = has_dw ? from_end(dw, 3) : from_end(db, 2);
    return fits(!has_dw || (dw.shape.ndim == 3 && from_end(dw, 2) == call.left_columns &&
                            from_end(dw, 1) == call.right_columns)) &&
           fits(!has_db ||
                (db.shape.ndim == 2 && from_end(db, 2) == experts && from_end(db, 1) == all.m)) &&
           index.describe(dz, experts, call.choices) &&
           index.note(run(sum_indexed, call, (all.rows + 1.0 * experts) * all.n * all.m, threads));
  };
  const Expected dw{args[3], operation.w, Role::result}, db{args[4], operation.b, Role::result};
  const Expected arrays[] = {{args[0], operation.x, Role::operand},
                             {args[1], operation.y, Role::operand},
                             has_dw ? dw : db,
                             has_db ? db : dw};
  return index.verdict(index.parse(args[2]) ? with_views(arrays, compute) : nullptr);
}

}  // namespace
}  // namespace xplinear
