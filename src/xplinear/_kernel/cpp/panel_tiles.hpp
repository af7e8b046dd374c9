// A panel tile multiplies single elements of x by vectors of outputs, down a narrow panel of
// weights. It is the fastest tile, where packing the weights is free or worth its cost.
#pragma once

#include "tile.hpp"

namespace xplinear {
namespace {

// Inputs that a panel tile takes in one turn of its loop, and so between advances.
constexpr Index kTurn = 4;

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
    if (chain_end == tile.depth && tile.y) {
      // Stores that miss the cache would hold up the next tile's.
      std::uintptr_t row = address_of(tile.y);
      _Pragma("GCC unroll 1") for (int r = 0; r < R; ++r, row += tile.y_stride * sizeof(T)) {
        XPLINEAR_UNROLL
        for (int offset = 0; offset < V * kVectorBytes; offset += 64) prefetch(row + offset);
        prefetch(row + V * kVectorBytes - 1);
      }
    }
    Vec<T> sums[R][V];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = Vec<T>{};
    while (k < chain_end) {
      const Index end = scaled ? smaller(k + kGroup, chain_end) : chain_end;
      Vec<T> scales[V];
      if constexpr (scaled) {
        const float* group = tile.scales + k / kGroup * tile.scales_stride;
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v) {
          scales[v] = load<T>(group + v * lanes);
          prefetch(address_of(group + v * lanes) + kNear / 2);
        }
      }
      const auto step = [&]() __attribute__((always_inline)) {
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
          for (int v = 0; v < V; ++v) accumulate(sums[r][v], input, weights[v]);
        }
        x += x_step, w += w_stride;
        asm("" : "+r"(x), "+r"(w));
      };
      Index left = end - k;
      for (; left >= kTurn; left -= kTurn) {
        ahead.advance();
        XPLINEAR_UNROLL
        for (int i = 0; i < kTurn; ++i) step();
      }
      _Pragma("GCC unroll 1") for (; left > 0; --left) step();
      k = end;
    }
    T* totals = tile.sums;
    const Index stride = tile.sums_stride;
    if (k == tile.depth && tile.bias) {
      T* y = tile.y;
      const T* const bias = tile.bias;
      const Index y_stride = tile.y_stride;
      XPLINEAR_UNROLL
      for (int r = 0; r < R; ++r, totals += stride, y += y_stride) {
        asm("" : "+r"(totals), "+r"(y));
        XPLINEAR_UNROLL
        for (int v = 0; v < V; ++v) {
          const Vec<T> total = fresh ? sums[r][v] : load<T>(totals + v * lanes) + sums[r][v];
          write(y + v * lanes, total + load<T>(bias + v * lanes));
        }
      }
      break;
    }
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r, totals += stride) {
      asm("" : "+r"(totals));  // or GCC works out every address first, and spills them
      XPLINEAR_UNROLL
      for (int v = 0; v < V; ++v)
        write(totals + v * lanes, fresh ? sums[r][v] : load<T>(totals + v * lanes) + sums[r][v]);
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

// Six rows give the most sums for each load; a narrow panel needs more to hide the FMA's latency,
// and seven or eight rows in all are better not split, which would read the weights twice.
template <class T>
constexpr Index panel_tile_rows(Index rows, Index vectors) {
  const bool in_one_pass = kRegisters == 32 && rows <= kMostRows;
  return in_one_pass || vectors <= most_vectors<T>(kMostRows) ? kMostRows : 6;
}

template <class T, Type Stored, int... I>
auto panel_tile_for(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(Tile<T>&) = {
      panel_tile<T, Stored, I / kMostVectors + 1,
                 smaller(I % kMostVectors + 1, most_vectors<T>(I / kMostVectors + 1))>...};
  return table[(rows - 1) * kMostVectors + vectors - 1];
}

// How often sweep_panel advances its lookahead.
template <class T>
Index panel_advances(Index rows, Index columns, Index depth) {
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(rows, vectors);
  const int height = static_cast<int>(next_height(rows, most));
  return ceil_div(rows, most) * ceil_div(vectors, most_vectors<T>(height)) * (depth / kTurn);
}

// Covers rows x columns. Rows of w and of the sums must extend to whole vectors.
template <class T>
void sweep_panel(Tile<T>& block, Index rows, Index columns) {
  const Index vectors = ceil_div(columns, kLanes<T>), most = panel_tile_rows<T>(rows, vectors);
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
        if (block.y) tile.y = block.y + row * block.y_stride + column;
        if (block.bias) tile.bias = block.bias + column;
        if (block.scales) tile.scales = block.scales + column;
        panel_tile_for<T, stored>(
            height, width, std::make_integer_sequence<int, kMostRows * kMostVectors>{})(tile);
      }
    }
    block.ahead = tile.ahead;
  });
}

}  // namespace
}  // namespace xplinear
