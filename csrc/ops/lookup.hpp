// Chosen rows of packed weights, decoded.
#pragma once

#include "ops/jobs.hpp"
#include "tiles/decode.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
class LookupPlan {
 public:
  static constexpr const char* kName = "lookup";
  ScratchLayout scratch;
  Index tasks;

  explicit LookupPlan(const Lookup& call)
      : call_(call), each_(call.rows <= 2 * kPanel ? kDecodingUnit : kPanel) {
    tasks = ceil_div(call.rows, each_);
    values_ = scratch.reserve<T>(kPanel * kPanel);
    for (T& zero : nothing_) zero = -0.0;
  }

  void perform(Index task, Worker& worker) const {
    const PackedMatrix& w = call_.weights;
    const Index end = smaller((task + 1) * each_, call_.rows);
    for (Index row = task * each_, run; row < end; row += run) {
      // Consecutive rows are decoded together.
      const Index first = index_at(row);
      for (run = 1; row + run < end && index_at(row + run) == first + run;) ++run;
      for (Index k = 0; k < w.n; k += kPanel) {
        const Index depth = smaller(kPanel, w.n - k);
        decode_rows(w, first, run, k, depth, values_.in(worker), kPanel);
        finish<T>({values_.in(worker), kPanel}, {nothing_, 0}, kIdentity, call_.y, call_.rows, w.n,
                  {0, row, run, k, depth});
      }
    }
  }

 private:
  // The binding has checked the indices, but another thread may have changed them since.
  Index index_at(Index row) const {
    return clamped(read<Index>(call_.indices + row * call_.index_stride), 0, call_.weights.m - 1);
  }

  const Lookup& call_;
  const Index each_;
  Buffer<T> values_;
  T nothing_[kPanel];  // a bias that changes no bit
};

template <class T>
Outcome look_up_rows(const Lookup& call, const Control& control) {
  return launch(LookupPlan<T>(call), 8.0 * call.rows * call.weights.n, control);
}

}  // namespace
}  // namespace xplinear
