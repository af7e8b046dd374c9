// Bias and activation on their own, after a BLAS product, and the activations' gradients.
#pragma once

#include "ops/jobs.hpp"
#include "tiles/epilogue.hpp"

namespace xplinear {
namespace {

template <class T>
class ElementwisePlan {
 public:
  static constexpr const char* kName = "elementwise";
  ScratchLayout scratch;
  Index tasks;

  explicit ElementwisePlan(const Elementwise& call) : e_(call) {
    columns_ = even_block(e_.columns, kBlock, kLanes<T>);
    rows_ = larger(kBlock / columns_, 1);
    column_blocks_ = ceil_div(e_.columns, columns_);
    tasks = ceil_div(e_.rows, rows_) * column_blocks_;
    z_ = scratch.reserve<T>(rows_ * columns_);
    other_ = scratch.reserve<T>(rows_ * columns_);
  }

  void perform(Index task, Worker& worker) const {
    const Index row = task / column_blocks_ * rows_, column = task % column_blocks_ * columns_;
    const Region y{0, row, smaller(rows_, e_.rows - row), column,
                   smaller(columns_, e_.columns - column)};
    gather(e_.z, y, z_.in(worker), columns_);
    gather(e_.other, y, other_.in(worker), columns_);
    const auto write_out = e_.gradient ? finish<T, true> : finish<T, false>;
    write_out({z_.in(worker), columns_}, {other_.in(worker), columns_}, e_.activation, e_.y,
              e_.rows, e_.columns, y);
  }

 private:
  static constexpr Index kBlock = 2048;  // elements; both buffers fit the L1 cache

  const Elementwise& e_;
  Index rows_, columns_, column_blocks_;
  Buffer<T> z_, other_;
};

template <class T>
Outcome map(const Elementwise& call, const Control& control) {
  const double each = 10 + Activations::info(call.activation).cost;
  const double work = each * call.rows * ceil_div(call.columns, kLanes<T>);
  return launch(ElementwisePlan<T>(call), work, control);
}

}  // namespace
}  // namespace xplinear
