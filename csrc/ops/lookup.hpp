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
    values_ = scratch.reserve<T>(kValues);
    for (T& zero : nothing_) zero = -0.0;
  }

  void perform(Index task, Worker& worker) const {
    const PackedMatrix& w = call_.weights;
    const Index *order = call_.order, end = smaller((task + 1) * each_, call_.rows);
    for (Index i = task * each_, run; i < end; i += run) {
      // Consecutive rows are decoded together.
      const Index row = order[i], first = call_.indices[row];
      for (run = 1; i + run < end; ++run)
        if (order[i + run] != row + run || call_.indices[row + run] != first + run) break;
      const Index step = smaller(kValues / run / kPanel * kPanel, kMostDepth);
      for (Index k = 0; k < w.n; k += step) {
        const Index depth = smaller(step, w.n - k);
        decode_rows(w, first, run, k, depth, values_.in(worker), step);
        finish<T>({values_.in(worker), step}, {nothing_, 0}, kIdentity, call_.y, call_.rows, w.n,
                  {0, row, run, k, depth});
      }
    }
  }

 private:
  static constexpr Index kValues = kPanel * kPanel, kMostDepth = 256;

  const Lookup& call_;
  const Index each_;
  Buffer<T> values_;
  T nothing_[kMostDepth];  // a bias that changes no bit
};

template <class T>
Outcome look_up_rows(const Lookup& call, const Control& control) {
  return launch(LookupPlan<T>(call), 8.0 * call.rows * call.weights.n, control);
}

}  // namespace
}  // namespace xplinear
