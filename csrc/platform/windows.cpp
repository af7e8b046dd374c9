#include <malloc.h>
#include <process.h>
#include <windows.h>

#include <new>

#include "platform/system.hpp"

namespace xplinear::platform {

// Ctrl-C's handlers get a thread of their own, so there is nothing to block.
bool start_thread(void* (*body)(void*), void* argument, Thread& started) {
  struct Start {
    void* (*body)(void*);
    void* argument;
  };
  const auto enter = [](void* context) -> unsigned {
    const Start start = *static_cast<Start*>(context);
    delete static_cast<Start*>(context);
    start.body(start.argument);
    return 0;
  };
  Start* start = new (std::nothrow) Start{body, argument};
  started = start ? _beginthreadex(nullptr, 0, enter, start, 0, nullptr) : 0;
  if (!started) delete start;
  return started;
}

void give_way() { SwitchToThread(); }

void on_fork(void (*)(), void (*)()) {}

// The mask is of one group of up to 64 CPUs, and empty for a process that has chosen several.
int count_usable_cpus() {
  DWORD_PTR of_process, of_system;
  if (!GetProcessAffinityMask(GetCurrentProcess(), &of_process, &of_system)) return 0;
  return __builtin_popcountll(of_process);
}

// Every thread follows the process's mask, and Windows wakes one on an idle CPU where it can.
const Cpus& look_at_cpus() {
  static constexpr Cpus unknown{};
  return unknown;
}
void confine(Thread, int, int) {}

long count_sleeps() { return 0; }

char* allocate_aligned(std::size_t alignment, std::size_t bytes) {
  return static_cast<char*>(_aligned_malloc(bytes, alignment));
}

void free_aligned(char* memory) { _aligned_free(memory); }

// Large pages need a privilege that few processes have.
void prepare_pages(char*, std::int64_t, bool) {}

// A DLL does not answer for those that it is linked with.
void* find_function(const char*, const char*) { return nullptr; }

}  // namespace xplinear::platform
