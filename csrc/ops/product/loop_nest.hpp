// The loops that every path shares: over blocks, slices of the inputs, and strips of rows.
//
// A path is a class with these members.
//
//   kName                what `last_path` calls it
//   kSumsAcrossLanes     whether its lanes hold inputs instead of outputs
//   serves(product)      whether it can take the product; the last path takes what is left
//   is_best(product)     whether it is then faster than the paths after it
//   limits(product, distance)           its BlockLimits
//   sum_columns(product, blocking)      the length of a row of its sums
//   a constructor        which reserves its scratch
//   wishes()             its InputWishes
//   begin_slice(block, slice, worker)   stages weights, if it must
//   multiply(strip, worker)             adds to the sums, and writes the result if the slice ends
#pragma once

#include "ops/product/distance.hpp"
#include "ops/product/inputs.hpp"
#include "ops/product/sums.hpp"

namespace xplinear {
namespace {

// What a path works with, and the members that it need not define.
template <class T>
struct PathBase {
  const Product& p;
  const Blocking& blocking;
  const Sums<T>& sums;
  Distance distance;  // of the weights

  static bool is_best(const Product&) { return true; }
  static Index sum_columns(const Product&, const Blocking& blocking) {
    return round_up(blocking.columns, kPanel);
  }
  InputWishes wishes() const { return {false, false}; }
  void begin_slice(const Region&, const Slice&, Worker&) const {}
};

template <class T, class Path>
class ProductPlan {
 public:
  static constexpr const char* kName = Path::kName;
  ScratchLayout scratch;
  Index tasks;

  ProductPlan(const Product& p, const Blocking& blocking, Distance distance)
      : p_(p),
        block_(blocking),
        row_blocks_(ceil_div(p.rows, blocking.rows)),
        column_blocks_(ceil_div(p.m, blocking.columns)),
        sums_(p, blocking, Path::sum_columns(p, blocking), scratch),
        path_({p, blocking, sums_, distance}, scratch),
        inputs_(p, blocking, path_.wishes(), scratch) {
    tasks = p.batches * row_blocks_ * column_blocks_;
  }
  ProductPlan(const ProductPlan&) = delete;

  void perform(Index task, Worker& worker) const {
    const Index row_block = task / column_blocks_, batch = row_block / row_blocks_;
    const Index row = row_block % row_blocks_ * block_.rows;
    const Index column = task % column_blocks_ * block_.columns;
    const Region y{batch, row, smaller(block_.rows, p_.rows - row), column,
                   smaller(block_.columns, p_.m - column)};
    inputs_.begin_task(y, row_block, worker);
    sums_.begin_task(y, worker);

    const bool folds = p_.n > kFold;
    Index k = 0;
    do {
      const Index depth = smaller(smaller(block_.depth, p_.n - k), kFold - k % kFold);
      multiply_block(y, {k, depth, k % kFold == 0, !folds && k + depth == p_.n}, worker);
      k += depth;
      if (folds && (k % kFold == 0 || k == p_.n)) sums_.fold(k <= kFold, k == p_.n, worker);
    } while (k < p_.n && !is_cancelled(worker));
    if (folds && k == p_.n) multiply_block(y, {0, 0, false, true}, worker);
  }

 private:
  XPLINEAR_ONE_COPY void multiply_block(const Region& y, const Slice& slice, Worker& worker) const {
    path_.begin_slice(y, slice, worker);
    for (Index done = 0, rows; done < y.rows; done += rows) {
      rows = smaller(y.rows - done, kStrip);
      // A last strip of a row or two would be slow. The one before gives it some.
      if (const Index after = y.rows - done - rows; after > 0 && after < 4) rows -= 12;
      path_.multiply(inputs_.strip(y, slice, done, rows, worker), worker);
    }
  }

  const Product& p_;
  const Blocking& block_;
  const Index row_blocks_, column_blocks_;
  const Sums<T> sums_;
  const Path path_;
  const Inputs<T> inputs_;
};

}  // namespace
}  // namespace xplinear
