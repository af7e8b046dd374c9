#include "runtime/affinity.hpp"

#if defined(__linux__)
#include <dlfcn.h>
#include <link.h>

#include <climits>
#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace xplinear {
namespace {

bool openmp_may_bind() {
  for (const char* name : {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"})
    if (std::getenv(name)) return true;
  return false;
}

bool is_openmp_runtime(const char* path) {
  const char* slash = std::strrchr(path, '/');
  for (const char* prefix : {"libgomp", "libomp", "libiomp"})
    if (std::strncmp(slash ? slash + 1 : path, prefix, std::strlen(prefix)) == 0) return true;
  return false;
}

// A handle on the loaded runtime with this number, or null. Wheels bring their own copies, so there
// may be several.
void* open_runtime(int number) {
  struct Search {
    int left;
    char path[PATH_MAX];
  } search{number, ""};
  const auto visit = [](dl_phdr_info* library, std::size_t, void* data) {
    Search& search = *static_cast<Search*>(data);
    if (!is_openmp_runtime(library->dlpi_name) || search.left-- > 0) return 0;
    std::strncpy(search.path, library->dlpi_name, sizeof search.path - 1);
    return 1;
  };
  return dl_iterate_phdr(visit, &search) ? dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
}

// A runtime cuts the CPUs that the process started with into places, and binds the main thread to
// the first. If that is where the caller is, this adds the other places.
void add_places(void* runtime, const cpu_set_t& of_caller, cpu_set_t& allowed) {
  const auto places = reinterpret_cast<int (*)()>(dlsym(runtime, "omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(dlsym(runtime, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(dlsym(runtime, "omp_get_place_proc_ids"));
  if (!places || !size_of || !list) return;
  cpu_set_t cpus{};
  for (int place = 0, count = places(); place < count; ++place) {
    int numbers[CPU_SETSIZE];
    const int size = size_of(place);
    if (size > CPU_SETSIZE) return;
    list(place, numbers);
    for (int i = 0; i < size; ++i)
      if (numbers[i] < CPU_SETSIZE) CPU_SET(numbers[i], &cpus);
    if (place == 0 && !CPU_EQUAL(&cpus, &of_caller)) return;
  }
  CPU_OR(&allowed, &allowed, &cpus);
}

}  // namespace

bool Affinity::refresh() {
  cpu_set_t now;
  if (sched_getaffinity(0, sizeof now, &now) != 0 || CPU_EQUAL(&now, &of_caller_)) return false;
  allowed_ = of_caller_ = now;
  if (!openmp_may_bind()) return true;
  for (int number = 0; void* runtime = open_runtime(number); ++number) {
    add_places(runtime, of_caller_, allowed_);
    dlclose(runtime);
  }
  return true;
}

int Affinity::count() const { return CPU_COUNT(&allowed_); }

void Affinity::confine(pthread_t thread, int avoided) const {
  cpu_set_t cpus = allowed_;
  if (count() > 1 && 0 <= avoided && avoided < CPU_SETSIZE) CPU_CLR(avoided, &cpus);
  if (count() > 0) pthread_setaffinity_np(thread, sizeof cpus, &cpus);
}

int Affinity::current_cpu() { return sched_getcpu(); }

}  // namespace xplinear

#else

namespace xplinear {

bool Affinity::refresh() { return false; }
int Affinity::count() const { return 0; }
void Affinity::confine(pthread_t, int) const {}
int Affinity::current_cpu() { return -1; }

}  // namespace xplinear

#endif
