// Attention in blocks of keys, with a running softmax. Blocks that are hidden are never read.
#pragma once

#include "ops/attention/scores.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

// What both arrangements of the scores share.
template <class T>
class AttentionPlan : public ScorePlan<T> {
 protected:
  using ScorePlan<T>::a_;
  using ScorePlan<T>::stride_;

  // The sizes are a block's.
  AttentionPlan(const Attention& call, const BlockMasks<T>& masks, Index queries, Index keys)
      : ScorePlan<T>(call, masks, larger(keys, queries), keys * queries) {
    zeros_ = this->scratch.template reserve<T>(stride_);
    folded_ = this->scratch.template reserve<T>(a_.keys > kFoldedKeys ? 2 * queries * stride_ : 0);
  }

  // Zeros for the folded sums, or null where there are too few keys to fold.
  T* fresh_folds(Index keys, Index sums, Worker& worker) const {
    if (keys <= kFoldedKeys) return nullptr;
    return static_cast<T*>(std::memset(folded_.in(worker), 0, 2 * sums * sizeof(T)));
  }

  // Sums of huge values overflow although their average would not. `average(shrunk)` returns a bit
  // for each of its Averages where they may have, and is then run again, with weights there that
  // add up to at most a half. Doing so everywhere would lose tiny values.
  template <class Average>
  static void without_overflow(Average average) {
    if (const unsigned overflowed = average(0u)) average(overflowed);
  }
  T shrink_of(unsigned shrunk, Index position) const {
    if (!(shrunk >> position & 1)) return 1;
    return T(0.25) / T(Index{1} << (63 - __builtin_clzll(a_.keys | 1)));
  }

  void write_out(Rows<T> rows, const Region& y, Worker& worker) const {
    std::memset(zeros_.in(worker), 0, stride_ * sizeof(T));
    finish_as<T, Identity, false>(rows, {zeros_.in(worker), 0}, y.rows, y.columns,
                                  {place_of(y), a_.y.type}, y_row_bytes());
  }

  Index y_row_bytes() const { return a_.y_strides.rows.stride[0]; }
  char* place_of(const Region& y) const {
    return a_.y.data + offset_of(a_.y_strides.batch, y.batch) + y.row * y_row_bytes();
  }
  // Whether the result's rows are whole vectors of T.
  bool writes_directly() const {
    return a_.y.type == kTypeOf<T> && a_.value_depth % kLanes<T> == 0;
  }

 private:
  Buffer<T> zeros_, folded_;
};

}  // namespace
}  // namespace xplinear
