// A block's sums, from the first product to the result.
#pragma once

#include "ops/product/strip.hpp"
#include "tiles/dot_tiles.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
class Sums {
 public:
  XPLINEAR_ONE_COPY Sums(const Product& p, const Blocking& block, Index stride,
                         ScratchLayout& scratch)
      : stride(stride), p_(p) {
    const Index strip = smaller(kStrip, block.rows);
    are_kept = p.n > block.depth;
    size_ = round_up(are_kept ? block.rows : strip, kDotColumns) * stride;
    sums_ = scratch.reserve<T>(size_);
    totals_ = scratch.reserve<T>(p.n > kFold ? size_ : 0);
    bias_is_one_row = has_one_row_of_bias(p);
    const Index bias_rows = bias_is_one_row && stride >= kPanel ? 1 : strip;
    bias_ = scratch.reserve<T>(bias_rows * round_up(block.columns, kPanel));
  }

  bool are_kept;  // from one slice to the next, for all rows of a block
  bool bias_is_one_row;
  Index stride;

  T* start(const Worker& worker) const { return sums_.in(worker); }
  const T* bias_row(const Worker& worker) const { return bias_.in(worker); }

  // Points a tile at a strip's sums, laid out as whole rows of the block.
  void describe(Tile<T>& tile, const Strip<T>& strip, const Worker& worker) const {
    tile.sums = start(worker) + (are_kept ? strip.row * stride : 0);
    tile.sums_stride = stride;
  }

  // Fills a tile's sums with its rows' terms, if there are any and the strip starts its rows.
  bool start_from_terms(const Tile<T>& tile, const Strip<T>& strip, Index columns) const {
    if (!strip.starts || strip.slice.k > 0 || !strip.slice.fresh) return false;
    for (Index row = 0; row < strip.rows; ++row) {
      const Vec<T> term = splat<T>(strip.starts[row]);
      for (Index i = 0; i < columns; i += kLanes<T>)
        write(tile.sums + row * tile.sums_stride + i, term);
    }
    return true;
  }

  void begin_task(const Region& y, Worker& worker) const {
    if (bias_is_one_row) gather(p_.b, {y.batch, 0, 1, y.column, y.columns}, bias_.in(worker), 0);
    if (bias_is_one_row && stride < kPanel) {
      T* bias = bias_.in(worker);
      const Index count = smaller(kStrip, y.rows) * stride;
      for (Index i = stride; i < count; ++i) bias[i] = bias[i - stride];
    }
  }

  // Adds a fold's sums to those of the folds before it. The last leaves the totals in the sums.
  XPLINEAR_ONE_COPY void fold(bool first, bool last, Worker& worker) const {
    T *sums = sums_.in(worker), *totals = totals_.in(worker);
    for (Index i = 0; i < size_; i += kLanes<T>)
      write((last ? sums : totals) + i,
            load<T>(sums + i) + (first ? Vec<T>{} : load<T>(totals + i)));
  }

  // Writes the result for a tile's sums, which start `left` columns into their block.
  XPLINEAR_ONE_COPY void write_out(const Tile<T>& tile, const Region& y, Index left,
                                   Worker& worker) const {
    Rows<T> bias{bias_.in(worker) + left, 0};
    if (!bias_is_one_row) {
      bias = {bias_.in(worker), round_up(y.columns, kLanes<T>)};
      gather(p_.b, {y.batch, p_.first_bias_row + y.row, y.rows, y.column, y.columns},
             bias_.in(worker), bias.stride);
    }
    if (stride < kPanel && bias_is_one_row) {
      // Rows of a few sums adjoin, as the result's do, and are finished as one long row.
      const Region all{y.batch, 0, 1, y.row * stride, y.rows * stride};
      return finish<T>({tile.sums, 0}, bias, p_.activation, p_.y, 1, p_.rows * stride, all);
    }
    finish<T>({tile.sums, tile.sums_stride}, bias, p_.activation, p_.y, p_.rows, p_.m, y);
  }

 private:
  const Product& p_;
  Index size_;
  Buffer<T> sums_, totals_, bias_;
};

}  // namespace
}  // namespace xplinear
