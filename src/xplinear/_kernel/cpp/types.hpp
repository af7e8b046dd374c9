// What the bindings and the per-instruction-set code share. Functions here are static, so that
// the linker can never hand a copy compiled for one instruction set to another.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xplinear {

using Index = std::int64_t;

// The order of both enumerations is mirrored in ../__init__.py.
// No operand has bf16_pairs: it marks bfloat16 weights that a dot tile multiplies unwidened.
enum class Type : std::uint8_t { f32, f64, f16, bf16, i8, boolean, bf16_pairs };
enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu, sigmoid, tanh };

// Outputs in a panel of packed weights: four AVX-512 vectors, and whole cache lines in every type.
constexpr Index kPanel = 64;
// Inputs that share one int8 scale.
constexpr Index kGroup = 32;
// Axes longer than 1; more would not fit in memory.
constexpr int kMostAxes = 64;

static constexpr Index size_of(Type type) {
  constexpr Index sizes[] = {4, 8, 2, 2, 1, 1, 2};
  return sizes[static_cast<int>(type)];
}
static constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
static constexpr Index larger(Index a, Index b) { return a < b ? b : a; }
static constexpr Index clamped(Index a, Index low, Index high) {
  return larger(low, smaller(a, high));
}
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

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

// A C-contiguous result. Sums are kept in double for f64, and in float otherwise.
struct Output {
  char* data;
  Type type;
};

// y = activation(x wᵀ + b), with x (rows, n), w (m, n) and b (rows, m) in each batch.
struct Product {
  Index batches, rows, n, m;
  Operand x, w, b;
  Output y;
  Activation activation;
  // If set, only w's data and type count: it holds panels (n, kPanel), the last one as narrow as
  // its outputs, and then a cache line of padding.
  bool packed;
  // Whether x and w are bfloat16 that AVX512-BF16 may multiply, taking subnormals as zero.
  bool pairs;
  const float* scales;  // of packed int8 weights, in panels (ceil(n / kGroup), kPanel)
};

// y = activation(z + other), or y = other · activation'(z) for a gradient.
struct Elementwise {
  Index rows, columns;
  Operand z, other;
  Output y;
  Activation activation;
  bool gradient;
};

// y = softmax(q kᵀ · scale + bias) v. Query i sees key j where j <= i + diagonal and mask is set.
struct Attention {
  Index batches, queries, keys, depth, value_depth;
  Operand q, k, v, mask, bias;
  Output y;
  double scale;
  Index diagonal;
};

enum class Status { done, interrupted, out_of_memory };

// The caller's terms for one call.
struct Control {
  int threads;
  // If set, called on the calling thread about ten times a second; true stops the call.
  bool (*should_stop)(void*);
  void* context;
};

struct Kernels {
  Status (*multiply)(const Product&, const Control&);
  Status (*map)(const Elementwise&, const Control&);
  Status (*attend)(const Attention&, const Control&);
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels;

}  // namespace xplinear
