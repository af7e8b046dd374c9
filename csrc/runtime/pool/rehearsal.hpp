// Times the tasks that many threads would share, on a machine that has few.
#pragma once

#include <vector>

#include "runtime/types.hpp"

namespace xplinear {

struct Rehearsal {
  struct Task {
    Index job, stretch;
    double seconds;
  };
  // Whether each task finds nothing staged, as a stolen one does. Else only a stretch's first.
  bool starts_afresh;
  std::vector<Task> tasks;
};

// Until null is passed, this thread performs its parallel jobs alone, and records their tasks.
void rehearse_into(Rehearsal*);

}  // namespace xplinear
