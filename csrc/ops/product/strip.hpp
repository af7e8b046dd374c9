// The unit of work that the loop nest hands to a path.
#pragma once

#include "ops/product/blocking.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

// Inputs k to k + depth. They may start the sums anew, and may be the last before the result.
struct Slice {
  Index k, depth;
  bool fresh, ends;
};

// At most kStrip rows of a block, over one slice.
template <class T>
struct Strip {
  const Region& block;
  const Slice& slice;
  Index row, rows;  // within the block
  const T* x;
  Index x_stride;
  bool x_is_staged;
  const T* starts = nullptr;  // if set, a number for each row that its sums start from

  Region region() const {
    return {block.batch, block.row + row, rows, block.column, block.columns};
  }

  void describe(Tile<T>& tile) const {
    tile.x = x, tile.x_stride = x_stride, tile.x_step = 1;
    tile.depth = slice.depth, tile.fresh = slice.fresh;
  }

  // With many rows it is X that comes from afar: fetch its next strip, if that is one run.
  Lookahead next_inputs(Index advances) const {
    if (x_is_staged || x_stride < slice.depth || x_stride > padded_stride<T>(slice.depth))
      return {};
    const Index bytes = rows * x_stride * sizeof(T);
    return spread(address_of(x) + bytes, bytes, advances);
  }

  // This strip's share of fetching `bytes` during all the rows of its block.
  Lookahead share(std::uintptr_t address, Index bytes, Index advances) const {
    if (rows == block.rows) return spread(address, bytes, advances);
    const Index each = bytes / block.rows;
    return spread(address + row * each, rows * each, advances);
  }
};

// The (inputs, outputs) weights from input k and output `column` on, if they are not packed.
inline Strided weights_at(const Product& p, Index batch, Index k, Index column) {
  return matrix_of(p.w, batch).transposed().from(k, column);
}

inline bool inputs_of_w_adjoin(const Product& p) { return p.w.step == size_of(p.w.type); }

inline bool rows_of_w_adjoin(const Product& p) {
  return inputs_of_w_adjoin(p) && p.w.rows.stride[0] == p.n * p.w.step;
}

}  // namespace
}  // namespace xplinear
