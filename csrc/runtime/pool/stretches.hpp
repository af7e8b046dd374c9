// A job's tasks, dealt out in stretches that any thread may take from.
#pragma once

#include <atomic>

#include "runtime/types.hpp"

namespace xplinear {

constexpr Index kMostThreads = 256;

class Stretches {
 public:
  static Index start(Index tasks, Index count, Index stretch) { return tasks * stretch / count; }

  Stretches(Index tasks, Index count) : count_(count) {
    for (Index i = 0; i < count; ++i) {
      stretches_[i].first = start(tasks, count, i), stretches_[i].end = start(tasks, count, i + 1);
      stretches_[i].next.store(stretches_[i].first, std::memory_order_relaxed);
    }
    for (Index word = 0; word * kBits < count; ++word)
      open_[word].store(kAll >> larger((word + 1) * kBits - count, 0), std::memory_order_relaxed);
  }

  // Calls `perform(task)` for what is left of stretch `own` and then of the others, for as long as
  // `goes_on()`.
  template <class GoesOn, class Perform>
  void take(Index own, bool backwards, GoesOn goes_on, Perform perform) {
    for (Index at = own; at >= 0; at = close(at)) {
      Stretch& stretch = stretches_[at];
      for (;;) {
        if (!goes_on()) return;
        const Index task = stretch.next.fetch_add(1, std::memory_order_relaxed);
        if (task >= stretch.end) break;
        perform(backwards ? stretch.first + stretch.end - 1 - task : task);
      }
    }
  }

 private:
  static constexpr Index kBits = 64;
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  // Notes that a stretch is empty, which saves all other threads the look. Returns the next that
  // may not be, or -1.
  Index close(Index empty) {
    const Index words = ceil_div(count_, kBits), word = empty / kBits;
    const std::uint64_t bit = std::uint64_t{1} << empty % kBits;
    const std::uint64_t beside = open_[word].fetch_and(~bit, std::memory_order_relaxed) & ~bit;
    if (beside) return word * kBits + __builtin_ctzll(beside & -bit ? beside & -bit : beside);
    for (Index step = 1; step < words; ++step) {
      const Index other = (word + step) % words;
      if (const std::uint64_t beyond = open_[other].load(std::memory_order_relaxed))
        return other * kBits + __builtin_ctzll(beyond);
    }
    return -1;
  }

  struct alignas(64) Stretch {
    std::atomic<Index> next;
    Index first, end;
  };

  const Index count_;
  std::atomic<std::uint64_t> open_[kMostThreads / kBits];
  Stretch stretches_[kMostThreads];
};

}  // namespace xplinear
