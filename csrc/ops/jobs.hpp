// What the loop nests share: laying out scratch memory, and handing a plan to the pool.
#pragma once

#include "runtime/pool.hpp"
#include "runtime/thresholds.hpp"

namespace xplinear {
namespace {

inline Index threads_for(double work, const Control& control) {
  const double useful = work / kWorkForAThread;
  if (useful >= control.threads) return control.threads;
  return useful < 2 ? 1 : near_enough(static_cast<Index>(useful));
}

// The size of equal blocks, in whole `units`, that cover `length` and are at most about `most`.
constexpr Index even_block(Index length, Index most, Index unit) {
  const Index block = length <= most ? length : ceil_div(length, ceil_div(length, most));
  return round_up(larger(block, 1), unit);
}

// A row stride of whole cache lines, and an odd number of them, so that rows share no cache set.
template <class T>
constexpr Index padded_stride(Index columns) {
  constexpr Index line = 64 / sizeof(T);
  return (ceil_div(columns, line) | 1) * line;
}

// An array of T in every thread's scratch memory.
template <class T>
struct Buffer {
  Index offset;
  T* in(const Worker& worker) const { return reinterpret_cast<T*>(worker.scratch + offset); }
};

struct ScratchLayout {
  Index bytes = 0;
  template <class T>
  Buffer<T> reserve(Index count) {
    const Index offset = bytes;
    bytes += round_up(count * sizeof(T), 64);
    return {offset};
  }
};

// Operands that are read again and again are read in alternate directions, so that a call starts on
// what the last one left in the L2 cache.
inline bool next_direction() {
  static thread_local bool backwards = false;
  return backwards = !backwards;
}

// A plan has `kName`, `tasks`, `scratch` and `perform(task, worker)`.
template <class Plan>
Outcome launch(const Plan& plan, double work, const Control& control, bool backwards = false) {
  const auto perform = [](const void* plan, Index task, Worker& worker) {
    static_cast<const Plan*>(plan)->perform(task, worker);
  };
  const Status status = execute({plan.tasks, threads_for(work, control), plan.scratch.bytes,
                                 work > kLongWork, backwards, perform, &plan},
                                control);
  return {status, Plan::kName};
}

}  // namespace
}  // namespace xplinear
