// Attention in blocks of keys, with a running softmax. Blocks that causality hides are skipped.
#pragma once

#include "ops/jobs.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
constexpr T kHidden = -static_cast<T>(__builtin_inf());

// NaN is passed over here, and reaches the result through its exponential.
template <class V>
XPLINEAR_INLINE V higher(V peak, V score) {
  return score > peak ? score : peak;
}

// What to subtract from scores. While a query has nothing to attend, its peak is -inf.
template <class T>
XPLINEAR_INLINE Vec<T> shift_for(Vec<T> peak) {
  return peak == kHidden<T> ? Vec<T>{} : peak;
}

// What both arrangements of the scores share.
template <class T>
class AttentionPlan {
 public:
  ScratchLayout scratch;
  Index tasks;

 protected:
  AttentionPlan(const Attention& call, Index queries, Index keys, Index scores)
      : a_(call), queries_(queries), keys_(keys), query_blocks_(ceil_div(call.queries, queries)) {
    tasks = a_.batches * query_blocks_;
    stride_ = padded_stride<T>(larger(a_.depth, a_.value_depth));
    staged_ = scratch.reserve<T>(larger(keys, queries) * stride_);
    zeros_ = scratch.reserve<T>(stride_);
    scores_ = scratch.reserve<T>(scores);
    terms_ = scratch.reserve<T>(scores);
  }

  Region queries_of(Index task) const {
    // Causal blocks grow with their position: long ones first, so that short ones fill the gaps.
    const Index first = (query_blocks_ - 1 - task % query_blocks_) * queries_;
    return {task / query_blocks_, first, smaller(queries_, a_.queries - first), 0, a_.value_depth};
  }

  Index keys_seen_by(const Region& y) const {
    return clamped(y.row + y.rows + a_.diagonal, 0, a_.keys);
  }

  // Rows of K or V as T, in place where `usable` says so.
  template <class Usable>
  Block rows_of(const Operand& operand, const Region& part, Worker& worker, Usable usable) const {
    const Block block = matrix_of(operand, part.batch).from(part.row, 0);
    if (usable(block)) return block;
    gather(block, part.rows, part.columns, staged_.in(worker), stride_);
    return {reinterpret_cast<char*>(staged_.in(worker)), kTypeOf<T>, stride_ * Index{sizeof(T)},
            sizeof(T)};
  }

  // Adds the bias to scores and hides masked ones. `orient` turns a (queries, keys) block the way
  // the scores lie.
  template <class Orient>
  void apply_bias_and_mask(Index batch, Orient orient, Index rows, Index columns, Index stride,
                           Worker& worker) const {
    T *scores = scores_.in(worker), *terms = terms_.in(worker);
    const auto combine = [&](const Operand& operand, auto with) {
      if (!operand.data) return;
      gather(orient(matrix_of(operand, batch)), rows, columns, terms, stride);
      for (Index row = 0; row < rows; ++row)
        for (Index i = row * stride; i < row * stride + columns; i += kLanes<T>)
          write(scores + i, with(load<T>(scores + i), load<T>(terms + i)));
    };
    combine(a_.bias, [](Vec<T> score, Vec<T> bias) { return score + bias; });
    combine(a_.mask,
            [](Vec<T> score, Vec<T> mask) { return mask == 0 ? splat(kHidden<T>) : score; });
  }

  void write_out(Rows<T> rows, const Region& y, Worker& worker) const {
    std::memset(zeros_.in(worker), 0, stride_ * sizeof(T));
    finish<T>(rows, {zeros_.in(worker), 0}, kIdentity, a_.y, a_.queries, a_.value_depth, y);
  }

  const Attention& a_;
  const Index queries_, keys_, query_blocks_;  // queries_ and keys_ are a block's
  Index stride_;
  Buffer<T> staged_, zeros_, scores_, terms_;
};

}  // namespace
}  // namespace xplinear
