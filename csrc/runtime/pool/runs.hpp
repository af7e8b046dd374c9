// A plain loop on the pool's threads.
#pragma once

#include "runtime/pool.hpp"
#include "runtime/thresholds.hpp"

namespace xplinear {
namespace {

// Calls `perform(first, end)` for runs that cover [0, count): one on a single thread, and else up
// to `each` for a thread. `work` is in the unit of runtime/work.hpp.
template <class Perform>
Outcome in_runs(Index count, Index each, double work, const Control& control, Perform perform) {
  const Index threads = clamped(static_cast<Index>(work / kWorkForAThread), 1, control.threads);
  const Index tasks = smaller(count, threads > 1 ? threads * each : 1);
  const auto run = [&](Index task) { perform(count * task / tasks, count * (task + 1) / tasks); };
  const auto call = [](const void* plan, Index task, Worker&) {
    (*static_cast<decltype(&run)>(plan))(task);
  };
  return {execute({tasks, threads, 0, work > kLongWork, false, call, &run}, control), ""};
}

}  // namespace
}  // namespace xplinear
