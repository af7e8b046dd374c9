// The two micro-kernels, and the sweeps that cover a block with them.
//
// A panel tile multiplies single elements of x by vectors of outputs. A dot tile multiplies vectors
// of inputs and sums across lanes at the end, so it reads a W of shape (m, n) where it lies.
#pragma once

#include "simd.hpp"

namespace xplinear {
namespace {

// Products added one after another before the sum is set aside. A longer chain would be less
// accurate than a BLAS matrix-vector product by more than the promised factor.
constexpr Index kChain = 128;

// Memory to fetch into the L2 cache while a tile runs: `lines` cache lines in each step.
struct Lookahead {
  std::uintptr_t address;  // not a pointer, since it may pass the operand's end
  Index step;
  Index lines;

  XPLINEAR_INLINE void advance() {
    const auto fetch = [this](int line) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * line), 0, 2);
    };
    fetch(0);
    if (lines > 1) fetch(1);
    if (lines > 2) fetch(2), fetch(3);
    address += step;
  }
};

// Fetches `bytes` from `address` on, evenly over `steps` steps.
inline Lookahead spread(std::uintptr_t address, Index bytes, Index steps) {
  const Index step = ceil_div(bytes, larger(steps, 1));
  return {address, step, ceil_div(step, 64)};
}

// sums(r, c) += Σₖ x(r, k) · w(k, c) for a panel tile, or x(r, k) · w(c, k) for a dot tile.
template <class T>
struct Tile {
  const T* x;
  Index x_stride, x_step;  // from row to row, and from k to k; a dot tile's step is 1
  const char* w;
  Index w_stride;  // bytes from row to row
  Type w_type;
  Index depth;
  T* sums;
  Index sums_stride;
  bool fresh;  // whether to overwrite the sums instead
  Lookahead ahead;
  const float* scales;  // of int8 weights: rows of them, one for each kGroup rows of w
  Index scales_stride;
};

// An output's bits depend on neither R nor V, which makes frozen layers batch-invariant.
template <class T, Type Stored, int R, int V>
void panel_tile(Tile<T>& tile) {
  constexpr Index lanes = kLanes<T>, vector_bytes = lanes * size_of(Stored);
  constexpr bool scaled = Stored == Type::i8;
  const Index x_stride = tile.x_stride, x_step = tile.x_step, w_stride = tile.w_stride;
  const T* x = tile.x;
  const char* w = tile.w;
  Lookahead ahead = tile.ahead;
  Index k = 0;
  do {
    const bool fresh = tile.fresh && k == 0;
    const Index chain_end = smaller(k + kChain, tile.depth);
    Vec<T> sums[R][V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vec<T>{};
    while (k < chain_end) {
      const Index end = scaled ? smaller(k + kGroup, chain_end) : chain_end;
      Vec<T> scales[V];
      if constexpr (scaled) {
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v)
          scales[v] = load<T>(tile.scales + k / kGroup * tile.scales_stride + v * lanes);
      }
      for (Index left = end - k; left > 0; --left, x += x_step, w += w_stride) {
        ahead.advance();
        Vec<T> weights[V];
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v) {
          weights[v] = load<T, Stored>(w + v * vector_bytes);
          if constexpr (scaled) weights[v] *= scales[v];
        }
        XPLINEAR_UNROLL
        for (int r = 0; r < R; ++r) {
          const Vec<T> input = splat(x[r * x_stride]);
          XPLINEAR_UNROLL
          for (int v = 0; v < V; ++v) sums[r][v] = fma(input, weights[v], sums[r][v]);
        }
      }
      k = end;
    }
    T* const totals = tile.sums;
    const Index stride = tile.sums_stride;
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) {
      T* total = totals + i / V * stride + i % V * lanes;
      write(total, fresh ? sums[i / V][i % V] : load<T>(total) + sums[i / V][i % V]);
    }
  } while (k < tile.depth);
  tile.ahead.address = ahead.address;
}

// Registers hold R · V sums, V vectors of weights and one input. One row needs none for weights.
constexpr int kMostRows = 8, kMostVectors = 8;
template <class T>
constexpr int most_vectors(int rows) {
  const int fitting = rows == 1 ? kMostVectors : (kRegisters - 1) / (rows + 1);
  return static_cast<int>(smaller(smaller(fitting, kMostVectors), kPanel / kLanes<T>));
}

// Six rows give the most sums for each load; a narrow panel needs more to hide the FMA's latency.
template <class T>
constexpr Index panel_tile_rows(Index vectors) {
  return vectors <= most_vectors<T>(kMostRows) ? kMostRows : 6;
}

template <class T>
using TileFunction = void (*)(Tile<T>&);

template <class T, Type Stored, int... I>
TileFunction<T> panel_tile_for(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr TileFunction<T> table[] = {
      panel_tile<T, Stored, I / kMostVectors + 1,
                 smaller(I % kMostVectors + 1, most_vectors<T>(I / kMostVectors + 1))>...};
  return table[(rows - 1) * kMostVectors + vectors - 1];
}

// Whether tiles of T widen such weights in registers. Others must be gathered first.
template <class T>
constexpr bool tiles_read(Type type) {
  return sizeof(T) == 4 ? type != Type::f64 : type == Type::f64;
}

template <class T, class Use>
XPLINEAR_INLINE void with_weight_type(Type type, Use use) {
  if constexpr (sizeof(T) == 8)
    with_constant<Type::f64>(type, use);
  else
    with_constant<Type::f32, Type::f16, Type::bf16, Type::i8>(type, use);
}

// The next tile's rows: the last two tiles share theirs evenly, as a very short one is slow.
constexpr Index next_height(Index left, Index most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// The steps that sweep_panel takes, to spread a lookahead over.
template <class T>
Index panel_steps(Index rows, Index columns, Index depth) {
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(vectors);
  const int height = static_cast<int>(next_height(rows, most));
  return ceil_div(rows, most) * ceil_div(vectors, most_vectors<T>(height)) * depth;
}

// Covers rows x columns. Rows of w and of the sums must extend to whole vectors.
template <class T>
void sweep_panel(Tile<T>& block, Index rows, Index columns) {
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(vectors);
  with_weight_type<T>(block.w_type, [&](auto stored) {
    Tile<T> tile = block;
    for (Index row = 0, height; row < rows; row += height) {
      height = next_height(rows - row, most);
      tile.x = block.x + row * block.x_stride;
      const Index widest = most_vectors<T>(static_cast<int>(height));
      for (Index vector = 0, width; vector < vectors; vector += width) {
        width = next_height(vectors - vector, widest);
        const Index column = vector * kLanes<T>;
        tile.w = block.w + column * size_of(stored);
        tile.sums = block.sums + row * block.sums_stride + column;
        if (block.scales) tile.scales = block.scales + column;
        panel_tile_for<T, stored>(
            height, width, std::make_integer_sequence<int, kMostRows * kMostVectors>{})(tile);
      }
    }
    block.ahead = tile.ahead;
  });
}

// Four outputs by as many rows as the registers hold beside the operands.
constexpr int kDotColumns = 4, kDotRows = kRegisters == 32 ? 6 : 3;

// Covers R rows x columns, with a depth of at most kChain vectors. Rows of the sums must extend
// to a multiple of kDotColumns.
template <class T, Type Stored, int R>
void dot_tiles(Tile<T>& tile, Index columns) {
  constexpr Index lanes = kLanes<T>, size = size_of(Stored);
  const Index x_stride = tile.x_stride, depth = tile.depth;
  const T* const x = tile.x;
  Lookahead ahead = tile.ahead;
  for (Index column = 0; column < columns; column += kDotColumns) {
    const char* w[kDotColumns];
    XPLINEAR_UNROLL
    for (int c = 0; c < kDotColumns; ++c)  // past the edge, the last row again
      w[c] = tile.w + smaller(column + c, columns - 1) * tile.w_stride;
    Vec<T> sums[R * kDotColumns];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * kDotColumns; ++i) sums[i] = Vec<T>{};
    const auto step = [&](auto load_input, auto load_weights) __attribute__((always_inline)) {
      ahead.advance();
      Vec<T> inputs[R];
      XPLINEAR_UNROLL
      for (int r = 0; r < R; ++r) inputs[r] = load_input(x + r * x_stride);
      XPLINEAR_UNROLL
      for (int c = 0; c < kDotColumns; ++c) {
        const Vec<T> weights = load_weights(w[c]);
        XPLINEAR_UNROLL
        for (int r = 0; r < R; ++r)
          sums[r * kDotColumns + c] = fma(inputs[r], weights, sums[r * kDotColumns + c]);
      }
    };
    Index k = 0;
    for (; k + lanes <= depth; k += lanes)
      step([k](const T* row) { return load<T>(row + k); },
           [k](const char* row) { return load<T, Stored>(row + k * size); });
    if (const Index left = depth - k)
      step([=](const T* row) { return load_first<T>(reinterpret_cast<const char*>(row + k), left); },
           [=](const char* row) { return load_first<T, Stored>(row + k * size, left); });

    sum_across<T, R * kDotColumns>(sums);
    T totals[round_up(R * kDotColumns, lanes)];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * kDotColumns; i += lanes) write(totals + i, sums[i / lanes]);
    typedef T Four __attribute__((vector_size(kDotColumns * sizeof(T))));
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r) {
      T* target = tile.sums + r * tile.sums_stride + column;
      Four total, earlier{};
      std::memcpy(&total, totals + r * kDotColumns, sizeof total);
      if (!tile.fresh) std::memcpy(&earlier, target, sizeof earlier);
      total += earlier;
      std::memcpy(target, &total, sizeof total);
    }
  }
  tile.ahead.address = ahead.address;
}

// A tile's rows of x stay in the L1 cache while the weights pass: 24 KiB with AVX-512.
template <class T>
constexpr Index kDotDepth = smaller(4096 / sizeof(T), kChain* kLanes<T>);

template <class T>
Index dot_steps(Index rows, Index columns, Index depth) {
  return ceil_div(rows, kDotRows) * ceil_div(columns, kDotColumns) * ceil_div(depth, kLanes<T>);
}

template <class T, Type Stored, int... I>
auto dot_tiles_for(Index rows, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(Tile<T>&, Index) = {dot_tiles<T, Stored, I + 1>...};
  return table[rows - 1];
}

// Covers rows x columns, for floating weights of any depth.
template <class T>
void sweep_dot(Tile<T>& block, Index rows, Index columns) {
  with_weight_type<T>(block.w_type, [&](auto stored) {
    if constexpr (stored != Type::i8) {
      Tile<T> tile = block;
      Index k = 0;
      do {
        tile.depth = smaller(kDotDepth<T>, block.depth - k);
        tile.w = block.w + k * size_of(stored);
        tile.fresh = block.fresh && k == 0;
        for (Index row = 0, height; row < rows; row += height) {
          height = next_height(rows - row, kDotRows);
          tile.x = block.x + row * block.x_stride + k;
          tile.sums = block.sums + row * block.sums_stride;
          dot_tiles_for<T, stored>(height, std::make_integer_sequence<int, kDotRows>{})(tile,
                                                                                        columns);
        }
        k += kDotDepth<T>;
      } while (k < block.depth);
      block.ahead = tile.ahead;
    }
  });
}

}  // namespace
}  // namespace xplinear
