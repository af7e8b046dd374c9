// Short tiles on a W of shape (m, n) with very few inputs, where it lies.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/decode.hpp"
#include "tiles/short_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class ShortPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::sums;

 public:
  static constexpr const char* kName = "short";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product& p) {
    if (p.packed || p.rows > kShortRows || p.n < 1 || p.n > kMostShortInputs || p.m < kPanel)
      return false;
    // What lies beyond a row that is shorter than a piece must be the next row.
    return p.w.type == kTypeOf<T> && inputs_of_w_adjoin(p) &&
           (p.n >= kPiece<T> || rows_of_w_adjoin(p));
  }

  static BlockLimits limits(const Product& p, Distance) {
    constexpr Index kSumsBytes = 8 << 10;  // a small part of the L1 cache
    return {kShortRows, kShortRows, kPanel, elements_in<T>(kSumsBytes) / p.rows, p.n};
  }

  ShortPath(const PathBase<T>& base, ScratchLayout&) : PathBase<T>(base) {}

  void multiply(const Strip<T>& strip, Worker& worker) const {
    const Region y = strip.region();
    const Strided w = weights_at(p, y.batch, 0, y.column);
    Tile<T> tile{};
    strip.describe(tile);
    sums.describe(tile, strip, worker);
    tile.w = w.data, tile.w_stride = w.column_stride;
    const Index readable = p.m - y.column - (p.n < kPiece<T> ? kPiece<T> : 0);
    const Index in_place = clamped(readable, 0, y.columns) / kLanes<T>;
    sweep_short(tile, y.rows, in_place);
    // W's last rows go through a padded copy.
    for (Index column = in_place * kLanes<T>; column < y.columns; column += kLanes<T>) {
      T padded[kLanes<T>][kMostShortInputs] = {};
      for (Index i = 0; i < smaller(kLanes<T>, y.columns - column); ++i)
        std::memcpy(padded[i], w.from(0, column + i).data, p.n * sizeof(T));
      Tile<T> edge = tile;
      edge.w = reinterpret_cast<const char*>(padded), edge.w_stride = sizeof padded[0];
      edge.sums += column;
      sweep_short(edge, y.rows, 1);
    }
    sums.write_out(tile, y, 0, worker);
  }
};

// With one output, short rows of X are served as those of W are, and so fill the lanes: (rows, 1)
// is (1, rows) in memory. Short, row and panel tiles give the same bits either way round.
inline bool has_one_short_output(const Product& p) {
  return p.m == 1 && p.n <= kMostShortInputs && p.rows >= kPanel && !p.is_transposed;
}

inline bool can_be_swapped(const Product& p) { return p.x.rows.count == 1 && p.b.rows.count == 1; }

// Packed weights are decoded into `row`.
template <class T>
Product swapped(const Product& p, T* row) {
  Product other = p;
  other.x = p.w, other.w = p.x;
  if (p.packed) {
    decode_rows(packed_matrix(p), 0, 1, 0, p.n, row, 0);
    other.x = as_matrix(reinterpret_cast<const char*>(row), kTypeOf<T>, 1, 0, sizeof(T));
    other.packed = nullptr, other.quantization = nullptr, other.balance = nullptr;
  }
  other.rows = 1, other.m = p.rows;
  other.b.step = p.b.rows.stride[0];
  other.b.rows.length[0] = 1, other.b.rows.stride[0] = 0;
  return other;
}

}  // namespace
}  // namespace xplinear
