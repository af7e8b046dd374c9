#include "runtime/machine.hpp"

#include <cstdio>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace xplinear {
namespace {

[[maybe_unused]] void note_cache(Machine& machine, int level, Index bytes) {
  if (level == 1) machine.l1_bytes = bytes;
  if (level == 2) machine.l2_bytes = bytes;
  if (level == 3) machine.l3_bytes = bytes;
}

#if defined(__x86_64__)

struct Leaf {
  unsigned a = 0, b = 0, c = 0, d = 0;  // they stay 0 if the CPU lacks it
  explicit Leaf(unsigned leaf, unsigned part = 0) { __get_cpuid_count(leaf, part, &a, &b, &c, &d); }
};

Machine detect() {
  Machine machine{};
  const unsigned name = Leaf(0).b;
  const bool is_amd = name == signature_AMD_ebx;
  machine.vendor = is_amd ? "amd" : name == signature_INTEL_ebx ? "intel" : "other";
  // Not sysconf, which may give the sum of a socket's L3 caches, of which an AMD core reaches one.
  for (unsigned part = 0; part < 8; ++part) {
    constexpr unsigned kNoMore = 0, kInstructions = 2;
    const Leaf cache(is_amd ? 0x8000001d : 4, part);
    const unsigned type = cache.a & 31;
    if (type == kNoMore) break;
    const Index ways = (cache.b >> 22) + 1, partitions = (cache.b >> 12 & 1023) + 1;
    const Index line = (cache.b & 4095) + 1, sets = Index{cache.c} + 1;
    if (type != kInstructions)
      note_cache(machine, cache.a >> 5 & 7, ways * partitions * line * sets);
  }
  machine.is_virtual = Leaf(1).c >> 31;
  machine.has_matrix_unit = Leaf(7).d >> 24 & 1;
#if defined(XPLINEAR_EMULATED)
  machine.multiplies_bfloat16 = true;
#else
  __builtin_cpu_init();
  machine.multiplies_bfloat16 = __builtin_cpu_supports("avx512bf16");
#endif
  return machine;
}

#elif defined(__APPLE__)

// Its cores' caches differ, and every L2 cache is larger than the blocks need.
Machine detect() { return {"apple", 0, 0, 0, false, false, true}; }

#else

// The number that one of Linux's files about a cache starts with, or 0.
long cache_number(int cache, const char* name) {
  char path[80];
  std::snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", cache, name);
  long number = 0;
  if (std::FILE* file = std::fopen(path, "r")) {
    if (std::fscanf(file, "%ld", &number) != 1) number = 0;
    std::fclose(file);
  }
  return number;
}

Machine detect() {
  // An Arm program cannot ask whether it runs in a guest, and most do.
  Machine machine{"other", 0, 0, 0, true, false, false};
  // Downwards, since Linux lists a level's data cache before its instructions.
  for (int cache = 4; cache >= 0; --cache)
    note_cache(machine, cache_number(cache, "level"), cache_number(cache, "size") << 10);
  return machine;
}

#endif

}  // namespace

const Machine kMachine = detect();

}  // namespace xplinear
