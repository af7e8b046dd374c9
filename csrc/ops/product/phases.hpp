// Memory that one job of a call writes, and the next reads on other threads.
#pragma once

#include "runtime/pool.hpp"

namespace xplinear {
namespace {

// Returns `phases(memory)`. The calling thread keeps the memory for its next call.
template <class Phases>
Status with_shared_memory(Index bytes, const Control& control, Phases phases) {
  struct Plan {
    Phases& phases;
    mutable Status status;
  } plan{phases, Status::done};
  const auto perform = [](const void* context, Index, Worker& worker) {
    const Plan& plan = *static_cast<const Plan*>(context);
    plan.status = plan.phases(worker.scratch);
  };
  const Status status = execute_outer({1, 1, bytes, false, false, perform, &plan}, control);
  return status == Status::done ? plan.status : status;
}

}  // namespace
}  // namespace xplinear
