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
    const bool splits_loads = kVectorBytes == kCacheLine && !aligns_inputs(p);
    const double each = kDotCost + (splits_loads ? kSplitLoadCost : 0);
    const double dot = each * ceil_div(p.n, kLanes<T>) + kSumAcrossCost;
    const double vectors = p.m <= kLanes<T> ? kLeastPanelCost : ceil_div(p.m, kLanes<T>);
    return dot * p.rows * round_up(p.m, kDotColumns) < (p.rows + kStagingRows) * vectors * p.n;
  }

  static BlockLimits limits(const Product& p, Distance) {
    const Index deep = clamped(p.n, 1, kFold);
    const Index weights =
        elements_in<T>(dot_streams<T>(p.rows, deep) ? kStreamBytes / 4 : dot_block_bytes());
    return {2 * kDotRows, (p.m <= 16 ? 8 : 2) * kStrip, 16, clamped(weights / deep, 16, 512), deep};
  }

  DotPath(const PathBase<T>& base, ScratchLayout&) : PathBase<T>(base) {
    // Decided by the whole product and not by a block, whose rows depend on the threads.
    pairs_ = kHasPairs<T> && p.pairs && p.n <= blocking.depth &&
             p.rows * p.n * Index{sizeof(T)} <= kLeastStagedBytes;
  }

  InputWishes wishes() const { return {aligns_inputs(p), pairs_}; }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    const Region y = strip.region();
    const Strided w = weights_at(p, y.batch, strip.slice.k, y.column);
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
  // Dot tiles load X in vectors many times over, which repays aligning it.
  static bool aligns_inputs(const Product& p) { return p.m >= kPanel; }

  bool pairs_;
};

}  // namespace
}  // namespace xplinear
