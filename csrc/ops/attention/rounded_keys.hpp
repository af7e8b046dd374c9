// A thread's cache of rounded keys and values, which serves all the queries that it takes of the
// heads that share them.
#pragma once

#include "ops/attention/levels.hpp"
#include "ops/attention/span.hpp"

namespace xplinear {
namespace {

class RoundedKeys {
  // A head with more is rounded again for each panel.
  static constexpr Index kMostBytes = 4 << 20;
  static constexpr Index kRun = Rounder::kMostRows;

 public:
  // A block's weights share one step, so more keys would leave each too few levels.
  static constexpr Index kBlock = 128;

  struct Block {
    float key_steps[kBlock], value_ranges[kBlock];
    const char *k, *v;  // the head's matrices
    Index first;        // a multiple of kBlock
    bool is_rounded[kBlock / kRun];
    LevelPair *keys, *values;
  };

  RoundedKeys(const Attention& call, const Rounder& rounder, ScratchLayout& scratch)
      : a_(call),
        rounder_(rounder),
        block_pairs_(kBlock * rounder.pair_stride + kBlock / 2 * rounder.value_stride),
        slots_(clamped(
            kMostBytes / (block_pairs_ * sizeof(LevelPair)), 1,
            ceil_div(smaller(call.keys, call.highest - call.lowest + kPanel + kBlock), kBlock))),
        blocks_(scratch.reserve<Block>(slots_)),
        levels_(scratch.reserve<LevelPair>(slots_ * block_pairs_)) {}

  // Before a thread's first task.
  void forget(const Worker& worker) const {
    for (Index slot = 0; slot < slots_; ++slot) {
      Block& block = blocks_.in(worker)[slot];
      block.k = block.v = nullptr, block.first = -1;
      block.keys = levels_.in(worker) + slot * block_pairs_;
      block.values = block.keys + kBlock * rounder_.pair_stride;
    }
  }

  // The block that `keys` lie in, with at least those rounded.
  const Block& block_with(const Strided& k, const Strided& v, Span keys,
                          const Worker& worker) const {
    const Index first = keys.first / kBlock * kBlock;
    Block& block = blocks_.in(worker)[first / kBlock % slots_];
    if (block.k != k.data || block.v != v.data || block.first != first) {
      block.k = k.data, block.v = v.data, block.first = first;
      for (bool& is_rounded : block.is_rounded) is_rounded = false;
    }
    for (Index row = (keys.first - first) / kRun * kRun; first + row < keys.end; row += kRun) {
      if (std::exchange(block.is_rounded[row / kRun], true)) continue;
      const Index count = smaller(kRun, a_.keys - first - row);
      rounder_.round_by_norm(k.from(first + row, 0), count, block.keys + row * rounder_.pair_stride,
                             block.key_steps + row, worker);
      rounder_.round_by_range(v.from(first + row, 0), count,
                              block.values + row / 2 * rounder_.value_stride,
                              block.value_ranges + row, worker);
    }
    return block;
  }

 private:
  const Attention& a_;
  const Rounder& rounder_;
  const Index block_pairs_, slots_;
  const Buffer<Block> blocks_;
  const Buffer<LevelPair> levels_;
};

}  // namespace
}  // namespace xplinear
