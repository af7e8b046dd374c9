// A thread's copy of one head's keys or values, which serves all the panels that it takes. Rows
// that lie far apart share too few sets of the caches, and other types would be widened again and
// again.
#pragma once

#include "ops/attention/span.hpp"
#include "ops/jobs.hpp"
#include "tiles/gather.hpp"

namespace xplinear {
namespace {

template <class T>
class KeptRows {
  static constexpr Index kMostBytes = 1 << 20, kLeastUses = 3;

 public:
  // Each row is read up to `uses` times.
  KeptRows(const Operand& operand, Index rows, Index columns, Index uses, ScratchLayout& scratch)
      : columns_(columns), stride_(padded_stride<T>(columns)) {
    const Index bytes = columns * sizeof(T);
    const bool is_dense =
        operand.type == kTypeOf<T> && operand.step == sizeof(T) && operand.rows.stride[0] <= bytes;
    is_worthwhile_ = !is_dense && uses >= kLeastUses && rows * bytes <= kMostBytes;
    state_ = scratch.reserve<State>(1);
    rows_ = scratch.reserve<T>(is_worthwhile_ ? rows * stride_ : 0);
  }

  bool is_worthwhile() const { return is_worthwhile_; }

  // Before a thread's first task.
  void forget(const Worker& worker) const { *state_.in(worker) = {}; }

  Strided rows_of(const Strided& matrix, Span wanted, const Worker& worker) const {
    State& state = *state_.in(worker);
    Span& kept = state.kept;
    if (state.matrix != matrix.data || wanted.first > kept.end || wanted.end < kept.first)
      state = {matrix.data, {wanted.first, wanted.first}};
    const auto copy = [&](Index first, Index end) {
      if (first < end)
        gather(matrix.from(first, 0), end - first, columns_, rows_.in(worker) + first * stride_,
               stride_);
    };
    copy(wanted.first, kept.first), copy(kept.end, wanted.end);
    kept = {smaller(kept.first, wanted.first), larger(kept.end, wanted.end)};
    return {reinterpret_cast<const char*>(rows_.in(worker) + wanted.first * stride_), kTypeOf<T>,
            stride_ * Index{sizeof(T)}, sizeof(T)};
  }

 private:
  struct State {
    const char* matrix;
    Span kept;
  };
  const Index columns_, stride_;
  bool is_worthwhile_;
  Buffer<State> state_;
  Buffer<T> rows_;
};

}  // namespace
}  // namespace xplinear
