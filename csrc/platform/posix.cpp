// What Linux and macOS share.
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>

#include <cstdlib>

#include "platform/system.hpp"

namespace xplinear::platform {

bool start_thread(void* (*body)(void*), void* argument, Thread& started) {
  sigset_t all, previous;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  pthread_t thread;
  const bool has_started = pthread_create(&thread, nullptr, body, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  if (!has_started) return false;
  pthread_detach(thread);
  started = (Thread)thread;  // an integer on some systems, and a pointer on others
  return true;
}

void give_way() { sched_yield(); }

void on_fork(void (*before)(), void (*in_child)()) { pthread_atfork(before, nullptr, in_child); }

char* allocate_aligned(std::size_t alignment, std::size_t bytes) {
  void* memory;
  return posix_memalign(&memory, alignment, bytes) == 0 ? static_cast<char*>(memory) : nullptr;
}

void free_aligned(char* memory) { std::free(memory); }

void* find_function(const char* library_path, const char* name) {
  // Never closed, so that the function stays.
  void* library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
  return library ? dlsym(library, name) : nullptr;
}

}  // namespace xplinear::platform
