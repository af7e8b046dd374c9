#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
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

// The number that one of the files about a CPU starts with, or 0.
static long cpu_number(int cpu, const char* folder, const char* name) {
  char path[96];
  std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s/%s", cpu, folder, name);
  long number = 0;
  if (std::FILE* file = std::fopen(path, "re")) {
    if (std::fscanf(file, "%ld", &number) != 1) number = 0;
    std::fclose(file);
  }
  return number;
}

#if defined(__aarch64__)
const Machine kMachine = [] {
  Machine machine{};
  machine.vendor = "other";
  machine.is_virtual = true;  // an Arm program cannot ask whether it runs in a guest, and most do
  // Downwards, since Linux lists a level's data cache before its instructions.
  for (char cache[] = "cache/index4"; cache[11] >= '0'; --cache[11])
    note_cache(machine, cpu_number(0, cache, "level"), cpu_number(0, cache, "size") << 10);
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
};

// A cluster or a core goes by its first CPU. Where /sys does not tell, there is one of each.
struct Kin {
  bool is_known;
  int cluster, core;
};

const Kin& kin_of(int cpu) {
  static Kin known[CPU_SETSIZE];
  if (!known[cpu].is_known)
    known[cpu] = {true, int(cpu_number(cpu, "cache/index3", "shared_cpu_list") % CPU_SETSIZE),
                  int(cpu_number(cpu, "topology", "thread_siblings_list") % CPU_SETSIZE)};
  return known[cpu];
}

// Asking for the affinity is a system call, which the shortest jobs would feel.
constexpr auto kAffinityPeriod = std::chrono::microseconds(100);
Affinity of_workers;
std::chrono::steady_clock::time_point affinity_expires;
pthread_t last_caller;
Cpus cpus;
unsigned char cluster_of[CPU_SETSIZE];

void find_clusters() {
  const unsigned version = cpus.version + 1;
  cpus = {}, cpus.version = version;
  std::memset(cluster_of, 0, sizeof cluster_of);
  int names[kAnyCluster];
  cpu_set_t cores{};
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &of_workers.allowed)) continue;
    const Kin& kin = kin_of(cpu);
    int cluster = std::find(names, names + cpus.clusters, kin.cluster) - names;
    if (cluster == kAnyCluster) --cluster;  // the last takes all the rest
    if (cluster == cpus.clusters) names[cpus.clusters++] = kin.cluster;
    cluster_of[cpu] = cluster, ++cpus.cpus_in[cluster];
    if (!CPU_ISSET(kin.core, &cores)) ++cpus.cores, ++cpus.cores_in[cluster];
    CPU_SET(kin.core, &cores);
  }
}

}  // namespace

int count_usable_cpus() {
  Affinity affinity{};
  affinity.refresh();
  return affinity.count();
}

const Cpus& look_at_cpus() {
  const auto now = std::chrono::steady_clock::now();
  if (std::exchange(last_caller, pthread_self()) != pthread_self() || now >= affinity_expires) {
    if (of_workers.refresh()) find_clusters();
    affinity_expires = now + kAffinityPeriod;
  }
  cpus.current = sched_getcpu();
  cpus.current_cluster = unsigned(cpus.current) < CPU_SETSIZE ? cluster_of[cpus.current] : 0;
  return cpus;
}

void confine(Thread thread, int cluster, int avoided_cpu) {
  cpu_set_t chosen = of_workers.allowed;
  for (int cpu = 0; cluster < cpus.clusters && cpu < CPU_SETSIZE; ++cpu)
    if (cluster_of[cpu] != cluster) CPU_CLR(cpu, &chosen);
  if (CPU_COUNT(&chosen) > 1 && unsigned(avoided_cpu) < CPU_SETSIZE) CPU_CLR(avoided_cpu, &chosen);
  if (CPU_COUNT(&chosen) > 0) pthread_setaffinity_np((pthread_t)thread, sizeof chosen, &chosen);
}

long count_sleeps() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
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
  // Asking takes 2 µs in which no worker works, so a yes is trusted for the next few times.
  thread_local struct {
    const char* page;
    int trust;
  } answers[16];
  char* last = data + bytes - kPage;
  auto& answer = answers[reinterpret_cast<std::uintptr_t>(last) / kPage % 16];
  if (answer.page == last && answer.trust-- > 0) return;
  unsigned char is_resident = 1;
  mincore(last, 1, &is_resident);
  answer = {last, is_resident & 1 ? 15 : 0};
  if (!(is_resident & 1)) madvise(data, bytes, kPopulateWrite);
}

}  // namespace platform
}  // namespace xplinear
