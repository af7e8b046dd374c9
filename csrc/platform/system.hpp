// All that the kernel asks of an operating system. linux.cpp, macos.cpp and windows.cpp answer, and
// posix.cpp has what the first two share.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xplinear::platform {

using Thread = std::uintptr_t;

// Starts a thread that is never joined, and that leaves signals and Ctrl-C to the application's
// own threads. False if the system refuses.
bool start_thread(void* (*body)(void*), void* argument, Thread& started);

// Lets another thread have this CPU, if one is waiting.
void give_way();

// Either may be null. A system that cannot fork calls neither.
void on_fork(void (*before)(), void (*in_child)());

// The CPUs that the calling thread may use, or 0 where the system does not tell.
int count_usable_cpus();

// A cluster is the CPUs that share an L3 cache. Their numbers are below this one.
constexpr int kAnyCluster = 64;

// The CPUs that a caller's workers may use. All is 0 where the system places threads itself.
struct Cpus {
  unsigned version;              // changes whenever they do
  int current, current_cluster;  // the caller's
  int clusters, cores;
  int cores_in[kAnyCluster], cpus_in[kAnyCluster];
};

// One thread at a time may call these two.
const Cpus& look_at_cpus();
// Keeps a worker to one cluster of those CPUs, less `avoided_cpu` if there are others.
void confine(Thread, int cluster, int avoided_cpu);

// How often the calling thread has gone to sleep, or 0 where the system does not tell.
long count_sleeps();

// Null if there is no room. `alignment` is a power of two that divides `bytes`.
char* allocate_aligned(std::size_t alignment, std::size_t bytes);
void free_aligned(char* memory);

// Advice, which changes no byte, that all of a fresh result is about to be written.
void prepare_pages(char* data, std::int64_t bytes, bool has_asked_for_huge_pages);

// A function of a library that is already loaded, or of those that it is linked with, or null.
void* find_function(const char* library_path, const char* name);

// For each turn of a loop that spins.
static inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace xplinear::platform
