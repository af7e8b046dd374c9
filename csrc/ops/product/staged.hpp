// Panel tiles on a block of weights that is first decoded or packed into scratch.
#pragma once

#include "ops/product/panels.hpp"
#include "tiles/decode.hpp"

namespace xplinear {
namespace {

template <class T>
class StagedPath : public PathBase<T> {
  using PathBase<T>::p, PathBase<T>::blocking, PathBase<T>::sums;

 public:
  static constexpr const char* kName = "staged";
  static constexpr bool kSumsAcrossLanes = false;

  static bool serves(const Product&) { return true; }

  // Staging is repeated for each block of rows, so it wants tall ones.
  static BlockLimits limits(const Product& p, Distance) {
    return panel_limits<T>(p, 2 * kStrip, false);
  }

  StagedPath(const PathBase<T>& base, ScratchLayout& scratch)
      : PathBase<T>(base),
        weights_(scratch.reserve<T>(round_up(blocking.columns, kPanel) * blocking.depth +
                                    kDecodingSlack * kPanel)) {}

  void begin_slice(const Region& y, const Slice& slice, Worker& worker) const {
    for (Index left = 0; left < y.columns; left += kPanel) {
      const Index column = y.column + left, width = smaller(kPanel, y.columns - left);
      T* panel = panel_at(left, worker);
      if (p.is_transposed)
        decode_rows(packed_matrix(p), slice.k, slice.depth, column, width, panel,
                    round_up(width, kLanes<T>));
      else if (p.packed)
        decode_block(packed_matrix(p), column, width, slice.k, slice.depth, panel);
      else
        gather(weights_at(p, y.batch, slice.k, column), slice.depth, width, panel,
               round_up(width, kLanes<T>));
    }
  }

  void multiply(const Strip<T>& strip, Worker& worker) const {
    multiply_by_panels(
        *this, strip, worker, [&](PanelTile<T>& tile, const Region& part, Index left) {
          tile.read_staged(panel_at(left, worker), round_up(part.columns, kLanes<T>));
          return upcoming_staged(p, strip.block, strip.slice, part.column);
        });
  }

 private:
  T* panel_at(Index left, const Worker& worker) const {
    return weights_.in(worker) + left * blocking.depth;
  }

  Buffer<T> weights_;
};

}  // namespace
}  // namespace xplinear
