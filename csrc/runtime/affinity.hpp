// The CPUs that workers may use. Linux keeps a set for each thread, and none for the process.
#pragma once

#include <pthread.h>
#include <sched.h>

namespace xplinear {

class Affinity {
 public:
  // Takes the calling thread's CPUs, or all of an OpenMP runtime's if that has bound the thread.
  // Returns whether they changed.
  bool refresh();

  int count() const;  // 0 where the system does not tell

  // Confines a thread to these CPUs, less `avoided` if there are others.
  void confine(pthread_t thread, int avoided) const;

  static int current_cpu();  // -1 where the system does not tell

#if defined(__linux__)
 private:
  cpu_set_t of_caller_{}, allowed_{};
#endif
};

}  // namespace xplinear
