// The calls that the kernel takes, in terms of batches of strided matrices.
#pragma once

#include "runtime/types.hpp"

namespace xplinear {

// Axes longer than 1; more would not fit in memory.
constexpr int kMostAxes = 64;

// Several strided axes that are counted as one, the innermost last. There is at least one.
struct Axes {
  int count;
  Index length[kMostAxes];
  Index stride[kMostAxes];  // in bytes
};

static inline Index offset_of(const Axes& axes, Index position) {
  Index offset = 0;
  for (int axis = axes.count - 1; axis > 0; --axis) {
    offset += position % axes.length[axis] * axes.stride[axis];
    position /= axes.length[axis];
  }
  return offset + position * axes.stride[0];
}

// A batch of matrices with any strides and alignment. `data` is null where it is absent.
struct Operand {
  const char* data;
  Type type;
  Index step;  // bytes from one column to the next
  Axes batch, rows;
};

static inline Operand as_matrix(const char* data, Type type, Index rows, Index stride, Index step) {
  Operand matrix;
  matrix.data = data, matrix.type = type, matrix.step = step;
  matrix.batch.count = matrix.rows.count = 1;
  matrix.batch.length[0] = 1, matrix.batch.stride[0] = 0;
  matrix.rows.length[0] = rows, matrix.rows.stride[0] = stride;
  return matrix;
}

// A C-contiguous result. Sums are kept in double for f64, and in float otherwise.
struct Output {
  char* data;
  Type type;
};

struct IntegerTiles;
struct Quantization;

// (m, n) weights as runtime/bands.hpp lays them out, or else in a format of panels.
struct PackedMatrix {
  const char* data;
  const Quantization* quantization;
  FormatCode format;
  Index m, n;
  const float* balance = nullptr;  // as runtime/packing.hpp describes it
};

// What each row of x takes over from packed weights, before it meets them as they are stored.
struct Adaptation {
  Index inputs;  // of x
  const float* balance;
  bool is_rotated;
  bool met_special;  // set by any thread for a row that is then not finite
};

// y = activation(x wᵀ + b), with x (rows, n), w (m, n) and b (rows, m) in each batch.
struct Product {
  Index batches, rows, n, m;
  Operand x, w, b;
  Output y;
  ActivationCode activation;
  // If set, it takes the place of w: packed weights, as runtime/packing.hpp lays them out.
  const char* packed;
  FormatCode format;
  // Whether x and w are bfloat16 that the CPU may multiply unwidened, taking subnormals as zero.
  bool pairs;
  // If set, it takes the place of the format.
  const Quantization* quantization = nullptr;
  // If set, x may be rounded to 8 bits for these.
  const IntegerTiles* integer_tiles = nullptr;
  // Whether it is wᵀ that is packed, as for the gradient of a layer's input.
  bool is_transposed = false;
  const float* balance = nullptr;  // of the packed weights
  // The kernel sets these for the parts into which it turns a product.
  Index first_bias_row = 0;  // that of x's first row
  Adaptation* adaptation = nullptr;
};

static inline bool has_one_row_of_bias(const Product& p) {
  return !p.b.data || (p.b.rows.count == 1 && p.b.rows.stride[0] == 0);
}

// The product of the rows from `first` on that `x` holds.
static inline Product rows_of(const Product& whole, const Operand& x, Index first) {
  Product part = whole;
  part.x = x, part.rows = x.rows.length[0], part.first_bias_row = first;
  part.y.data += first * whole.m * size_of(whole.y.type);
  return part;
}

// Terms of rotated inputs may all cancel, so their chains of products are half as long.
static inline bool has_short_chains(const Product& p) {
  return p.adaptation && p.adaptation->is_rotated;
}

// Products of the first one's x, which is rounded once for them all. See `can_join`.
struct JoinedProducts {
  const Product* products;
  Index count;
  // If set, there are two of one shape, and the first one's y gets their results multiplied.
  bool is_gated;
};

static inline PackedMatrix packed_matrix(const Product& p) {
  return {
      p.packed, p.quantization, p.format, p.is_transposed ? p.n : p.m, p.is_transposed ? p.m : p.n,
      p.balance};
}

// y(i, :) = weights(indices[i], :)
struct Lookup {
  PackedMatrix weights;
  Index rows;
  const Index* indices;
  // The i in any order. By index, rows that share cache lines are read together.
  const Index* order;
  Output y;
};

// y = activation(z + other), or y = other · activation'(z) for a gradient.
struct Elementwise {
  Index rows, columns;
  Operand z, other;
  Output y;
  ActivationCode activation;
  bool gradient;
};

// y = softmax(cap(q kᵀ · scale) + bias) v. Query i sees key j where the mask is set and
// i + lowest <= j <= i + highest. Each batch's sink joins the softmax's sum, and has no value.
struct Attention {
  Index batches, queries, keys, depth, value_depth;
  Operand q, k, v, mask, bias, sinks;
  Output y;
  Operand y_strides;      // only the elements of each row of y need adjoin
  double scale, softcap;  // 0 for no cap
  Index lowest, highest;  // from -queries to keys, in this order
  // If set, what the backward pass needs, in the sums' type. A query's row holds its result, and
  // then the log-sum-exp in two parts: a key's share is exp(score - shift) · factor.
  char* saved;
  // If set, the forward pass may round its operands to 16 bits for these.
  const IntegerTiles* integer_tiles = nullptr;
};
constexpr Index kSavedBesideResult = 2;

// The gradients are optional, C-contiguous and of the sums' type, which `y.type` gives.
struct AttentionGradients : Attention {
  Operand dy;
  Operand dq, dk, dv, dbias;  // summed over the axes along which they broadcast
  char* dsinks;               // a term for each query
  // A batch is an owner's offset plus a member's. Only one owner's members share a gradient.
  Axes owners, members;
};

enum class Status { done, interrupted, out_of_memory, out_of_range };

// The caller's terms for one call.
struct Control {
  int threads;
  // If set, called on the calling thread about ten times a second; true stops the call.
  bool (*should_stop)(void*);
  void* context;
  bool uses_team = false;  // whether `threads` is the size of a borrowed OpenMP team
  // For benchmarks and tests: the path that a product takes if it can, and else `staged`.
  const char* forced_path = nullptr;
};

struct PathInfo {
  const char* name;
};
constexpr PathInfo kFloatPaths[] = {{"paired"},     {"levels"}, {"streamed"}, {"short"}, {"narrow"},
                                    {"by_columns"}, {"dot"},    {"in_place"}, {"staged"}};

struct Outcome {
  Status status;
  const char* path;  // the name of the loop nest that served the call
};

}  // namespace xplinear
