// The loops that every path shares: over blocks, slices of the inputs, and strips of rows.
//
// A path is a class with these members.
//
//   kName                what `last_path` calls it
//   kSumsAcrossLanes     whether its lanes hold inputs instead of outputs
//   serves(product)      whether it can take the product; the last path takes what is left
//   is_best(product)     whether it is then faster than the paths after it
//   limits(product, distance)           its BlockLimits
//   sums_stride(product, blocking)      from one row of its sums to the next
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
  static Index sums_stride(const Product&, const Blocking& blocking) {
    return padded_stride<T>(round_up(blocking.columns, kPanel));
  }
  InputWishes wishes() const { return {false, false}; }
  void begin_slice(const Region&, const Slice&, Worker&) const {}
};

// One copy serves every path, which it calls through pointers.
template <class T>
class ProductPlan {
 public:
  static constexpr const char* kName = "product";
  ScratchLayout scratch;
  Index tasks;

  template <class Path>
  ProductPlan(const PathBase<T>& base, const Path& path, ScratchLayout reserved)
      : scratch(reserved),
        p_(base.p),
        block_(base.blocking),
        sums_(base.sums),
        row_blocks_(ceil_div(p_.rows, block_.rows)),
        column_blocks_(ceil_div(p_.m, block_.columns)),
        inputs_(p_, block_, path.wishes(), scratch),
        path_(&path) {
    tasks = p_.batches * row_blocks_ * column_blocks_;
    begin_slice_ = [](const void* path, const Region& y, const Slice& slice, Worker& worker) {
      static_cast<const Path*>(path)->begin_slice(y, slice, worker);
    };
    multiply_ = [](const void* path, const Strip<T>& strip, Worker& worker) {
      static_cast<const Path*>(path)->multiply(strip, worker);
    };
  }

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
    begin_slice_(path_, y, slice, worker);
    for (Index done = 0, rows; done < y.rows; done += rows) {
      rows = smaller(y.rows - done, kStrip);
      // A last strip of a row or two would be slow. The one before gives it some.
      if (const Index after = y.rows - done - rows; after > 0 && after < 4) rows -= 12;
      multiply_(path_, inputs_.strip(y, slice, done, rows, worker), worker);
    }
  }

  const Product& p_;
  const Blocking& block_;
  const Sums<T>& sums_;
  const Index row_blocks_, column_blocks_;
  const Inputs<T> inputs_;
  const void* path_;
  void (*begin_slice_)(const void* path, const Region&, const Slice&, Worker&);
  void (*multiply_)(const void* path, const Strip<T>&, Worker&);
};

}  // namespace
}  // namespace xplinear
