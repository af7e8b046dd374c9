// A row tile does a panel tile's arithmetic, but along a few whole rows of weights at a time, so it
// reads a W of shape (n, m) where it lies, in the order that memory serves best.
#pragma once

#include "tiles/panel_tiles.hpp"

namespace xplinear {
namespace {

constexpr int kRowTileRows = 6;

// A few inputs' part of a chain, whose sums wait in `chain` between the parts.
template <class T>
struct Pass {
  T* chain;  // laid out as the sums are
  bool starts, ends;
};

template <class T, int R, int V, class Load>
XPLINEAR_INLINE void row_tile(const Tile<T>& tile, const Pass<T>& pass, Index column, const char* w,
                              Load load_weights) {
  Vec<T> sums[R * V];
  const auto at = [&](int i) { return i / V * tile.sums_stride + column + i % V * kLanes<T>; };
  XPLINEAR_UNROLL
  for (int i = 0; i < R * V; ++i) sums[i] = Vec<T>{};
  for (Index k = 0; k < tile.depth; ++k, w += tile.w_stride) {
    hold_back(w);
    Vec<T> weights[V];
    XPLINEAR_UNROLL
    for (int v = 0; v < V; ++v) weights[v] = load_weights(w, v);
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) {
      sums[i] = fma(splat(tile.x[i / V * tile.x_stride + k]), weights[i % V], sums[i]);
      if (fills_registers(R, V) && i % V == V - 1)
        for (int v = 0; v < V; ++v) hold_back(k, sums[i - v]);
    }
  }
  if (!pass.starts) {
    XPLINEAR_UNROLL
    for (int i = 0; i < R * V; ++i) sums[i] += load<T>(pass.chain + at(i));
  }
  T* const target = pass.ends ? tile.sums : pass.chain;
  const bool adds = pass.ends && !tile.fresh;
  XPLINEAR_UNROLL
  for (int i = 0; i < R * V; ++i)
    write(target + at(i), adds ? load<T>(target + at(i)) + sums[i] : sums[i]);
}

template <class T, Type Stored, int R>
void row_tiles(const Tile<T> tile, const Pass<T> pass, Index columns) {
  constexpr Index lanes = kLanes<T>, size = size_of(Stored);
  constexpr int V = smaller(most_vectors<T>(R), 4);
  const Index ahead = tile.ahead.step;
  const auto whole = [=](const char* w, int v) __attribute__((always_inline)) {
    if (ahead && v * lanes * size % 64 == 0) prefetch(address_of(w) + v * lanes * size + ahead);
    return load<T, Stored>(w + v * lanes * size);
  };
  Index column = 0;
  for (; column + V * lanes <= columns; column += V * lanes)
    row_tile<T, R, V>(tile, pass, column, tile.w + column * size, whole);
  for (; column + lanes <= columns; column += lanes)
    row_tile<T, R, 1>(tile, pass, column, tile.w + column * size, whole);
  if (const Index left = columns - column)
    row_tile<T, R, 1>(tile, pass, column, tile.w + column * size,
                      [=](const char* w, int) { return load_first<T, Stored>(w, left); });
}

template <class T, Type Stored, int... I>
auto row_tiles_for(Index rows, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(Tile<T>, Pass<T>, Index) = {row_tiles<T, Stored, I + 1>...};
  return table[rows - 1];
}

// Covers rows x columns. Rows of the sums must extend to whole vectors, and
// `chain` is as large as they are. Any lookahead asks for the next pass's weights to be fetched.
template <class T>
void sweep_rows(const Tile<T>& block, Index rows, Index columns, T* chain) {
  with_weight_type<T>(block.w_type, [&](auto stored) {
    // The CPU's prefetcher follows about eight rows, and short ones are a single stream anyway.
    // Many rows of x need longer passes, or moving their sums would take the time.
    const Index most = block.w_stride <= 512 ? 32 : rows <= 4 && block.depth > 16 ? 8 : 16;
    Tile<T> tile = block;
    Index k = 0;
    do {
      tile.depth = smaller(most, block.depth - k);
      tile.w = block.w + k * block.w_stride;
      tile.fresh = block.fresh && k < kChain;
      tile.ahead.step = block.ahead.step ? smaller(most, 16) * block.w_stride : 0;
      const Index end = k + tile.depth;
      for (Index row = 0, height; row < rows; row += height, tile.ahead.step = 0) {
        height = next_height(rows - row, kRowTileRows);
        tile.x = block.x + row * block.x_stride + k;
        tile.sums = block.sums + row * block.sums_stride;
        const Pass<T> pass{chain + row * block.sums_stride, k % kChain == 0,
                           end % kChain == 0 || end == block.depth};
        row_tiles_for<T, stored>(height, std::make_integer_sequence<int, kRowTileRows>{})(
            tile, pass, columns);
      }
      k = end;
    } while (k < block.depth);
  });
}

}  // namespace
}  // namespace xplinear
