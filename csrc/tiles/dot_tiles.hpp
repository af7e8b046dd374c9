// A dot tile multiplies vectors of inputs and sums across lanes at the end, so it reads a W of
// shape (m, n) where it lies.
#pragma once

#include "tiles/tile.hpp"

namespace xplinear {
namespace {

constexpr int kDotColumns = 4, kDotRows = 6;

// The outputs whose sums the registers hold beside the operands. A tile with too many rows for all
// of its outputs makes two passes, which still loads each weight only once.
constexpr int dot_columns_at_once(int rows) {
  return rows * kDotColumns + smaller(rows, kDotColumns) < kRegisters ? kDotColumns : 2;
}

// The most rows in a tile. With so few outputs that X is the traffic, memory would idle during a
// second pass.
constexpr int dot_height(Index columns) {
  const bool two_passes = dot_columns_at_once(kDotRows) < kDotColumns;
  return two_passes && columns <= kDotColumns ? kDotRows / 2 : kDotRows;
}

// Inputs summed in the lanes before the sums are set aside. A tile's rows of x then stay in the L1
// cache while the weights pass: 18 KiB with AVX-512.
template <class T>
constexpr Index kDotDepth = smaller(3072 / sizeof(T), kChain* kLanes<T>);

// The dot products of R rows of x with C rows of w, over inputs k to end. For
// bf16_pairs, x holds bfloat16 too, padded with zeros to whole vectors.
template <class T, Type Stored, int R, int C, class Fetch>
XPLINEAR_INLINE void dot_tile(const T* x, Index x_stride, const char* const* w, Index k, Index end,
                              bool fetches, Fetch fetch, T* totals) {
  constexpr bool paired = Stored == Type::bf16_pairs;
  constexpr Index lanes = kLanes<T>, size = size_of(Stored), width = paired ? 2 * lanes : lanes;
  Vec<T> sums[R * C];
  XPLINEAR_UNROLL
  for (int i = 0; i < R * C; ++i) sums[i] = Vec<T>{};
  const T* rows[R];
  XPLINEAR_UNROLL
  for (int r = 0; r < R; ++r) hold_back(rows[r] = x + r * x_stride);
  const auto step = [&](auto load_input, auto load_weights) __attribute__((always_inline)) {
    // The smaller operand is held in registers, and the other passes through one.
    Vec<T> inputs[R], weights[C];
    XPLINEAR_UNROLL
    for (int i = 0; i < R * C; ++i) {
      const int r = R < C ? i % R : i / C;
      const int c = R < C ? i / R : i % C;
      if (c == 0) inputs[r] = in_register(load_input(rows[r] + (k >> paired)));
      if (r == 0) weights[c] = in_register(load_weights(w[c] + k * size));
      Vec<T>& sum = sums[r * C + c];
      if constexpr (paired)
        sum = fma_pairs(inputs[r], weights[c], sum);
      else
        accumulate(sum, inputs[r], weights[c]);
    }
  };
  const auto whole_input = [](const T* p) { return load<T>(p); };
  const auto whole_steps = [&](auto each_time) __attribute__((always_inline)) {
    for (const Index last = end - width; k <= last; k += width) {
      hold_back(k);
      each_time(k * size);
      step(whole_input, [](const char* p) { return load<T, paired ? Type::f32 : Stored>(p); });
    }
  };
  // Clang would not take this test out of the loop.
  fetches ? whole_steps(fetch) : whole_steps([](Index) {});
  if (const Index left = end - k) {
    if constexpr (paired)
      step(whole_input, [=](const char* p) { return load_bytes(p, left * size); });
    else
      step([=](const T* p) { return load_first<T>(reinterpret_cast<const char*>(p), left); },
           [=](const char* p) { return load_first<T, Stored>(p, left); });
  }
  sum_across<T, R * C>(sums);
  XPLINEAR_UNROLL
  for (int i = 0; i < R * C; i += lanes) write(totals + i, sums[i / lanes]);
}

// Covers R rows x columns, at most kDotDepth deep, with tiles of neighbouring outputs.
template <class T, Type Stored, int R>
void dot_tiles(Tile<T>& tile, Index columns) {
  constexpr int C = dot_columns_at_once(R);
  Lookahead ahead = tile.ahead;
  for (Index column = 0; column < columns; column += C) {
    const char* w[C];
    XPLINEAR_UNROLL
    for (int c = 0; c < C; ++c)  // past the edge, the last row again
      w[c] = tile.w + smaller(column + c, columns - 1) * tile.w_stride;
    T totals[round_up(R * C, kLanes<T>)];
    dot_tile<T, Stored, R, C>(
        tile.x, tile.x_stride, w, 0, tile.depth, true, [&](Index) { ahead.advance(); }, totals);
    typedef T Totals __attribute__((vector_size(C * sizeof(T))));
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r) {
      T* target = tile.sums + r * tile.sums_stride + column;
      Totals total, earlier{};
      std::memcpy(&total, totals + r * C, sizeof total);
      if (!tile.fresh) std::memcpy(&earlier, target, sizeof earlier);
      total += earlier;
      std::memcpy(target, &total, sizeof total);
    }
  }
  tile.ahead.address = ahead.address;
}

// The same sums, for weights that are read only once. The columns are cut into as many spans as a
// tile has outputs, and it takes one from each, so that memory sees a few long streams instead of
// many short ones. Any lookahead asks for each stream to be fetched ahead.
template <class T, Type Stored, int R>
void streaming_dot_tiles(Tile<T>& tile, Index columns, Index sums_step) {
  constexpr int C = dot_columns_at_once(R);
  const Index span = ceil_div(columns, C);
  const bool far = tile.ahead.step > 0;
  for (Index column = 0; column < span; ++column) {
    const char* w[C];
    XPLINEAR_UNROLL
    for (int c = 0; c < C; ++c)
      w[c] = tile.w + smaller(column + c * span, columns - 1) * tile.w_stride;
    const auto fetch = [&](Index offset) __attribute__((always_inline)) {
      XPLINEAR_UNROLL
      for (int c = 0; c < C; ++c) prefetch(address_of(w[c]) + offset + kNear);
    };
    for (Index k = 0; k < tile.depth; k += kDotDepth<T>) {
      T totals[round_up(R * C, kLanes<T>)];
      const Index end = smaller(k + kDotDepth<T>, tile.depth);
      dot_tile<T, Stored, R, C>(tile.x, tile.x_stride, w, k, end, far, fetch, totals);
      const bool fresh = tile.fresh && k == 0;
      _Pragma("GCC unroll 1") for (int r = 0; r < R; ++r) {
        T* target = tile.sums + r * tile.sums_stride + column * sums_step;
        XPLINEAR_UNROLL
        for (int c = 0; c < C; ++c, target += span * sums_step)
          *target = totals[r * C + c] + (fresh ? 0 : *target);
      }
    }
  }
}

// Turns padded rows of floats that came from bfloat16 back into it, in place, for bf16_pairs.
template <class T>
void narrow_to_pairs(T* x, Index stride, Index rows, Index depth) {
  if constexpr (kHasPairs<T>) {
    for (; rows > 0; --rows, x += stride)
      for (Index k = 0; k < round_up(depth, 2 * kLanes<T>); k += kLanes<T>)
        store_u16(x + k / 2, k < depth ? (Vec<Bits<T>>)load<T>(x + k) >> 16 : Vec<Bits<T>>{});
  }
}

// Whether sweep_dot streams the weights: one tile of rows, and enough depth to hide the scattering.
template <class T>
constexpr bool dot_streams(Index rows, Index depth) {
  return rows <= kDotRows && depth >= 16 * kLanes<T>;
}

template <class T>
Index dot_advances(Index rows, Index columns, Index depth) {
  const int height = dot_height(columns), at_once = dot_columns_at_once(next_height(rows, height));
  return ceil_div(rows, height) * ceil_div(columns, at_once) * (depth / kLanes<T>);
}

template <class T, Type Stored, int... I>
auto dot_tiles_for(Index rows, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(Tile<T>&, Index) = {dot_tiles<T, Stored, I + 1>...};
  return table[rows - 1];
}

template <class T, Type Stored, int... I>
auto streaming_dot_tiles_for(Index rows, std::integer_sequence<int, I...>) {
  static constexpr void (*table[])(Tile<T>&, Index,
                                   Index) = {streaming_dot_tiles<T, Stored, I + 1>...};
  return table[rows - 1];
}

// Covers rows x columns where there are at most kDotRows columns, with weights of type T. The
// operands change roles, so that x is streamed. The sums must extend to a multiple of kDotColumns
// rows.
template <class T>
void sweep_narrow(const Tile<T>& block, Index rows, Index columns) {
  constexpr Index size = sizeof(T);
  Tile<T> tile = block;
  tile.x = reinterpret_cast<const T*>(block.w), tile.x_stride = block.w_stride / size;
  tile.w = reinterpret_cast<const char*>(block.x), tile.w_stride = block.x_stride * size;
  tile.sums_stride = 1;
  streaming_dot_tiles_for<T, kTypeOf<T>>(columns, std::make_integer_sequence<int, kDotRows>{})(
      tile, rows, block.sums_stride);
}

// Covers rows x columns. Rows of the sums must extend to a multiple of
// kDotColumns.
template <class T>
void sweep_dot(Tile<T>& block, Index rows, Index columns) {
  const auto sweep = [&](auto stored) {
    constexpr auto heights = std::make_integer_sequence<int, kDotRows>{};
    if (dot_streams<T>(rows, block.depth))
      return streaming_dot_tiles_for<T, stored>(rows, heights)(block, columns, 1);
    Tile<T> tile = block;
    Index k = 0;
    do {
      tile.depth = smaller(kDotDepth<T>, block.depth - k);
      tile.w = block.w + k * size_of(stored);
      tile.fresh = block.fresh && k == 0;
      for (Index row = 0, height; row < rows; row += height) {
        height = next_height(rows - row, dot_height(columns));
        tile.x = block.x + row * block.x_stride + (k >> (stored == Type::bf16_pairs));
        tile.sums = block.sums + row * block.sums_stride;
        dot_tiles_for<T, stored>(height, heights)(tile, columns);
      }
      k += kDotDepth<T>;
    } while (k < block.depth);
    block.ahead = tile.ahead;
  };
  if constexpr (kHasPairs<T>) {
    if (block.w_type == Type::bf16_pairs)
      return with_constant<Type::bf16_pairs>(block.w_type, sweep);
  }
  with_weight_type<T>(block.w_type, sweep);
}

}  // namespace
}  // namespace xplinear
