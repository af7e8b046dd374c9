// Dot tiles on a W of shape (m, n), where it lies.
#pragma once

#include "ops/product/loop_nest.hpp"
#include "tiles/dot_tiles.hpp"

namespace xplinear {
namespace {

template <class T>
class DotPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking, PathBase<T>::sums, PathBase<T>::distance;

 public:
  static constexpr const char* kName = "dot";
  static constexpr bool kSumsAcrossLanes = true;

  static bool serves(const Product& p) {
    return !p.packed && tiles_read<T>(p.w.type) && inputs_of_w_adjoin(p);
  }

  static bool is_best(const Product& p) {
    // In vector FMAs: a dot tile pays for each sum across lanes and for long rows of X that leave
    // the cache, a panel tile for packing.
    const double rows = p.rows, vectors = ceil_div(p.n, kLanes<T>);
    const double dot =
        rows * round_up(p.m, kDotColumns) * ((p.n > 2048 ? 1.3 : 1.12) * vectors + 3);
    const double panel = (rows + 10) * ceil_div(p.m, kLanes<T>) * p.n;
    return dot < panel;
  }

  static BlockLimits limits(const Product& p, Distance) {
    const Index deep = clamped(p.n, 1, kFold);
    // Weights that are read again, and the next that are being fetched, take half an L2 cache.
    const Index weights = dot_streams<T>(p.rows, deep) ? 1024 * kKiB<T> : within_l2<T>(256, 4);
    return {2 * kDotRows, (p.m <= 16 ? 8 : 2) * kStrip, 16, clamped(weights / deep, 16, 512), deep};
  }

  DotPath(const PathBase<T>& base, ScratchLayout&) : PathBase<T>(base) {
    // Decided by the whole product and not by a block, whose rows depend on the threads.
    pairs_ = kHasPairs<T> && p.pairs && p.n <= blocking.depth &&
             p.rows * p.n * Index{sizeof(T)} <= kMostStagedBytes;
  }

  // Dot tiles load X in vectors many times over, which repays aligning it.
  InputWishes wishes() const { return {p.m >= kPanel, pairs_}; }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    const Region y = strip.region();
    const Block w = weights_at(p, y.batch, strip.slice.k, y.column);
    Tile<T> tile{};
    strip.describe(tile);
    sums.describe(tile, strip, worker);
    tile.w = w.data, tile.w_stride = w.column_stride;
    tile.w_type = pairs_ ? Type::bf16_pairs : w.type;
    const Index advances = dot_advances<T>(y.rows, y.columns, tile.depth >> pairs_);
    const Index bytes = y.columns * w.column_stride;
    if (distance == Distance::far && rows_of_w_adjoin(p) && !sums.are_kept)
      tile.ahead = strip.share(address_of(w.data) + bytes, bytes, advances);
    else if (strip.block.rows > kStrip)
      tile.ahead = strip.next_inputs(advances);
    sweep_dot(tile, y.rows, y.columns);
    if (strip.slice.ends) sums.write_out(tile, y, 0, worker);
  }

 private:
  bool pairs_;
};

}  // namespace
}  // namespace xplinear
