// A thread pool that shares the machine with other pools: the caller works too, and idle workers
// spin only briefly before they sleep.
#pragma once

#include "runtime/calls.hpp"

namespace xplinear {

struct Run;

// One thread's part in one job.
struct Worker {
  char* scratch;  // aligned to a cache line
  Index staged;   // for the job to note what it left in scratch; -1 at first
  Run* run;
  bool is_caller;
};

struct Job {
  Index tasks;
  Index threads;
  Index scratch_bytes;
  bool is_long;    // whether to look out for interrupts
  bool backwards;  // whether each stretch is walked from its end
  void (*perform)(const void* plan, Index task, Worker&);
  const void* plan;
};

// Performs each task once. A thread starts on its own stretch of consecutive tasks, so that it
// meets the same data in every call, and then helps with the others'.
Status execute(const Job&, const Control&);
// The same for a job whose tasks start jobs. Threads keep the scratch of both.
Status execute_outer(const Job&, const Control&);

// The threads that all callers' jobs may have together, though one call may always have its own.
void set_capacity(Index threads);

// Of the threads that a short job could use, those that repay their distance from the caller.
Index near_enough(Index threads);

// Whether this thread's calls are better off on its borrowed team than on the pool's workers.
bool prefers_team(int size, bool is_main_thread);

// For long tasks to ask now and then; they should return if it is true.
bool is_cancelled(Worker&);

}  // namespace xplinear
