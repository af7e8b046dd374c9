// Attention in blocks of keys, with a running softmax. Blocks that causality hides are skipped.
#pragma once

#include "ops/attention/averages.hpp"
#include "ops/jobs.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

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
    wide_terms_ = scratch.reserve<double>(is_wider(a_.bias) ? scores : 0);
    folded_ = scratch.reserve<T>(a_.keys > kFoldedKeys ? 2 * queries * stride_ : 0);
  }

  Region queries_of(Index task) const {
    // Causal blocks grow with their position: long ones first, so that short ones fill the gaps.
    const Index first = (query_blocks_ - 1 - task % query_blocks_) * queries_;
    return {task / query_blocks_, first, smaller(queries_, a_.queries - first), 0, a_.value_depth};
  }

  Index keys_seen_by(const Region& y) const {
    return clamped(y.row + y.rows + a_.diagonal, 0, a_.keys);
  }

  // Zeros for the folded sums, or null where there are too few keys to fold.
  T* fresh_folds(Index keys, Index sums, Worker& worker) const {
    if (keys <= kFoldedKeys) return nullptr;
    return static_cast<T*>(std::memset(folded_.in(worker), 0, 2 * sums * sizeof(T)));
  }

  // Sums of huge values overflow although their average would not. `average(shrink)` is then run
  // again, with weights that add up to at most a half. Doing so always would lose tiny values.
  template <class Average>
  void without_overflow(Average average) const {
    if (!average(T(1))) average(T(0.25) / T(Index{1} << (63 - __builtin_clzll(a_.keys | 1))));
  }

  static void scale_all(T* values, Index count, T factor) {
    for (Index i = 0; i < count; i += kLanes<T>) write(values + i, load<T>(values + i) * factor);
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

  static bool is_wider(const Operand& operand) {
    return sizeof(T) == 4 && operand.data && operand.type == Type::f64;
  }

  // A finite bias must not round to -inf, which would hide its key.
  static XPLINEAR_ONE_COPY void gather_saturating(const Block& from, Index rows, Index columns,
                                                  T* to, Index stride, double* wide) {
    const F64 highest = splat<double>(std::numeric_limits<T>::max());
    gather(from, rows, columns, wide, stride);
    for (Index row = 0; row < rows; ++row, wide += stride, to += stride) {
      for (Index i = 0; i < round_up(columns, kLanes<T>); i += kLanes<double>) {
        const F64 term = i < columns ? load<double>(wide + i) : F64{};
        const F64 below = highest < term ? highest : term,
                  within = -highest > below ? -highest : below;
        write(to + i, __builtin_convertvector(term - term == 0 ? within : term,
                                              Vector<T, kLanes<double> * sizeof(T)>));
      }
    }
  }

  // Adds the bias to scores and hides masked ones. `orient` turns a (queries, keys) block the way
  // the scores lie.
  template <class Orient>
  void apply_bias_and_mask(Index batch, Orient orient, Index rows, Index columns, Index stride,
                           Worker& worker) const {
    T *scores = scores_.in(worker), *terms = terms_.in(worker);
    const auto combine = [&](const Operand& operand, auto with) {
      if (!operand.data) return;
      const Block block = orient(matrix_of(operand, batch));
      if (is_wider(operand))
        gather_saturating(block, rows, columns, terms, stride, wide_terms_.in(worker));
      else
        gather(block, rows, columns, terms, stride);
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
  Buffer<T> staged_, zeros_, scores_, terms_, folded_;
  Buffer<double> wide_terms_;
};

}  // namespace
}  // namespace xplinear
