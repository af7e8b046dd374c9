// For rows of W that are shorter than a vector or two. Pieces of 16 bytes are transposed where they
// lie in a register, which costs about a load and a shuffle for each output and four inputs.
#pragma once

#include "tiles/gather.hpp"
#include "tiles/tile.hpp"

namespace xplinear {
namespace {

// Writes the sums of R rows, for whole vectors of outputs. If a row of W is shorter than a piece,
// a piece is read all the same, and its surplus is ignored.
template <class T, int R>
void short_tiles(const Tile<T>& tile, Index vectors) {
  constexpr int piece = kPiece<T>;
  const Index n = tile.depth, stride = tile.w_stride, x_stride = tile.x_stride;
  const T* const x = tile.x;
  const char* w = tile.w;
  T* target = tile.sums;
  const Index target_stride = tile.sums_stride, whole = n - n % piece;
  // The last piece ends with the row, where the row is long enough.
  const Index last = larger(n - piece, 0), first_new = whole - last, end_of_new = n - last;
  for (; vectors > 0; --vectors, w += kLanes<T> * stride, target += kLanes<T>) {
    Vec<T> sums[R] = {}, columns[piece];
    const auto add = [&](Index k, int i) __attribute__((always_inline)) {
      XPLINEAR_UNROLL
      for (int r = 0; r < R; ++r)
        sums[r] = fma(splat(x[r * x_stride + k + i]), columns[i], sums[r]);
    };
    for (Index k = 0; k < whole; k += piece) {
      load_columns<T>(w + k * sizeof(T), stride, columns);
      XPLINEAR_UNROLL
      for (int i = 0; i < piece; ++i) add(k, i);
    }
    if (whole < n) {
      load_columns<T>(w + last * sizeof(T), stride, columns);
      XPLINEAR_UNROLL
      for (int i = 0; i < piece; ++i)
        if (first_new <= i && i < end_of_new) add(last, i);
    }
    XPLINEAR_UNROLL
    for (int r = 0; r < R; ++r) write(target + r * target_stride, sums[r]);
  }
}

constexpr int kShortRows = 4;

template <class T>
void sweep_short(const Tile<T>& tile, Index rows, Index vectors) {
  with_constant<1, 2, 3, kShortRows>(static_cast<int>(rows),
                                     [&](auto height) { short_tiles<T, height>(tile, vectors); });
}

}  // namespace
}  // namespace xplinear
