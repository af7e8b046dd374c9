// For very few outputs: dot tiles stream X past a small copy of the weights.
#pragma once

#include "ops/product/loop_nest.hpp"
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
    return !p.packed && p.m <= 4 && dot_columns_at_once(p.m) == kDotColumns;
  }

  // A panel tile would leave most lanes empty, which matters once n repays the sums across lanes.
  static bool is_best(const Product& p) {
    if (p.n < 16 * p.m * p.m) return false;
    return p.rows > kDotRows || !inputs_of_w_adjoin(p);  // dot tiles could not read such weights
  }

  static BlockLimits limits(const Product& p, Distance) {
    // Each task stages the weights anew, which is slow if that transposes them.
    const Index least_rows = inputs_of_w_adjoin(p) ? 2 * kDotRows : kStrip;
    return {least_rows, 16 * kStrip, kDotRows, kDotRows, clamped(p.n, 1, kFold)};
  }

  static Index sum_columns(const Product& p, const Blocking&) { return p.m; }

  NarrowPath(const PathBase<T>& base, ScratchLayout& scratch)
      : PathBase<T>(base), weights_(scratch.reserve<T>(p.m * padded_stride<T>(blocking.depth))) {}

  void begin_slice(const Region& y, const Slice& slice, Worker& worker) const {
    gather(weights_at(p, y.batch, slice.k, 0).transposed(), p.m, slice.depth, weights_.in(worker),
           padded_stride<T>(slice.depth));
  }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    Tile<T> tile{};
    strip.describe(tile);
    sums.describe(tile, strip, worker);
    tile.w = reinterpret_cast<char*>(weights_.in(worker));
    tile.w_stride = padded_stride<T>(tile.depth) * sizeof(T);
    tile.ahead.step = p.rows * p.n * Index{sizeof(T)} > perhaps_cached_bytes();
    sweep_narrow(tile, strip.rows, strip.block.columns);
    if (strip.slice.ends) sums.write_out(tile, strip.region(), 0, worker);
  }

 private:
  Buffer<T> weights_;
};

}  // namespace
}  // namespace xplinear
