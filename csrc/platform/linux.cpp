#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <utility>

#include "platform/machine.hpp"
#include "platform/system.hpp"

namespace xplinear {

#if defined(__aarch64__)
// The number that one of the files about a cache starts with, or 0.
static long cache_number(int cache, const char* name) {
  char path[80];
  std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", cache, name);
  long number = 0;
  if (std::FILE* file = std::fopen(path, "r")) {
    if (std::fscanf(file, "%ld", &number) != 1) number = 0;
    std::fclose(file);
  }
  return number;
}

const Machine kMachine = [] {
  Machine machine{};
  machine.vendor = "other";
  machine.is_virtual = true;  // an Arm program cannot ask whether it runs in a guest, and most do
  // Downwards, since Linux lists a level's data cache before its instructions.
  for (int cache = 4; cache >= 0; --cache)
    note_cache(machine, cache_number(cache, "level"), cache_number(cache, "size") << 10);
  machine.has_neon = true;
  machine.has_neondot = getauxval(AT_HWCAP) & 1 << 20;  // HWCAP_ASIMDDP
  return machine;
}();
#endif

namespace platform {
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

// The CPUs that workers may use. Linux keeps a set for each thread, and none for the process.
struct Affinity {
  cpu_set_t of_caller, allowed;

  // Takes the calling thread's CPUs, or all of an OpenMP runtime's if that has bound the thread.
  // Returns whether they changed.
  bool refresh() {
    cpu_set_t now;
    if (sched_getaffinity(0, sizeof now, &now) != 0 || CPU_EQUAL(&now, &of_caller)) return false;
    allowed = of_caller = now;
    if (!openmp_may_bind()) return true;
    for (int number = 0; void* runtime = open_runtime(number); ++number) {
      add_places(runtime, of_caller, allowed);
      dlclose(runtime);
    }
    return true;
  }

  int count() const { return CPU_COUNT(&allowed); }

  // Confines a thread to these CPUs, less `avoided` if there are others.
  void confine(Thread thread, int avoided) const {
    cpu_set_t cpus = allowed;
    if (count() > 1 && 0 <= avoided && avoided < CPU_SETSIZE) CPU_CLR(avoided, &cpus);
    if (count() > 0) pthread_setaffinity_np((pthread_t)thread, sizeof cpus, &cpus);
  }
};

// Asking for the affinity is a system call, which the shortest jobs would feel.
constexpr auto kAffinityPeriod = std::chrono::microseconds(100);
Affinity of_workers;
std::chrono::steady_clock::time_point affinity_expires;

}  // namespace

int count_usable_cpus() {
  Affinity affinity{};
  affinity.refresh();
  return affinity.count();
}

// Linux often wakes a worker on its waker's CPU, above all while another pool spins, and the two
// then take turns. A worker may run wherever the caller may, except there.
void place_workers(Placed* workers, int count, int needed) {
  bool changed = false;
  if (const auto now = std::chrono::steady_clock::now(); now >= affinity_expires) {
    changed = of_workers.refresh();
    affinity_expires = now + kAffinityPeriod;
  }
  const int cpu = sched_getcpu();
  for (int i = 0; i < (changed ? count : needed); ++i)
    if (std::exchange(workers[i].avoided_cpu, cpu) != cpu || changed)
      of_workers.confine(workers[i].thread, cpu);
}

// A fresh result spends longer in page faults than in a short product, most of all where several
// threads take them at once. NumPy asks for huge pages itself.
void prepare_pages(char* data, std::int64_t bytes, bool has_asked_for_huge_pages) {
  constexpr std::int64_t kPage = 1 << 16;  // the largest that Linux has
  constexpr int kPopulateWrite = 23;       // from Linux 5.14; older ones refuse it
  if (bytes < 1 << 18) return;
  const std::int64_t skipped = -reinterpret_cast<std::intptr_t>(data) & (kPage - 1);
  data += skipped, bytes = (bytes - skipped) & -kPage;
  if (bytes >= 1 << 22) {
    if (!has_asked_for_huge_pages) madvise(data, bytes, MADV_HUGEPAGE);
    return;
  }
  // Memory that the allocator has used before is in place, and its end is the likeliest to be new.
  unsigned char is_resident = 1;
  mincore(data + bytes - kPage, 1, &is_resident);
  if (!(is_resident & 1)) madvise(data, bytes, kPopulateWrite);
}

}  // namespace platform
}  // namespace xplinear
