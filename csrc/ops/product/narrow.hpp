// For very few outputs: dot tiles stream X past a small copy of the weights.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/decode.hpp"
#include "tiles/dot_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class NarrowPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking, PathBase<T>::sums;

 public:
  static constexpr const char* kName = "narrow";
  static constexpr bool kSumsAcrossLanes = true;

  static bool serves(const Product& p) {
    return !p.is_transposed && (p.m <= kTogether || (p.quantization && lies_in_rows(p.m)));
  }

  // A panel tile would leave most lanes empty.
  static bool is_best(const Product& p) {
    if (p.n < (p.m <= 4 ? kLeastNarrowInputs[p.m] : kLeastInputsOfRows)) return false;
    if (p.packed) return true;  // whatever the rows, which must not change a frozen layer's bits
    // Few rows do not repay the copy, if dot tiles can read the weights.
    return p.rows > most_rows_without_copy(p.m) || !inputs_of_w_adjoin(p);
  }

  static BlockLimits limits(const Product& p, Distance) {
    // Each task stages the weights anew, which is slow if that transposes or decodes them.
    const Index least_rows = !p.packed && inputs_of_w_adjoin(p) ? 2 * kDotRows : kStrip;
    return {least_rows, 16 * kStrip, kBand, kBand, clamped(p.n, 1, kFold)};
  }

  static Index sums_stride(const Product& p, const Blocking&) { return p.m; }

  NarrowPath(const PathBase<T>& base, ScratchLayout& scratch)
      : PathBase<T>(base), weights_(scratch.reserve<T>(p.m * padded_stride<T>(blocking.depth))) {}

  void begin_slice(const Region& y, const Slice& slice, Worker& worker) const {
    T* to = weights_.in(worker);
    const Index stride = padded_stride<T>(slice.depth);
    if (p.packed)
      decode_rows(packed_matrix(p), 0, p.m, slice.k, slice.depth, to, stride);
    else
      gather(weights_at(p, y.batch, slice.k, 0).transposed(), p.m, slice.depth, to, stride);
  }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    Tile<T> tile{};
    strip.describe(tile);
    sums.describe(tile, strip, worker);
    tile.w = reinterpret_cast<char*>(weights_.in(worker));
    tile.w_stride = padded_stride<T>(tile.depth) * sizeof(T);
    tile.ahead.step = p.rows * p.n * Index{sizeof(T)} > perhaps_cached_bytes();
    Tile<T> some = tile;
    for (Index left = p.m, outputs; left > 0; left -= outputs, some.ahead.step = 0) {
      sweep_narrow(some, strip.rows, outputs = next_height(left, kTogether));
      some.w += outputs * some.w_stride, some.sums += outputs;
    }
    if (strip.slice.ends) sums.write_out(tile, strip.region(), 0, worker);
  }

 private:
  // The outputs that a tile takes in one pass over X.
  static constexpr Index kTogether = dot_columns_at_once(4) == kDotColumns ? 4 : 3;

  Buffer<T> weights_;
};

}  // namespace
}  // namespace xplinear
