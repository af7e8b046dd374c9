// Row tiles on a W of shape (n, m), where it lies.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/row_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class InPlacePath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking, PathBase<T>::sums, PathBase<T>::distance;

 public:
  static constexpr const char* kName = "in_place";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product& p) {
    if (p.packed || !tiles_read<T>(p.w.type) || inputs_of_w_adjoin(p)) return false;
    return p.w.rows.stride[0] == size_of(p.w.type);
  }

  static bool is_best(const Product& p) { return p.rows <= most_rows_in_place(p.n, p.m); }

  // Long runs of each row of weights, unless fetching them would push the sums out of the cache.
  // They matter more than spare tasks do.
  static BlockLimits limits(const Product& p, Distance distance) {
    const bool far = distance == Distance::far;
    return {kStrip, kStrip, kPanel, p.rows > 2 && far ? 1024 : 8192, clamped(p.n, 1, kFold), 1};
  }

  InPlacePath(const PathBase<T>& base, ScratchLayout& scratch)
      : PathBase<T>(base),
        chain_(scratch.reserve<T>(smaller(kStrip, blocking.rows) * sums.stride)) {}

  void multiply(const Strip<T>& strip, Worker& worker) const {
    const Region y = strip.region();
    const Strided w = weights_at(p, y.batch, strip.slice.k, y.column);
    Tile<T> tile{};
    strip.describe(tile);
    sums.describe(tile, strip, worker);
    tile.w = w.data, tile.w_stride = w.row_stride, tile.w_type = w.type;
    tile.ahead.step = distance == Distance::far;
    sweep_rows(tile, y.rows, y.columns, chain_.in(worker));
    if (strip.slice.ends) sums.write_out(tile, y, 0, worker);
  }

 private:
  Buffer<T> chain_;
};

}  // namespace
}  // namespace xplinear
