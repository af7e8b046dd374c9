#include "runtime/team.hpp"

#include <atomic>
#include <chrono>

#include "platform/system.hpp"

namespace xplinear {
namespace {

// GNU's entry point, which LLVM's and Intel's runtimes have too.
using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
constexpr int kSoftPause = 1;

std::atomic<Parallel> parallel{nullptr};
int (*thread_number)();
int (*pause_threads)(int);

struct Member {
  void (*body)(void*, int);
  void* context;
};

template <class Function>
bool find(const char* library, const char* name, Function& function) {
  return (function = reinterpret_cast<Function>(platform::find_function(library, name))) != nullptr;
}

}  // namespace

bool borrow_team(const char* library) {
  Parallel found;
  if (!parallel && find(library, "GOMP_parallel", found) &&
      find(library, "omp_get_thread_num", thread_number) &&
      find(library, "omp_pause_resource_all", pause_threads)) {
    // GNU's runtime would wait forever, in a forked child, for the threads of its parent.
    platform::on_fork([] { pause_threads(kSoftPause); }, nullptr);
    parallel = found;
  }
  return has_team();
}

bool has_team() { return parallel != nullptr; }

bool team_spins(int size) {
  // Longer than a throttled team spins, and far shorter than any other does.
  constexpr auto kGap = std::chrono::microseconds(100);
  const auto note_sleeps = [](void* sleeps, int member) {
    if (member == 1) *static_cast<long*>(sleeps) = platform::count_sleeps();
  };
  long before = 0, after = -1;
  run_on_team(size, note_sleeps, &before);
  const auto end = std::chrono::steady_clock::now() + kGap;
  while (std::chrono::steady_clock::now() < end) platform::give_way();
  run_on_team(size, note_sleeps, &after);
  return after == before;
}

void run_on_team(int size, void (*body)(void*, int), void* context) {
  Member member{body, context};
  const auto enter = [](void* argument) {
    const auto& member = *static_cast<Member*>(argument);
    member.body(member.context, thread_number());
  };
  parallel.load()(enter, &member, size, 0);
}

}  // namespace xplinear
