// From N-dimensional strided arrays to the kernel's batches of matrices.
#pragma once

#include "runtime/calls.hpp"

namespace xplinear {

// Of any operand, after broadcasting. No offset in bytes can then overflow.
constexpr Index kMostElements = Index{1} << 56;
// Of a query or a value. Attention's buffers grow with it.
constexpr Index kMostDepth = 1 << 16;

struct Shape {
  int ndim;
  Index length[kMostAxes + 2];
};

// An array as its library holds it. `data` is null where it is absent.
struct View {
  char* data;
  Type type;
  Shape shape;
  Index stride[kMostAxes + 2];  // in bytes
};

static inline Index product_of(const Shape& shape, int first, int end) {
  Index product = 1;
  for (int axis = first; axis < end; ++axis) product *= shape.length[axis];
  return product;
}

// Appends an inner axis, merging it into the one before where the strides allow.
static inline void append_axis(Axes& axes, Index length, Index stride) {
  if (length == 1) return;
  const int last = axes.count - 1;
  if (axes.length[last] == 1 || axes.stride[last] == length * stride) {
    axes.length[last] *= length;
    axes.stride[last] = stride;
  } else {
    axes.length[axes.count] = length;
    axes.stride[axes.count++] = stride;
  }
}

// Broadcasts `view` to `shape`, which is (batch axes, row axes, columns). False if it does not fit.
static inline bool broadcast(const View& view, const Shape& shape, int batch_ndim, Operand& to) {
  to.data = view.data;
  to.type = view.type;
  to.step = size_of(view.type);
  to.batch.count = to.rows.count = 1;
  to.batch.length[0] = to.rows.length[0] = 1;
  to.batch.stride[0] = to.rows.stride[0] = 0;
  if (!view.data) return true;
  const int extra = view.shape.ndim - shape.ndim;
  if (extra > 0 && product_of(view.shape, 0, extra) != 1) return false;
  for (int axis = 0; axis < shape.ndim; ++axis) {
    const Index length = shape.length[axis];
    const Index own = axis + extra < 0 ? 1 : view.shape.length[axis + extra];
    if (own != length && own != 1) return false;
    const Index stride = own == 1 ? 0 : view.stride[axis + extra];
    if (axis < shape.ndim - 1)
      append_axis(axis < batch_ndim ? to.batch : to.rows, length, stride);
    else if (length > 1)
      to.step = stride;
  }
  return true;
}

// The first `leading` axes of `shape`, then `count` more.
static inline void extend(const Shape& shape, int leading, const Index* more, int count,
                          Shape& to) {
  to.ndim = leading + count;
  for (int axis = 0; axis < to.ndim; ++axis)
    to.length[axis] = axis < leading ? shape.length[axis] : more[axis - leading];
}

// The length of an axis counted from the last, which is 1. Axes that are missing have length 1.
static inline Index from_end(const View& view, int position) {
  return position <= view.shape.ndim ? view.shape.length[view.shape.ndim - position] : 1;
}

// Each of these fills in a call's sizes and operands from arrays, for a result that is not empty.
// They return false if the shapes do not fit.

// All of a product but its weights.
static inline bool describe_inputs(const View& x, const View& b, const View& y, int batch_ndim,
                                   Product& call) {
  const int leading = x.shape.ndim - 1;
  if (leading < batch_ndim || y.shape.ndim < leading || y.shape.ndim > leading + 1) return false;
  call.batches = product_of(y.shape, 0, batch_ndim);
  call.rows = product_of(y.shape, batch_ndim, leading);
  call.m = product_of(y.shape, leading, y.shape.ndim);
  call.n = x.shape.length[leading];
  call.y = {y.data, y.type};
  if (1.0 * call.batches * larger(call.rows, call.m) * call.n > kMostElements) return false;
  Shape shape;
  extend(y.shape, leading, &call.n, 1, shape);
  if (!broadcast(x, shape, batch_ndim, call.x)) return false;
  shape.length[leading] = call.m;
  return broadcast(b, shape, batch_ndim, call.b);
}

// w is (batch..., m, n) or (n,).
static inline bool describe(const View& x, const View& w, const View& b, const View& y,
                            int batch_ndim, Product& call) {
  call.packed = nullptr;
  if (!describe_inputs(x, b, y, batch_ndim, call)) return false;
  if (w.shape.ndim == 0 || from_end(w, 2) != call.m || from_end(w, 1) != call.n) return false;
  const Index matrix[] = {call.m, call.n};
  Shape shape;
  extend(y.shape, batch_ndim, matrix, 2, shape);
  return broadcast(w, shape, batch_ndim, call.w);
}

static inline bool describe(const View& z, const View& other, const View& y, Elementwise& call) {
  const Index one = 1;
  Shape shape;
  extend(y.shape, y.shape.ndim, &one, y.shape.ndim == 0, shape);
  call.rows = product_of(shape, 0, shape.ndim - 1);
  call.columns = shape.length[shape.ndim - 1];
  call.y = {y.data, y.type};
  if (!broadcast(z, shape, 0, call.z) || !broadcast(other, shape, 0, call.other)) return false;
  // One long row fills the vectors better than many short ones.
  const auto is_flat = [&](Operand& operand) {
    if (operand.data && call.columns == 1 && operand.rows.count == 1)
      operand.step = operand.rows.stride[0];
    return !operand.data ||
           (operand.rows.count == 1 && operand.rows.stride[0] == call.columns * operand.step);
  };
  if (is_flat(call.z) && is_flat(call.other)) call.columns *= call.rows, call.rows = 1;
  return true;
}

// Splits axis -3 into (shared heads, group), so that grouped heads broadcast.
static inline void split_heads(View& view, Index query_heads, Index group) {
  const int axis = view.shape.ndim - 3;
  if (axis < 0) return;
  for (int i = view.shape.ndim++; i > axis; --i)
    view.shape.length[i] = view.shape.length[i - 1], view.stride[i] = view.stride[i - 1];
  const Index inner = view.shape.length[axis] == query_heads ? group : 1;
  view.shape.length[axis] /= inner, view.stride[axis] *= inner;
  view.shape.length[axis + 1] = inner;
}

struct AttentionViews {
  const View &q, &k, &v, &mask, &bias, &sinks, &saved;
};

static inline Type sums_type(Type result) { return result == Type::f64 ? result : Type::f32; }

// Broadcasts `view` to the leading axes of `y`, with matrices of this size.
static inline bool broadcast_matrices(const View& view, const View& y, Index rows, Index columns,
                                      Operand& operand) {
  const Index matrix[] = {rows, columns};
  Shape shape;
  extend(y.shape, y.shape.ndim - 2, matrix, 2, shape);
  return broadcast(view, shape, y.shape.ndim - 2, operand);
}

// Whether `view` is absent, or has a row of sums with this length for each query.
static inline bool has_rows_of_sums(const View& view, const Attention& call, Index length) {
  return !view.data ||
         (view.type == sums_type(call.y.type) && from_end(view, 1) == length &&
          product_of(view.shape, 0, view.shape.ndim - 1) == call.batches * call.queries);
}

// Of `y`, the shape and the place of the result. The window may have any limits before this.
static inline bool describe(const AttentionViews& views, const View& y, Output result,
                            Attention& call) {
  const auto& [q, k, v, mask, bias, sinks, saved] = views;
  const int leading = y.shape.ndim - 2;
  if (leading < 0 || q.shape.ndim < 2 || k.shape.ndim < 2 || v.shape.ndim < 2) return false;
  call.batches = product_of(y.shape, 0, leading);
  call.queries = y.shape.length[leading];
  call.value_depth = y.shape.length[leading + 1];
  call.keys = k.shape.length[k.shape.ndim - 2];
  call.depth = k.shape.length[k.shape.ndim - 1];
  call.y = result, call.saved = saved.data;
  if (call.lowest > call.highest) call.lowest = call.highest = call.keys;  // nothing is seen
  call.lowest = clamped(call.lowest, -call.queries, call.keys);
  call.highest = clamped(call.highest, -call.queries, call.keys);
  return from_end(q, 2) == call.queries && from_end(q, 1) == call.depth &&
         from_end(v, 2) == call.keys && from_end(v, 1) == call.value_depth &&
         larger(call.depth, call.value_depth) <= kMostDepth &&
         has_rows_of_sums(saved, call, call.value_depth + kSavedBesideResult) &&
         broadcast_matrices(y, y, call.queries, call.value_depth, call.y_strides) &&
         broadcast_matrices(q, y, call.queries, call.depth, call.q) &&
         broadcast_matrices(k, y, call.keys, call.depth, call.k) &&
         broadcast_matrices(v, y, call.keys, call.value_depth, call.v) &&
         broadcast_matrices(mask, y, call.queries, call.keys, call.mask) &&
         broadcast_matrices(bias, y, call.queries, call.keys, call.bias) &&
         broadcast_matrices(sinks, y, 1, 1, call.sinks);
}

struct GradientViews {
  const View &q, &k, &v, &bias, &sinks;
};

static inline bool describe(const AttentionViews& views, const View& dy, const GradientViews& d,
                            AttentionGradients& call) {
  const Type type = sums_type(views.saved.type);
  if (!views.saved.data || !describe(views, dy, {nullptr, type}, call)) return false;
  const auto fit = [&](const View& view, Index rows, Index columns, bool is_whole, Operand& to) {
    const bool is_right = from_end(view, 2) == rows && from_end(view, 1) == columns;
    return (!view.data || (view.type == type && (is_right || !is_whole))) &&
           broadcast_matrices(view, dy, rows, columns, to);
  };
  call.dsinks = d.sinks.data;
  if (!has_rows_of_sums(d.sinks, call, 1) || (d.sinks.data && !views.sinks.data) ||
      !broadcast_matrices(dy, dy, call.queries, call.value_depth, call.dy) ||
      !fit(d.q, call.queries, call.depth, true, call.dq) ||
      !fit(d.k, call.keys, call.depth, true, call.dk) ||
      !fit(d.v, call.keys, call.value_depth, true, call.dv) ||
      !fit(d.bias, call.queries, call.keys, false, call.dbias))
    return false;
  call.owners.count = 1, call.owners.length[0] = 1, call.owners.stride[0] = 0;
  call.members = call.owners;
  const int ndim = dy.shape.ndim;
  for (int axis = 0; axis < ndim - 2; ++axis) {
    const auto repeats = [&](const View& view) {
      return view.data && from_end(view, ndim - axis) == 1;
    };
    const bool is_shared = repeats(d.q) || repeats(d.k) || repeats(d.v) || repeats(d.bias);
    append_axis(is_shared ? call.members : call.owners, dy.shape.length[axis],
                product_of(dy.shape, axis + 1, ndim - 2));
  }
  return true;
}

}  // namespace xplinear
