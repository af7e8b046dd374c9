// Quantized weights by X rounded to 8 bits. A task takes each strip of a block of rounded rows
// along a block of weights, so the result is written in long runs.
#pragma once

#include <optional>

#include "ops/product/distance.hpp"
#include "ops/product/integer/sweep.hpp"
#include "ops/product/phases.hpp"

namespace xplinear {
namespace {

// Rounds all of X into memory that the threads share.
class RoundingPlan {
 public:
  static constexpr const char* kName = "rounding";
  ScratchLayout scratch;
  Index tasks;

  RoundingPlan(const IntegerBlocks& blocks, Index threads, char* shared)
      : blocks_(blocks),
        inputs_(blocks.first, blocks.method, scratch),
        each_(clamped(ceil_div(blocks.first.rows, threads), 1, kMostRoundedRows)),
        shared_(shared) {
    tasks = ceil_div(blocks.first.rows, each_);
  }

  void perform(Index task, Worker& worker) const {
    const Index end = smaller((task + 1) * each_, blocks_.first.rows);
    for (Index row = task * each_; row < end;) {
      const RoundedStrip strip = blocks_.strip_with(row, shared_);
      const Index stop = smaller(end, strip.row + strip.rows);
      inputs_.round(strip, row - strip.row, stop - strip.row, worker);
      row = stop;
    }
  }

 private:
  const IntegerBlocks& blocks_;
  const RoundedInputs inputs_;
  const Index each_;
  char* const shared_;
};

class IntegerPlan {
 public:
  static constexpr const char* kName = "integer";
  ScratchLayout scratch;
  Index tasks;

  // Unless `shared` has all of X rounded, a thread rounds each block into its own L2 cache.
  IntegerPlan(const IntegerBlocks& blocks, char* shared)
      : blocks_(blocks), inputs_(blocks.first, blocks.method, scratch), shared_(shared) {
    tasks = blocks.row_blocks * blocks.column_blocks;
    const Index sums = smaller(blocks.rows, blocks.method.strip) * kPair;
    rounded_ = scratch.reserve<char>(shared ? 0 : blocks.rounded_bytes(blocks.rows));
    sums_ = scratch.reserve<float>(sums);
    gates_ = scratch.reserve<float>(blocks.all.is_gated ? sums : 0);
    for (Index i = 0; i < blocks.weights_of_a_task; ++i)
      biases_[i] = scratch.reserve<float>(larger(blocks.columns, sums));
  }

  void perform(Index task, Worker& worker) const {
    // A thread's consecutive tasks share the rows that it has rounded, or else their weights.
    const Index block = shared_ ? task % blocks_.row_blocks : task / blocks_.column_blocks;
    const Index across = shared_ ? task / blocks_.row_blocks : task % blocks_.column_blocks;
    const bool is_rounded = shared_ || std::exchange(worker.staged, block) == block;
    const Index first = block * blocks_.rows,
                end = smaller(first + blocks_.rows, blocks_.first.rows);
    const RoundedStrip whole = shared_ ? blocks_.part_of(shared_, 0, blocks_.first.rows)
                                       : blocks_.part_of(rounded_.in(worker), first, end - first);
    const OutputBlock outputs = blocks_.outputs(across);
    const OutputBlock next = blocks_.outputs(across + 1 < blocks_.column_blocks ? across + 1 : 0);
    const bool is_gated = blocks_.all.is_gated;
    const auto sweep_of = [&](Index i) {
      return StripSweep(blocks_, outputs, i, whole, task + 1 < tasks ? &next : nullptr,
                        sums_.in(worker), biases_[i].in(worker));
    };
    StripSweep sweep = sweep_of(0);
    std::optional<StripSweep> up;
    if (is_gated) up.emplace(sweep_of(1));

    for (Index row = first; row < end && !is_cancelled(worker);) {
      const RoundedStrip strip = blocks_.strip_of(whole, row, end);
      row += strip.rows;
      if (!is_rounded) inputs_.round(strip, 0, strip.rows, worker);
      sweep.begin(strip);
      if (shared_) {  // another core wrote the next rows
        const RoundedStrip after = blocks_.strip_of(whole, row, row < end ? end : whole.rows);
        sweep.fetch_meanwhile(address_of(after.levels), blocks_.rounded_bytes(after.rows));
      } else if (!is_rounded && rows_of_x_adjoin()) {
        const Index bytes = blocks_.first.x.rows.stride[0];
        sweep.fetch_meanwhile(address_of(blocks_.first.x.data) + row * bytes,
                              blocks_.next_strip(end - row) * bytes);
      }
      if (is_gated) up->begin(strip);
      is_gated ? sweep.multiply_gated(*up, gates_.in(worker)) : sweep.multiply();
    }
  }

 private:
  bool rows_of_x_adjoin() const {
    const Operand& x = blocks_.first.x;
    return x.rows.count == 1 && x.step == size_of(x.type) &&
           x.rows.stride[0] == blocks_.first.n * x.step;
  }

  const IntegerBlocks& blocks_;
  const RoundedInputs inputs_;
  char* const shared_;
  Buffer<char> rounded_;
  Buffer<float> sums_, gates_, biases_[2];
};

Outcome multiply_joined(const JoinedProducts& all, const Control& control) {
  double work = 0;
  bool are_near = true;
  for (const Product* p = all.products; p < all.products + all.count; ++p) {
    work += estimate_work<float>(*p, false) / 2;
    are_near &= distance_of_weights(*p) != Distance::far;
  }
  const bool backwards = are_near && all.products->rows <= 16 && next_direction();
  const Index threads = threads_for(work, control);
  const IntegerBlocks blocks(all, threads);
  if (!blocks.shares_rounding)
    return launch(IntegerPlan(blocks, nullptr), work, control, backwards);
  const Status status =
      with_shared_memory(blocks.rounded_bytes(blocks.first.rows), control, [&](char* shared) {
        const Status rounded = launch(RoundingPlan(blocks, threads, shared), work, control).status;
        if (rounded != Status::done) return rounded;
        return launch(IntegerPlan(blocks, shared), work, control, backwards).status;
      });
  return {status, IntegerPlan::kName};
}

}  // namespace
}  // namespace xplinear
